"""ROC curves over folds, with intervals that respect people and photographs."""

from dataclasses import dataclass

import numpy as np

from mlgen.core.seeds import seeded_numpy

FALSE_ALARMS = 0.01
N_RESAMPLES = 1000


def outscored(positives: np.ndarray, negatives: np.ndarray, photographs: np.ndarray) -> np.ndarray:
    """(positives, photographs) how many negatives of each photograph beat each positive.

    A tie counts half. Unlike scores, these counts can be pooled across the folds' models.
    """
    beaten = (negatives > positives[:, None]) + 0.5 * (negatives == positives[:, None])
    return beaten @ (photographs[:, None] == np.unique(photographs))


@dataclass(frozen=True)
class Curve:
    counts: np.ndarray  # from ``outscored``, for every positive
    people: np.ndarray  # (positives,)
    photographs: np.ndarray  # (negatives,)

    def false_alarms(self) -> np.ndarray:
        """The false-alarm rate at which each positive is first detected."""
        return self.counts.sum(1) / len(self.photographs)

    def summary(self, seed: int) -> dict[str, float | list[float]]:
        """The AUC and the miss rate, with 95% intervals from resampling people and photographs."""
        rng, rates = seeded_numpy(seed), self.false_alarms()
        _, person = np.unique(self.people, return_inverse=True)
        _, sizes = np.unique(self.photographs, return_counts=True)
        counts = person.max() + 1, len(sizes)
        people, photographs = (rng.multinomial(n, np.full(n, 1 / n), N_RESAMPLES) for n in counts)
        resampled = photographs @ self.counts.T / (photographs @ sizes)[:, None]
        result: dict[str, float | list[float]] = {}
        for name, values, draws in (
            ("auc", 1 - rates, 1 - resampled),
            ("miss_rate", rates > FALSE_ALARMS, resampled > FALSE_ALARMS),
        ):
            means = np.average(draws, 1, weights=people[:, person])
            result[name] = float(values.mean())
            result[f"{name}_interval"] = np.quantile(means, [0.025, 0.975]).tolist()
        return result


def folds_by_person(people: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each item's fold. All of a person's items share one."""
    distinct, person = np.unique(people, return_inverse=True)
    return (seeded_numpy(seed).permutation(len(distinct)) % count)[person]
