"""The detector's default front end: oriented gradients, with each cell's brightness and colour."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from mlgen.templates.front_ends.gradients import (
    DIRECTIONS,
    FAR,
    FAR_SHARE,
    NEAR,
    direction_table,
    direction_votes,
    local_energy,
    local_mean,
)

FAINT_GRADIENT = 0.01  # as a share of the image's range; weaker ones are mostly noise
CONTRAST_GAIN, BRIGHTNESS_GAIN, ENERGY_GAIN = 0.3 / FAINT_GRADIENT, 0.5, 0.05
ROOT_FLOOR = 0.003
TAPS = torch.tensor([1, 3, 5, 7, 7, 5, 3, 1], dtype=torch.float32, device="cpu") / 32
OPPONENTS = ((0.299, 0.587, 0.114), (1, -1, 0), (0.5, 0.5, -1))


class ColourGradients(nn.Module):
    """Describes each cell of 4x4 pixels. It has 16 features for RGB, and 12 for grey.

    They are 8 directions and the contrast with the surroundings, divided by the local gradient
    energy; opponent colours; the brightness; and that energy. Signed ones are split in two.
    """

    name, stride, margin = "colour_gradients", 4, 1 + FAR // 2
    opponents: Tensor
    votes: Tensor
    blur: Tensor

    def __init__(self, channels: int = 1) -> None:
        super().__init__()
        mean = torch.full((1, channels), 1 / channels)
        others = torch.cat([mean, (torch.eye(channels) - mean)[: channels * (channels > 1)]])
        self.register_buffer("opponents", torch.tensor(OPPONENTS) if channels == 3 else others)
        self.register_buffer("votes", direction_table(), persistent=False)
        self.register_buffer(
            "blur", (TAPS[:, None] * TAPS).to(mean).repeat(DIRECTIONS, 1, 1, 1), False
        )

    def forward(self, images: Tensor) -> Tensor:
        luma = torch.einsum("oc,nchw->nohw", self.opponents[:1] / FAINT_GRADIENT, images)
        cells = conv2d(direction_votes(luma, self.votes), self.blur, None, 4, 2, groups=DIRECTIONS)
        energy = local_energy(cells) + 1
        means = conv2d(images, self.opponents[..., None, None].repeat(1, 1, 4, 4) / 16, stride=4)
        bright, gain = means[:, :1], energy.rsqrt()
        contrast = (bright - local_mean(bright, FAR)) * gain * CONTRAST_GAIN
        signed = torch.cat([contrast, means[:, 1:]], 1)
        # The root evens out strong and weak features. Its slope at zero is kept finite.
        roots = (torch.cat([cells * gain, signed.relu(), (-signed).relu()], 1) + ROOT_FLOOR).sqrt()
        return torch.cat([roots, BRIGHTNESS_GAIN * bright, ENERGY_GAIN * energy.log()], 1)

    def compiled(self, images: Tensor) -> Tensor:
        """The same for float32 images on a CPU, several times faster and without gradients."""
        from mlgen.templates.compiled.gradients import Recipe, described

        tables = self.opponents.numpy(), self.votes.numpy(), TAPS.numpy()
        gains = 1 / FAINT_GRADIENT, CONTRAST_GAIN, ROOT_FLOOR, BRIGHTNESS_GAIN, ENERGY_GAIN
        recipe = Recipe(*tables, *gains, NEAR, FAR, FAR_SHARE)
        return torch.from_numpy(described(images.contiguous().numpy(), recipe))
