"""Edge filters. Each turns (n, 1, H, W) images into (n, H, W) strengths and normal angles.

An angle is in radians from the x axis towards the y axis, which is clockwise as displayed.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import conv2d, grid_sample, pad

BLUR = 1.2
WAVELENGTH = 8.0
ENVELOPE = (2.2, 3.2)  # a Gabor filter's deviations across and along its edge
GABOR_ORIENTATIONS = 4


def gradient(images: Tensor) -> tuple[Tensor, Tensor]:
    """The Gaussian gradient, which points from dark to light."""
    x, y = _taps(BLUR, images)
    envelope = torch.exp(-(x**2 + y**2) / (2 * BLUR**2))
    dx, dy = _filter(images, torch.stack([x * envelope, y * envelope])).unbind(1)
    return torch.hypot(dx, dy), torch.atan2(dy, dx)


def gabor(images: Tensor) -> tuple[Tensor, Tensor]:
    """The energy of even and odd Gabor filters, which answers to steps and lines of either sign."""
    x, y = _taps(ENVELOPE[1], images)
    angles = torch.arange(GABOR_ORIENTATIONS, device=x.device)[:, None, None] * math.pi
    angles = angles.to(x) / GABOR_ORIENTATIONS
    across, along = x * angles.cos() + y * angles.sin(), y * angles.cos() - x * angles.sin()
    envelope = torch.exp(-0.5 * ((across / ENVELOPE[0]) ** 2 + (along / ENVELOPE[1]) ** 2))
    phase = 2 * math.pi * across / WAVELENGTH
    even, odd = envelope * phase.cos(), envelope * phase.sin()
    even = even - envelope * even.sum((1, 2), keepdim=True) / envelope.sum((1, 2), keepdim=True)
    energy = torch.hypot(*_filter(images, torch.cat([even, odd])).chunk(2, 1))
    doubled = [(energy * wave(2 * angles)).sum(1) for wave in (torch.sin, torch.cos)]
    strength = torch.hypot(*doubled)  # a blob excites all orientations, and cancels
    return strength, torch.atan2(*doubled) / 2


def ridges(strength: Tensor, angle: Tensor) -> Tensor:
    """Non-maximum suppression: zero wherever it is stronger one pixel along the normal."""
    height, width = strength.shape[1:]
    x, y = (torch.arange(side, device=angle.device).to(angle) for side in (width, height))
    dx, dy = angle.cos(), angle.sin()

    def beside(sign: int) -> Tensor:
        across, down = 2 * (x + sign * dx) + 1, 2 * (y[:, None] + sign * dy) + 1
        grid = torch.stack([across / width - 1, down / height - 1], -1)
        return grid_sample(strength[:, None], grid, "bilinear", "border", align_corners=False)[:, 0]

    # A step between two pixels is equally strong on both; the margin picks one despite rounding.
    return strength * ((strength * 1.001 > beside(1)) & (strength > 1.001 * beside(-1)))


def _taps(deviation: float, like: Tensor) -> tuple[Tensor, Tensor]:
    reach = math.ceil(2.5 * deviation)
    steps = torch.arange(-reach, reach + 1, device=like.device).to(like)
    x, y = torch.meshgrid(steps, steps, indexing="xy")
    return x, y


def _filter(images: Tensor, kernels: Tensor) -> Tensor:
    return conv2d(pad(images, [kernels.shape[-1] // 2] * 4, "replicate"), kernels[:, None])
