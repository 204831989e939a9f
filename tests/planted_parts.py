"""A known two-layer library: 4 objects, each made of 3 of 6 shared parts."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

N_TYPES = 8
OBJECTS = [(0, 1, 2), (0, 3, 4), (1, 4, 5), (2, 3, 5)]


def ring(random, count, radius):
    angles = 2 * np.pi * (random.random() + (np.arange(count) + 0.3 * random.random(count)) / count)
    points = radius * random.uniform(0.8, 1.2, (count, 1)) * np.c_[np.cos(angles), np.sin(angles)]
    return points - points.mean(0)


class PlantedParts:
    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.parts = [(random.choice(N_TYPES, 4, False), ring(random, 4, 3.5)) for _ in range(6)]
        self.objects = [(np.array(parts), ring(random, 3, 14)) for parts in OBJECTS]

    def draw(self, n):
        """Tables of points with a tenth missing and some clutter, and which object each shows."""
        random, tables = self.random, []
        labels = random.integers(len(self.objects), size=n)
        for label in labels:
            root, rows = random.uniform(30, 70, 2), []
            for part, offset in zip(*self.objects[label], strict=True):
                types, offsets = self.parts[part]
                centre = root + offset + random.normal(0, 0.7, 2)
                points = np.c_[centre + offsets + random.normal(0, 0.5, offsets.shape), types]
                rows.append(points[random.random(len(points)) < 0.9])
                extra = random.poisson(0.3)
                clutter = centre + random.normal(0, 2.5, (extra, 2))
                rows.append(np.c_[clutter, random.integers(N_TYPES, size=extra)])
            tables.append(torch.from_numpy(random.permutation(np.concatenate(rows))))
        return tables, labels

    def errors(self, library):
        """The worst offset error in each layer; infinite unless each truth has its own copy."""
        if len(library.layers) != 2:
            return [np.inf, np.inf]
        first, (names, shifts) = compare(library.layers[0], self.parts)
        # A part's root is arbitrary, so its parents' offsets are corrected for where it was put.
        objects = [(names[parts], offsets + shifts[parts]) for parts, offsets in self.objects]
        return [first, compare(library.layers[1], objects)[0]]


def compare(layer, truths):
    errors = np.full((len(truths), len(layer)), 1e9)
    shifts = np.zeros((*errors.shape, 2))
    for c in range(len(layer)):
        likely = layer.presence[c] > 0.5
        kinds, found = layer.types[c, likely].argmax(1).numpy(), layer.offsets[c, likely].numpy()
        for t, (types, offsets) in enumerate(truths):
            if sorted(kinds) == sorted(types):
                differences = offsets[np.argsort(types)] - found[np.argsort(kinds)]
                shifts[t, c] = differences.mean(0)
                errors[t, c] = np.linalg.norm(differences - shifts[t, c], axis=1).max()
    rows, columns = linear_sum_assignment(errors)
    if len(rows) < len(truths):
        return np.inf, (np.zeros(len(truths), int), np.zeros((len(truths), 2)))
    return errors[rows, columns].max(), (columns, shifts[rows, columns])
