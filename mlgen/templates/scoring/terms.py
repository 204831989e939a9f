"""A chunk's log ratios under every template and pose. Every reducer starts here."""

import torch
from torch import Tensor

from mlgen.templates.scoring.chunks import Chunk
from mlgen.templates.scoring.score import Score, window_log_priors
from mlgen.templates.scoring.variance import NullTerms, add_component
from mlgen.templates.scoring.windows import PosedTemplates, correlate, cut_windows

# Terms this far below a patch's best count as exp(-40): smaller ones turn into slow denormals.
LOWEST_EXPONENT = -40.0


class Terms:
    """Pure and differentiable. Each attribute is (V, M, Y, X, n), or broadcasts to it.

    Attributes:
        factors: from inner product to correlation.
        log_joint: the log ratios; -inf where a warp may not sit.
    """

    def __init__(self, score: Score, posed: PosedTemplates, chunk: Chunk) -> None:
        self.score, self.chunk = score, chunk
        self.windows = windows = cut_windows(chunk)
        self.correlations, self.factors = correlate(posed, windows)
        places = windows.allowed.to(windows.counts.dtype).sum((2, 3), keepdim=True)
        log_priors = window_log_priors(windows.counts, places)
        log_priors.masked_fill_(~windows.allowed, -torch.inf)
        self.log_joint, self.gains = score(self.correlations, windows.counts, log_priors)
        if chunk.fits is not None:
            lost = score.in_reach(chunk.fits.T).log().T[:, None, None]
            self.log_joint -= lost.expand(self.log_joint.shape[1:]).contiguous()

    def summed(self) -> tuple[NullTerms, Tensor, Tensor]:
        """The sum over templates and poses, joined to any variance component.

        Also returns each term as a share of its patch's best, and the (n,) sums of those shares.
        """
        best = self.log_joint.detach().flatten(0, 1).amax(0)
        best = best.amax((0, 1)).expand_as(best).contiguous()  # so that subtracting it vectorizes
        shares = (self.log_joint - best).clamp_(min=LOWEST_EXPONENT).exp_()
        totals = shares.flatten(0, 1).sum(0).sum((0, 1))
        whole = add_component(self.score.null, best[0, 0] + totals.log(), self._variances)
        return whole, shares, totals

    def log_ratios(self) -> Tensor:
        """(n,)"""
        return self.summed()[0].log_ratio

    def _variances(self) -> Tensor:
        return self.windows.variances.flatten(0, 3) * self.chunk.gains**2
