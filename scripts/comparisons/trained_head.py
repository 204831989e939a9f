"""A small FCOS head, trained on a frozen ResNet-18. It is the strongest peer."""

from functools import partial

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torchvision.models.detection.fcos import FCOS, FCOSHead
from torchvision.ops import nms
from torchvision.transforms import ColorJitter
from torchvision.transforms.functional import normalize, to_tensor

from comparisons.box_peers import Finder, Split, zoomed

BACKBONE = "resnet18.a1_in1k"
CROPS, SIDE, STEPS, BATCH, RATE, WIDTH, STRIDE = 512, 192, 600, 8, 0.002, 64, 8


class Head(nn.Module):
    compute_loss = FCOS.compute_loss  # with its way of matching places to boxes
    center_sampling_radius = 1.5

    def __init__(self, channels: list[int]) -> None:
        super().__init__()
        self.fuse = nn.ModuleList(nn.Conv2d(count, WIDTH, 1) for count in channels)
        self.head = FCOSHead(WIDTH, 1, 1, 2)
        for tower in (self.head.classification_head.conv, self.head.regression_head.conv):
            tower[1], tower[4] = nn.BatchNorm2d(WIDTH), nn.BatchNorm2d(WIDTH)
        nn.init.constant_(self.head.regression_head.bbox_reg.bias, 2)  # its ReLU must start alive

    def forward(self, stages: list[Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """The outputs, and each place's anchor."""
        size = stages[1].shape[2:]
        fit = partial(interpolate, size=size, mode="bilinear")
        fused = sum(fit(fuse(stage)) for fuse, stage in zip(self.fuse, stages, strict=True))
        corners = STRIDE * torch.cartesian_prod(*map(torch.arange, size)).flip(1).float()
        return self.head([fused]), torch.cat([corners, corners + STRIDE], 1)


def train_head(train: Split, steps: int = STEPS) -> Finder:
    """With few ``steps`` it only serves to be timed."""
    torch.manual_seed(0)
    network = timm.create_model(BACKBONE, True, features_only=True, out_indices=(1, 2, 3, 4)).eval()
    config, zoom = network.pretrained_cfg, min(64, max(40, train.side)) / train.side
    network.to(memory_format=torch.channels_last)

    @torch.no_grad()
    def features(images: Tensor) -> list[Tensor]:
        images = normalize(images, config["mean"], config["std"])
        fine, *others = network(images.contiguous(memory_format=torch.channels_last))
        return [nn.functional.avg_pool2d(fine, 2), *others]

    count = min(CROPS, BATCH * steps)
    examples = [pair for pair in train if len(pair[1])]
    crops, boxes = zip(
        *(_crop(*examples[n % len(examples)], zoom) for n in range(count)), strict=True
    )
    batches = map(features, torch.stack(crops).split(16))
    cached = [torch.cat(stage) for stage in zip(*batches, strict=True)]
    model = Head(network.feature_info.channels())
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=STEPS)
    for rows in torch.randint(count, (steps, BATCH)):
        outputs, anchors = model([stage[rows] for stage in cached])
        targets = [{"boxes": boxes[r], "labels": torch.zeros(len(boxes[r])).long()} for r in rows]
        losses = model.compute_loss(targets, outputs, [anchors] * BATCH, [len(anchors)])
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()
        schedule.step()
    model.eval()

    @torch.no_grad()
    def find(image: Image.Image) -> Tensor:
        outputs, anchors = model(features(to_tensor(zoomed(image, zoom))[None]))
        scores = (outputs["cls_logits"].sigmoid() * outputs["bbox_ctrness"].sigmoid()).sqrt()
        found = model.head.box_coder.decode(outputs["bbox_regression"][0], anchors) / zoom
        found = found.clamp(min=0).minimum(torch.tensor(image.size * 2))
        rows = torch.cat([found, scores[0]], 1)[scores.flatten().argsort(descending=True)[:5000]]
        return rows[nms(rows[:, :4], rows[:, 4], 0.5)]

    return Finder(find, 0.5)


def _crop(image: Image.Image, boxes: Tensor, zoom: float) -> tuple[Tensor, Tensor]:
    """Scaled by 0.6 to 1.65, flipped and recoloured. Most crops hold a box."""
    zoom *= float(torch.empty(()).uniform_(-0.5, 0.5).exp())
    side, box = round(SIDE / zoom), boxes[torch.randint(len(boxes), ())]
    centre = (box[:2] + box[2:]) / 2 + side * 0.7 * (torch.rand(2) - 0.5)
    centre = centre if torch.rand(()) < 0.7 else torch.rand(2) * torch.tensor(image.size)
    left, top = (corner := (centre - side / 2).round()).tolist()
    part = image.crop((left, top, left + side, top + side)).resize((SIDE, SIDE))
    crop = to_tensor(ColorJitter(0.3, 0.3, 0.3, 0.02)(part))
    whole = (boxes - corner.repeat(2)) * SIDE / side
    shown = whole.clamp(0, SIDE)
    shown = shown[
        (shown[:, 2:] - shown[:, :2]).prod(1) > 0.4 * (whole[:, 2:] - whole[:, :2]).prod(1)
    ]
    if torch.rand(()) < 0.5:
        crop, shown[:, ::2] = crop.flip(2), SIDE - shown[:, [2, 0]]
    return crop, shown
