"""Responses for scanning: correlations of templates with every window of an image."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from mlgen.core.images.patches import Size
from mlgen.templates.sphere import standardize

# Of an image whose range is 1. Above this norm, a float32 transform's error is under 0.001.
FLAT_NORM = 1e-3
FFT_MULTIPLE = 32  # transforms of such lengths are fast, and few spectra need to be kept
# Convolution wins for templates of up to about this many numbers.
MOST_CONVOLVED = 150
MANY_CHANNELS, BLOCKS_AT_ONCE = 12, 25
CPU_GROUP_BYTES = 2**21  # stays in the cache


class Correlator:
    """For (M, C, h, w) templates. ``fft`` overrides the choice of method.

    ``reach`` is about the range of the maps, by which a window counts as flat.
    """

    def __init__(self, templates: Tensor, fft: bool | None = None, reach: float = 1) -> None:
        self.flat_energy = (reach * FLAT_NORM) ** 2
        self.templates = standardize(templates.double()).float()
        self.size: Size = (templates.shape[2], templates.shape[3])
        self.fft = templates[0].numel() > MOST_CONVOLVED if fft is None else fft
        self.spectra: dict[tuple[int, ...], Tensor] = {}
        self.result = self.templates.new_empty(0)  # reused, as fresh pages cost as much as the work

    def __call__(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """From (C, H, W): (M, Y, X) correlations, and (Y, X) whether a window is not flat.

        The next call overwrites the correlations.
        """
        maps = maps - maps.mean()
        energy = self._energy(maps)
        textured = energy > self.flat_energy
        factors = energy.clamp(min=self.flat_energy).rsqrt().float() * textured
        shape = (len(self.templates), *factors.shape)
        if len(self.result) < math.prod(shape):
            self.result = maps.new_empty(math.prod(shape))
        result, start = self.result[: math.prod(shape)].view(shape), 0
        by_fft = self._by_blocks if len(maps) >= MANY_CHANNELS else self._by_fft
        for products in by_fft(maps) if self.fft else conv2d(maps[None], self.templates):
            rows = result[start : (start := start + len(products))]
            torch.mul(products[:, : shape[1], : shape[2]], factors, out=rows)
        return result, textured

    def _energy(self, maps: Tensor) -> Tensor:
        """In float32, the difference of these two sums would cancel."""
        exact, (height, width) = maps.double(), self.size
        moments = pad(torch.stack([exact.sum(0), exact.square().sum(0)]), (1, 0, 1, 0))
        rows = moments.cumsum(2)
        columns = (rows[..., width:] - rows[..., :-width]).cumsum(1)
        sums, squares = columns[:, height:] - columns[:, :-height]
        return squares - sums.square() / self.templates[0].numel()

    def _by_fft(self, maps: Tensor) -> Iterator[Tensor]:
        shape = tuple(FFT_MULTIPLE * math.ceil(side / FFT_MULTIPLE) for side in maps.shape[1:])
        if shape not in self.spectra:
            if sum(kept.numel() for kept in self.spectra.values()) > 2**24:
                self.spectra.clear()
            # Most rows are padding, so the rows are transformed first.
            rows = torch.fft.rfft(self.templates.transpose(0, 1), shape[1])
            self.spectra[shape] = torch.fft.fft(rows, shape[0], -2).conj_physical_().contiguous()
        image = torch.fft.rfft2(maps, shape)
        for spectra in self.spectra[shape].split(group_size(image[0]), 1):
            product = spectra[0] * image[0]
            for of_templates, of_image in zip(spectra[1:], image[1:], strict=True):
                product.addcmul_(of_templates, of_image)
            yield torch.fft.irfft2(product, shape)

    def _by_blocks(self, maps: Tensor) -> Iterator[Tensor]:
        """In small blocks, the sum over channels is a matrix product for each frequency."""
        block = tuple(16 * math.ceil(max(32, 2 * side) / 16) for side in self.size)
        if block not in self.spectra:
            spectra = torch.fft.rfft2(self.templates, block).conj_physical_()
            self.spectra[block] = spectra.flatten(2).permute(2, 1, 0).contiguous()
        tall, wide = (n - side + 1 for n, side in zip(block, self.size, strict=True))
        below, right = (
            (self.size[0] - 1 - maps.shape[1]) % tall,
            (self.size[1] - 1 - maps.shape[2]) % wide,
        )
        blocks = pad(maps, (0, right, 0, below)).unfold(1, block[0], tall).unfold(2, block[1], wide)
        parts = []
        for some in blocks.flatten(1, 2).split(BLOCKS_AT_ONCE, 1):
            sums = (
                torch.fft.rfft2(some).flatten(2).permute(2, 1, 0).contiguous() @ self.spectra[block]
            )
            parts.append(
                torch.fft.irfft2(sums.permute(2, 1, 0).unflatten(2, (block[0], -1)), block)[
                    ..., :tall, :wide
                ]
            )
        yield (
            torch.cat(parts, 1)
            .unflatten(1, blocks.shape[1:3])
            .transpose(2, 3)
            .flatten(3)
            .flatten(1, 2)
        )


def group_size(plane: Tensor) -> int:
    """How many templates to work on at once, each taking a plane like this one."""
    return max(1, CPU_GROUP_BYTES // plane.nbytes) if plane.is_cpu else 2**30
