"""A mixture's score for one size of patch, in plain operations that can be exported."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest, plain_torch
from mlgen.core.images.patches import Size, format_size
from mlgen.core.images.ranges import stretch
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.scoring.terms import Terms


class Scorer(nn.Module):
    """Maps (N, C, H, W) floats of one ``size`` to the log ratios that ``model`` gives them now.

    It is the model's own pipeline, with all that does not depend on the pixels kept as constants.
    """

    @as_guest
    @torch.no_grad()
    def __init__(self, model: TemplateMixture, size: Size) -> None:
        super().__init__()
        if not isinstance(model, TemplateMixture) or model.null is not None:
            raise InputError("only a mixture without a variance component can be exported")
        model = copy.deepcopy(model).to("cpu", torch.float32).requires_grad_(False)
        self.shape, self.extractor = (model.channels, size[0], size[1]), model.extractor
        score, posed, chunks = model.pipeline(model.read(torch.zeros(1, *self.shape)))
        self.places, self.count = chunks.places, chunks.places.count(chunks.patches.smallest)
        self.score, self.posed, self.chunk = map(_Buffered, (score, posed, *chunks))
        self.eval()

    def export(self) -> torch.export.ExportedProgram:
        """For batches of any length. ``torch.export.save`` and ``torch.onnx.export`` take it."""
        example = self.extractor.like.new_zeros(2, *self.shape)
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
        if patches.shape[1:] != self.shape:
            raise InputError(f"this scorer takes batches of {format_size(self.shape)}")
        with nullcontext() if torch.compiler.is_compiling() else plain_torch():
            maps = stretch(self.extractor(patches)).float()
            pixels, anchors = self.places.frame(maps, self.count)
            chunk = replace(self.chunk(), pixels=pixels, anchors=anchors)
            return Terms(self.score(), self.posed(), chunk).log_ratios()


class _Buffered(nn.Module):
    """Holds a dataclass's tensors as buffers, so that they move with the module."""

    def __init__(self, value: Any) -> None:
        super().__init__()
        self.value = value
        for name, tensor in vars(value).items():
            if isinstance(tensor, Tensor):
                self.register_buffer(name, tensor.clone(memory_format=torch.contiguous_format))

    def forward(self) -> Any:
        return replace(self.value, **dict(self.named_buffers()))
