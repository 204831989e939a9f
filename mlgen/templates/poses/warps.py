"""Scaled, turned and mirrored templates."""

import math
from dataclasses import dataclass, replace

import torch
from kornia import geometry
from torch import Tensor

from mlgen.core.devices import repeatable_device
from mlgen.core.errors import InputError
from mlgen.core.images.affine import affine_grid, sample_grid
from mlgen.core.images.patches import Size, format_size
from mlgen.core.images.ranges import IMAGE
from mlgen.templates.poses.table import Poses
from mlgen.templates.sphere import inverse_norm

MAX_TEMPLATE_PIXELS = 256 * 256
MAX_WARPED_PIXELS = 2**24
MAX_POSED_NUMBERS = 2**25
FLAT_WARP_ENERGY = 1e-20
# Of a template's side. Where the common pixels show less, more are seen, and each counts for less.
LEAST_SEEN = 2 / 3
BILINEAR, BORDER = 0, 1  # as ATen numbers its modes


@dataclass(frozen=True)
class Warps:
    """A pose set's warps, drawn on one canvas that shares the template's centre.

    A canvas pixel is in a warp's support when its centre falls inside the warped rectangle.
    Unless ``paper_scales`` is set, that is the rectangle of the smallest scale, so that no scale
    gains by covering more.
    """

    size: Size
    poses: Poses
    boxes: list[Size]  # of each support; centred on the canvas, or half a pixel before that
    grid: Tensor  # (V, canvas height, canvas width, 2): positions in the template, from -1 to 1
    support: Tensor  # (V, canvas height, canvas width), float64
    shares: Tensor  # (V,) of a support's pixels, that count as evidence

    @classmethod
    def build(cls, size: Size, poses: Poses) -> "Warps":
        if min(size) < 2 or math.prod(size) > MAX_TEMPLATE_PIXELS:
            raise InputError(
                f"a template of {format_size(size)} is outside the limits (2x2 to "
                f"{MAX_TEMPLATE_PIXELS:,} pixels); set `read_patches(size)` or `size=[32,32]`"
            )
        mixed_parity = poses.tidy and poses.shifts and sum(size) % 2 == 1
        snapped = [mixed_parity and rotation % 180 == 90 for _, rotation, _ in poses.warps]
        canvas = _enclosing_canvas(size, poses, spare=any(snapped))
        if math.prod(canvas) * len(poses.warps) > MAX_WARPED_PIXELS:
            raise InputError(
                f"{len(poses.warps)} warps of a {format_size(size)} template take more than "
                f"{MAX_WARPED_PIXELS:,} pixels; use fewer poses or a smaller `size`"
            )
        scales, rotations, mirrored = torch.tensor(poses.warps, dtype=torch.float64, device="cpu").T
        offsets = affine_grid(canvas, 1 / scales, -rotations)
        if any(snapped):
            between = affine_grid((canvas[0] + 1, canvas[1] + 1), 1 / scales, -rotations)
            offsets[snapped] = between[snapped][:, 1:, 1:]
        offsets[..., 0] *= (1 - 2 * mirrored)[:, None, None]
        half = offsets.new_tensor(size[::-1]) / 2
        support = (offsets.abs() < half - 1e-6).all(-1)
        shares = torch.ones_like(scales)
        if not poses.paper_scales and len(poses.scales) > 1:
            seen = scales.min() / scales
            common, support = (
                (offsets.abs() < half * part[:, None, None, None] - 1e-6).all(-1)
                for part in (seen, seen.clamp(min=LEAST_SEEN))
            )
            shares = common.sum((1, 2)) / support.sum((1, 2)).clamp(min=1).double()
        heights, widths = support.any(2).sum(1).tolist(), support.any(1).sum(1).tolist()
        top, left = (canvas[0] - max(heights)) // 2, (canvas[1] - max(widths)) // 2
        tight = (slice(None), slice(top, canvas[0] - top), slice(left, canvas[1] - left))
        boxes = list(zip(heights, widths, strict=True))
        grid = geometry.normalize_pixel_coordinates((offsets + half - 0.5)[tight], *size)
        return cls(size, poses, boxes, grid, support[tight].double(), shares)

    @property
    def canvas(self) -> Size:
        return self.support.shape[1], self.support.shape[2]

    def check(self, planes: int) -> None:
        """Refuse warps that cannot be used on so many templates times channels."""
        shortest = min(map(min, self.boxes))
        if shortest < 2:
            raise InputError(
                f"`scales` shrinks a template of {format_size(self.size)} below 2 pixels; "
                "use larger scales or a larger `size`"
            )
        if self.poses.overhang > shortest // 2:
            raise InputError(
                f"`overhang={self.poses.overhang}` is more than half of a warped template "
                f"of {format_size(self.size)}; use at most {shortest // 2}"
            )
        if planes * math.prod(self.support.shape) > MAX_POSED_NUMBERS:
            raise InputError(
                f"the warped templates would take more than {MAX_POSED_NUMBERS:,} numbers; "
                "lower `n_templates` or `size`, or use fewer poses"
            )

    def to(self, device: torch.device) -> "Warps":
        grid, support, shares = (t.to(device) for t in (self.grid, self.support, self.shares))
        return replace(self, grid=grid, support=support, shares=shares)

    def __call__(self, templates: Tensor) -> Tensor:
        """Warp (M, C, h, w) templates to (V, M, C, *canvas), in float64.

        Each result is standardized over its support and is zero elsewhere.
        """
        centred = self.centred(templates)
        return centred * inverse_norm(centred.square().sum(IMAGE, keepdim=True), FLAT_WARP_ENERGY)

    def centred(self, templates: Tensor) -> Tensor:
        """The warps before they are given unit norm, which are linear in the templates."""
        if self.poses.is_unwarped:
            return self._centre(templates.double()[None])
        planes = templates.double().flatten(0, 1).expand(len(self.boxes), -1, -1, -1)
        return self._centre(sample_grid(planes, self.grid).unflatten(1, templates.shape[:2]))

    def transposed(self, canvases: Tensor) -> Tensor:
        """Carry a gradient in the ``centred`` warps back to the templates."""
        if self.poses.is_unwarped:
            return self._centre(canvases)[0]
        where, shape = repeatable_device(canvases), (len(canvases), math.prod(canvases.shape[1:3]))
        # grid_sample's own backward, as autograd would have to sample first.
        gradient = self._centre(canvases).flatten(1, 2).to(where)
        inputs = canvases.new_zeros(*shape, *self.size, device=where), self.grid.to(where)
        backward = torch.ops.aten.grid_sampler_2d_backward
        back, _ = backward(gradient, *inputs, BILINEAR, BORDER, True, [True, False])
        return back.sum(0).unflatten(0, canvases.shape[1:3]).to(canvases.device)

    def _centre(self, canvases: Tensor) -> Tensor:
        support = self.support[:, None, None]
        canvases, count = canvases * support, support.sum(IMAGE, keepdim=True) * canvases.shape[2]
        return canvases.addcmul_(support, canvases.sum(IMAGE, keepdim=True) / count, value=-1)


