"""Section 4.3: templates from noses whose poses the model is not told."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.data.faces.parts import PosedNoses
from mlgen.experiments.study import Findings, Fitted, Study
from mlgen.reporting.galleries import Section, gallery, template_section


@dataclass
class Noses(Study):
    truth: PosedNoses

    def examine(self, fitted: Fitted) -> Findings:
        model, truth = fitted.mixture, self.truth
        best = model.match(self.patches)
        rotation = _pearson(best.rotation, truth.rotations)
        scale = _pearson(best.scale, truth.scales)
        shown = range(0, len(self.patches), max(1, len(self.patches) // 16))[:16]
        aligned = model.align([truth.patches[index] for index in shown])
        captions = [f"{truth.rotations[i]:+.0f}°\n{best.rotation[i]:+.0f}°" for i in shown]
        title = "The same, with their inferred poses undone; true rotation above, inferred below"
        sections = [self.examples(), Section(title, aligned, captions, 16), template_section(model)]
        largest = float((best.scale == max(model.poses.scales)).double().mean())
        summary = f"Against the true pose, rotation correlates {rotation:.2f}, scale {scale:.2f}."
        metrics = {"rotation_correlation": rotation, "scale_correlation": scale}
        return Findings(summary, metrics | {"share_at_largest_scale": largest}, gallery(sections))


def _pearson(first: Tensor, second: Tensor) -> float:
    """0 if either never varies."""
    if len(first.unique()) == 1 or len(second.unique()) == 1:
        return 0.0
    return float(torch.stack([first.cpu(), second]).corrcoef()[0, 1])
