"""A front end and a background, as a user would write them outside the package."""

import torch
from torch import nn

from mlgen.backgrounds import Background, BackgroundSample


class Edges(nn.Module):
    stride, margin = 2, 1

    def __init__(self, filters=4, channels=1):
        super().__init__()
        self.convolution = nn.Conv2d(channels, filters, 4, 2, 1, padding_mode="replicate")

    def forward(self, images):
        weight = self.convolution.weight - self.convolution.weight.mean((2, 3), keepdim=True)
        return self.convolution._conv_forward(images, weight, None).tanh()


class Stripes(Background):
    def __init__(self, level=0.3):
        self.level = level

    def sample(self, count, shape, generator):
        rows = torch.randn(count, *shape[:2], 1, generator=generator)
        return BackgroundSample(rows + self.level * torch.randn(count, *shape, generator=generator))
