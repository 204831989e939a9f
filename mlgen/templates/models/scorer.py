"""A mixture's score for one size of patch, in plain operations that can be exported."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest, plain_torch
from mlgen.core.images.patches import Size, format_size, unit_range
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.scoring.terms import Coefficients, chunk_terms
from mlgen.templates.scoring.windows import unfold_windows
from mlgen.templates.sphere import inverse_norm


class Scorer(nn.Module):
    """Maps (N, C, H, W) floats of one ``size`` to the log ratios that ``model`` gives them now.

    Where the windows lie, and what they overlap, is worked out once and kept as constants.
    """

    pixels: Tensor
    inside: Tensor
    anchors: Tensor
    filters: Tensor
    support: Tensor
    counts: Tensor
    means: Tensor
    factors: Tensor
    rates: Tensor
    curvatures: Tensor
    offsets: Tensor

    @as_guest
    @torch.no_grad()
    def __init__(self, model: TemplateMixture, size: Size) -> None:
        super().__init__()
        if not isinstance(model, TemplateMixture) or model.null is not None:
            raise InputError("only a mixture without a variance component can be exported")
        self.front_end, self.size = model.front_end, (size[0], size[1])
        self.channels = model.takes_channels
        layout = model.layout(model.read(torch.zeros(1, self.channels, *size)))
        chunk, coefficients = next(layout.chunks()), Coefficients.of(model.get_parameters(), layout)
        terms = chunk_terms(coefficients, chunk, layout)
        windows, seen = terms.windows, layout.patches.stack()

        # Each window's pixels, as numbers from 1 in the front end's output; 0 is outside.
        numbers = torch.arange(1, seen.numel() + 1, device=layout.device).view_as(seen)
        framed = layout.frame(numbers, chunk.anchors.shape[:2]).movedim(0, -1)
        pixels = unfold_windows(framed, layout.warps.canvas).flatten(0, 2).flatten(1).T
        anchors = layout.anchors(numbers, chunk.anchors.shape[:2]).flatten()
        posed, self.lowest = coefficients.posed, layout.lowest

        def by_place(values: Tensor) -> Tensor:
            return values.flatten(2).permute(2, 0, 1)

        constants = {
            "pixels": (pixels - 1).clamp(min=0),
            "inside": (pixels > 0).float(),
            "anchors": anchors[:, None] - 1,
            "filters": posed.canvases.flatten(2).flatten(0, 1).T,
            "support": layout.warps.support.flatten(1).repeat(1, layout.channels).T,
            "counts": by_place(windows.counts),
            "means": by_place(windows.look_up(posed.means)),
            "factors": by_place(windows.look_up(posed.inverse_norms)),
            "rates": coefficients.rates.flatten(),
            "curvatures": by_place(coefficients.curvatures * windows.counts),
            "offsets": by_place(terms.log_joint).clamp(min=-1e30),  # the patch was flat
        }
        for name, value in constants.items():
            value = value.float() if value.is_floating_point() else value
            self.register_buffer(name, value.cpu().contiguous())
        self.tables = nn.Module()
        for name, value in self.front_end.tables(self.size, torch.device("cpu")).items():
            self.tables.register_buffer(name, value.clone(memory_format=torch.contiguous_format))
        self.eval()

    def export(self) -> torch.export.ExportedProgram:
        """For batches of any length. ``torch.export.save`` and ``torch.onnx.export`` take it."""
        example = self.filters.new_zeros(2, self.channels, *self.size)
        with plain_torch():
            shapes = ({0: torch.export.Dim.DYNAMIC},)
            program = torch.export.export(self, (example,), dynamic_shapes=shapes)
        # torch guards each change of dtype with a check of the device that it traced on.
        check = torch.ops.aten._assert_tensor_metadata.default
        for node in program.graph.find_nodes(op="call_function", target=check):
            program.graph.erase_node(node)
        program.graph_module.recompile()
        return program

    def forward(self, patches: Tensor) -> Tensor:
        if patches.shape[1:] != (self.channels, *self.size):
            raise InputError(f"this scorer takes (N, {self.channels}) x {format_size(self.size)}")
        with nullcontext() if torch.compiler.is_compiling() else plain_torch():
            return self._scores(patches)

    def _scores(self, patches: Tensor) -> Tensor:
        tables = dict(self.tables.named_buffers())
        seen = unit_range(self.front_end.with_tables(patches, tables)).flatten(1)
        windows = (seen[:, self.pixels] - seen[:, self.anchors]) * self.inside
        sums = (windows @ self.support)[..., None]
        energy = (windows.square() @ self.support)[..., None] - sums.square() / self.counts
        products = (windows @ self.filters).unflatten(2, self.means.shape[1:]) - self.means * sums
        s = products * self.factors * inverse_norm(energy)
        gains = self.rates + self.curvatures * s.clamp(min=self.lowest)
        terms = (self.offsets + s * gains).flatten(1)
        best = terms.amax(1, keepdim=True)
        return best[:, 0] + (terms - best).exp().sum(1).log()