def _enclosing_canvas(size: Size, poses: Poses, spare: int) -> Size:
    """A canvas that holds every warp, with the template's parity so that the two share a centre.

    It has ``spare`` more pixels at each edge.
    """

    def side(along: int, across: int) -> int:
        reach = max(
            scale * (along * abs(math.cos(angle)) + across * abs(math.sin(angle)))
            for scale in poses.scales
            for angle in map(math.radians, poses.rotations)
        )
        return along + 2 * (math.ceil((reach - along) / 2) + spare)

    return side(*size), side(*size[::-1])


def default_template_size(smallest: Size, poses: Poses) -> Size:
    """The largest template, shaped like the ``smallest`` patch, whose warps all fit that patch.

    With shifts it is at most four fifths of the patch, which leaves it room to move.
    """
    if poses.circle:
        return min(smallest), min(smallest)
    longest, poses = max(smallest), replace(poses, paper_scales=True)
    room = [side + 2 * poses.overhang for side in smallest]
    for length in range(round(0.8 * longest) if poses.shifts else longest, 2, -1):
        height, width = (max(2, round(side * length / longest)) for side in smallest)
        if not poses.shifts:  # only a template of the patch's parity sits exactly at its centre
            height, width = height - (smallest[0] - height) % 2, width - (smallest[1] - width) % 2
        canvas = Warps.build((height, width), poses).canvas
        if canvas[0] <= room[0] and canvas[1] <= room[1]:
            return height, width
    return 2, 2
