"""Responses for scanning: correlations of templates with every window of an image."""

import math

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from mlgen.core.images.patches import Size
from mlgen.templates.sphere import standardize

# Of an image whose range is 1. Above this norm, a float32 transform's error is under 0.001.
FLAT_NORM = 1e-3
# Convolution wins for templates of up to about this many numbers.
MOST_CONVOLVED = 150
# Transforms are taken of blocks, at few lengths, so that few spectra of the templates are needed.
BLOCKS = (32, 48, 64, 96, 128, 192, 256, 384, 512)
CPU_GROUP_BYTES = 2**20  # stays in the cache


class Correlator:
    """For (M, C, h, w) templates. ``fft`` overrides the choice of method.

    Args:
        reach: about the range of the maps, by which a window counts as flat.
        has_floor: each cell sums to zero and holds a constant, as after a ``Projection``.
    """

    def __init__(
        self, templates: Tensor, fft: bool | None = None, reach: float = 1, has_floor: bool = False
    ) -> None:
        self.flat_energy, self.has_floor = (reach * FLAT_NORM) ** 2, has_floor
        self.templates = standardize(templates.double()).float()
        self.size: Size = (templates.shape[2], templates.shape[3])
        self.fft = templates[0].numel() > MOST_CONVOLVED if fft is None else fft
        self.spectra: dict[tuple[int, ...], Tensor] = {}
        self.result = self.templates.new_empty(0)  # reused, as fresh pages cost as much as the work

    def __call__(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """From (C, H, W): (M, Y, X) inner products, and the (Y, X) factors that make correlations.

        A flat window's factor is 0. The next call overwrites the products.
        """
        maps = maps if self.has_floor else maps - maps.mean()
        energy = self._energy(maps)
        factors = energy.masked_fill_(energy <= self.flat_energy, torch.inf).rsqrt_()
        products = self._by_fft(maps) if self.fft else conv2d(maps[None], self.templates)[0]
        return products[:, : len(factors), : factors.shape[1]], factors

    def _energy(self, maps: Tensor) -> Tensor:
        if self.has_floor:
            return self._box_sums(maps.square().sum(0, keepdim=True).double())[0].float()
        # In float32, the difference of these two sums would cancel.
        exact = maps.double()
        sums, squares = self._box_sums(torch.stack([exact.sum(0), exact.square_().sum(0)]))
        return squares.addcmul_(sums, sums, value=-1 / self.templates[0].numel()).float()

    def _box_sums(self, planes: Tensor) -> Tensor:
        (height, width), rows = self.size, pad(planes, (1, 0, 1, 0)).cumsum_(2)
        columns = (rows[..., width:] - rows[..., :-width]).cumsum_(1)
        return columns[:, height:] - columns[:, :-height]

    def _by_fft(self, maps: Tensor) -> Tensor:
        block = tuple(map(_block_length, self.size, maps.shape[1:]))
        if block not in self.spectra:
            if sum(kept.numel() for kept in self.spectra.values()) > 2**24:
                self.spectra.clear()
            # Most rows are padding, so the rows are transformed first.
            rows = torch.fft.rfft(self.templates.transpose(0, 1), block[1])
            self.spectra[block] = torch.fft.fft(rows, block[0], -2).conj_physical_().contiguous()
        tall, wide = (n - side + 1 for n, side in zip(block, self.size, strict=True))
        below, right = self.size[0] - 1 - maps.shape[1], self.size[1] - 1 - maps.shape[2]
        padded = pad(maps, (0, right % wide, 0, below % tall))
        blocks = padded.unfold(1, block[0], tall).unfold(2, block[1], wide)
        shape = (len(self.templates), blocks.shape[1], tall, blocks.shape[2], wide)
        if len(self.result) < math.prod(shape):
            self.result = maps.new_empty(math.prod(shape))
        result = self.result[: math.prod(shape)].view(shape)
        step = group_size(blocks[:, 0]) if maps.is_cpu else len(blocks[0])
        for some, rows in zip(blocks.split(step, 1), result.split(step, 1), strict=True):
            image = torch.fft.rfft2(some)
            count = group_size(image[0])
            for spectra, out in zip(
                self.spectra[block].split(count, 1), rows.split(count), strict=True
            ):
                of_templates = spectra[:, :, None, None].unbind()
                product = of_templates[0] * image[0]
                for of_template, of_image in zip(of_templates[1:], image[1:], strict=True):
                    product.addcmul_(of_template, of_image)
                out.copy_(torch.fft.irfft2(product, block)[..., :tall, :wide].transpose(2, 3))
        return result.flatten(3).flatten(1, 2)


def _block_length(side: int, length: int) -> int:
    """For a template's side, the block in which the fewest numbers cover a length."""
    usable = [block for block in BLOCKS if block >= 2 * side][:3] or [2 * side]
    return min(usable, key=lambda n: (n + 8) * math.ceil((length - side + 1) / (n - side + 1)))


def group_size(plane: Tensor) -> int:
    """How many to work on at once, each taking a plane like this one."""
    return max(1, CPU_GROUP_BYTES // plane.nbytes) if plane.is_cpu else 2**30
