"""Normalized correlation of templates with every window of an image."""

import math

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from mlgen.patches import Size
from mlgen.templates.sphere import standardize

# Of an image whose range is 1. Above this norm, a float32 transform's error is under 0.001.
FLAT_NORM = 1e-3
FFT_MULTIPLE = 32  # transforms of such lengths are fast, and few spectra need to be kept
# Convolution wins for templates of up to about this many numbers.
MOST_CONVOLVED = 150


class Correlator:
    """For (M, C, h, w) templates. ``fft`` overrides the choice of method."""

    def __init__(self, templates: Tensor, fft: bool | None = None) -> None:
        self.templates = standardize(templates.double()).float()
        self.size: Size = (templates.shape[2], templates.shape[3])
        self.fft = templates[0].numel() > MOST_CONVOLVED if fft is None else fft
        self.spectra: dict[tuple[int, ...], Tensor] = {}

    def __call__(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """From (C, H, W): (M, Y, X) correlations, and (Y, X) whether a window is not flat."""
        maps = maps - maps.mean()
        energy = self._energy(maps)
        textured = energy > FLAT_NORM**2
        factors = energy.clamp(min=FLAT_NORM**2).rsqrt().float() * textured
        products = self._by_fft(maps) if self.fft else conv2d(maps[None], self.templates)[0]
        return products[:, : len(factors), : factors.shape[1]] * factors, textured

    def _energy(self, maps: Tensor) -> Tensor:
        """In float32, the difference of these two sums would cancel."""
        exact, (height, width) = maps.double(), self.size
        moments = pad(torch.stack([exact.sum(0), exact.square().sum(0)]), (1, 0, 1, 0))
        rows = moments.cumsum(2)
        columns = (rows[..., width:] - rows[..., :-width]).cumsum(1)
        sums, squares = columns[:, height:] - columns[:, :-height]
        return squares - sums.square() / self.templates[0].numel()

    def _by_fft(self, maps: Tensor) -> Tensor:
        shape = tuple(FFT_MULTIPLE * math.ceil(side / FFT_MULTIPLE) for side in maps.shape[1:])
        if shape not in self.spectra:
            if sum(kept.numel() for kept in self.spectra.values()) > 2**24:
                self.spectra.clear()
            spectra = torch.fft.rfft2(self.templates.transpose(0, 1), shape)
            self.spectra[shape] = spectra.conj_physical().contiguous()
        image, spectra = torch.fft.rfft2(maps, shape), self.spectra[shape]
        product = spectra[0] * image[0]
        for of_templates, of_image in zip(spectra[1:], image[1:], strict=True):
            product.addcmul_(of_templates, of_image)
        return torch.fft.irfft2(product, shape)
