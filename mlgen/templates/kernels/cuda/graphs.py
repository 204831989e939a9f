"""An iteration as a CUDA graph: one launch in place of several hundred small ones."""

import torch
from torch import Tensor

from mlgen.templates.scoring.parameters import Parameters, Update


class Replayed:
    """Runs ``update`` plainly once, which compiles and uploads; records it; and then replays it."""

    def __init__(self, update: Update) -> None:
        self.update, self.warm = update, False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, parameters: Parameters) -> tuple[Tensor, Parameters]:
        if not self.warm:
            self.warm = True
            return self.update(parameters)
        if self.graph is None:
            self.given, graph = parameters.map(Tensor.clone), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                self.total, self.new = self.update(self.given)
            self.graph = graph
        for name, value in self.given.as_dict().items():
            value.copy_(getattr(parameters, name))
        self.graph.replay()
        return self.total.clone(), self.new.map(Tensor.clone)
