"""Past the closed form: gradient steps against the worst false alarms, and box regression."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

STEPS, RATE = 60, 0.02
OWN_RATE = 0.5  # of a template's own step, beside the step that all of a class's share
THINGS_A_STEP, OTHERS_A_STEP = 48, 80
SHARPNESS = 30.0  # from a correlation to a logit
UNBOXED = 0.03  # the share of things that nobody boxed. It bounds what one of them can cost
PULL = 0.3  # back to the start
COPY_STEPS, COPY_PULL = 240, 0.05  # where the examples are all that there is to find
RIDGE = 1 / 500  # for each example


def refined(
    start: Tensor, things: Tensor, others: Tensor, are_copies: bool, generator: torch.Generator
) -> Tensor:
    """Adam on the logistic loss of the best template's correlation. All rows are (D,) units."""
    if not len(others):
        return start

    def correlations(rows: Tensor) -> Tensor:
        return rows @ normalize(start + change).T

    steps, pull = (COPY_STEPS, COPY_PULL) if are_copies else (STEPS, PULL)
    change, shape = torch.zeros_like(start), start.shape
    hardest = correlations(others).amax(1).topk(min(50, len(others))).values
    level = (correlations(things).amax(1).mean() + hardest.mean()) / 2
    own, shared, of_level = _Adam(), _Adam(), _Adam()
    for step in range(steps):
        if step % 20 == 0:
            chances = (SHARPNESS * (correlations(others).amax(1) - level)).sigmoid() + 0.02
        rows = torch.cat(
            [
                things[torch.randint(len(things), (THINGS_A_STEP,), generator=generator)],
                others[torch.multinomial(chances, OTHERS_A_STEP, True, generator=generator)],
            ]
        )
        best, winner = correlations(rows).max(1)
        hit, alarm = (SHARPNESS * (best - level)).sigmoid().split([THINGS_A_STEP, OTHERS_A_STEP])
        of_alarm = (1 - UNBOXED) * alarm * (1 - alarm) / (1 - (1 - UNBOXED) * alarm)
        slopes = SHARPNESS * torch.cat([(hit - 1) / THINGS_A_STEP, of_alarm / OTHERS_A_STEP])
        gradient = (one_hot(winner, shape[0]) * slopes[:, None]).T @ rows
        units = normalize(start + change)
        gradient += 2 * pull / shape[0] * change - units * (gradient * units).sum(1, keepdim=True)
        rate = min((step + 1) / 5, 1 - step / steps)
        change -= (
            rate * RATE / shape[1] ** 0.5 * (OWN_RATE * own(gradient) + shared(gradient.sum(0)))
        )
        level -= rate * 0.005 * of_level(-slopes.sum())
    return normalize(start + change)


class _Adam:
    """The direction of a step. torch's own optimizer imports its compiler, which takes seconds."""

    def __init__(self) -> None:
        self.mean, self.square, self.steps = torch.zeros(()), torch.zeros(()), 0

    def __call__(self, gradient: Tensor) -> Tensor:
        self.mean, self.square = (
            0.9 * self.mean + 0.1 * gradient,
            0.99 * self.square + 0.01 * gradient**2,
        )
        self.steps += 1
        return (
            self.mean
            / (1 - 0.9**self.steps)
            / ((self.square / (1 - 0.99**self.steps)).sqrt() + 1e-8)
        )


def regression(rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Ridge regression: (4, D) weights and (4,) intercepts."""
    centred, mean = rows - rows.mean(0), targets.mean(0)
    products = centred @ centred.T
    products.diagonal().add_(RIDGE * products.trace() + 1e-9)
    weights = torch.linalg.solve(products, targets - mean).T @ centred
    return weights, mean - weights @ rows.mean(0)


def split(means: Tensor, white: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """``count`` variants of each whitened mean, by spherical k-means over its examples."""
    nearest, variants = (white @ means.T).argmax(1), []
    for index, mean in enumerate(means):
        own = torch.cat([mean[None], normalize(white[nearest == index])])
        centres = normalize(mean + own[torch.randint(len(own), (count,), generator=generator)])
        for _ in range(6):
            centres = normalize(
                one_hot((own @ centres.T).argmax(1), count).T.float() @ own + 1e-3 * centres
            )
        variants.append(normalize(centres + mean))
    return torch.cat(variants)
