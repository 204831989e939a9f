"""Classes from a graph of nearest neighbours, by spectral clustering."""

import warnings
from typing import Any

import numpy as np

NEIGHBOURS, PARTITIONS = 7, 8
EVENNESS = 2.0  # how much worse a cut counts for its classes' unequal sizes
SLACK = 0.02  # added to each class's share of cut edges, so that size counts among clean cuts too
MOST_CLASSES, GAP_SLACK = 20, 0.01


class Graph:
    """From the (n, k) nearest neighbours of each patch."""

    def __init__(self, neighbours: np.ndarray, seed: int) -> None:
        from scipy import sparse

        n, count = neighbours.shape
        rows = np.ones(n * count), neighbours.ravel(), np.arange(n + 1) * count
        self.edges = (edges := sparse.csr_array(rows, (n, n))) + edges.T
        self.seed = seed

    def spectrum(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The normalized Laplacian's lowest eigenvalues, rising, and their (n, count) vectors."""
        from scipy.sparse.linalg import lobpcg

        scale = self.edges.sum(1) ** -0.5
        walk, n = (self.edges * scale[:, None] * scale).tocsr(), len(scale)
        if n <= max(400, 6 * count):
            values, vectors = np.linalg.eigh(walk.toarray())
        else:
            # A block method, as separate classes give one eigenvalue several times.
            start = np.random.default_rng(self.seed).normal(size=(n, count + 2))
            with warnings.catch_warnings(action="ignore"):  # the last few need not converge
                values, vectors = lobpcg(walk, start, tol=2e-3, maxiter=80)
        order = np.argsort(-values)[:count]
        return 1 - values[order], vectors[:, order]

    def natural_count(self) -> int:
        """The number of classes after which the eigenvalues rise most steeply."""
        most = min(MOST_CLASSES, self.edges.shape[0] // (NEIGHBOURS + 1))
        values = self.spectrum(max(2, most) + 1)[0] + GAP_SLACK
        return int(np.argmax(values[2:] / values[1:-1])) + 2

    def classes(self, count: int) -> np.ndarray:
        """(n,) labels. Finer partitions are merged down, and the best cut is kept."""
        from scipy.cluster.vq import kmeans2

        n, found, random = self.edges.shape[0], [], np.random.default_rng(self.seed)
        vectors = self.spectrum(min(n, 2 * count))[1]
        for step in range(PARTITIONS + 1):
            some = vectors[:, : count + count * step // PARTITIONS]
            points = some / (1e-9 + np.linalg.norm(some, axis=1, keepdims=True))
            seeds = _far_apart(points, random)
            with warnings.catch_warnings(action="ignore"):  # of patches that are copies
                labels = kmeans2(points, seeds, minit="matrix")[1]
            found.append(self._merged(np.unique(labels, return_inverse=True)[1], count))
        return min(found, key=lambda each: each[0])[1]

    def _merged(self, labels: np.ndarray, count: int) -> tuple[float, np.ndarray]:
        while True:
            members = np.eye(labels.max() + 1)[labels]
            between = members.T @ (self.edges @ members)
            volumes, within = between.sum(1), between.diagonal()
            own = np.stack(_costs(within, volumes, volumes.sum()))
            if len(volumes) <= count:
                return float(_total(*own.sum(1))), labels
            pairs = within[:, None] + within + 2 * between, volumes[:, None] + volumes
            changes = np.stack(_costs(*pairs, volumes.sum())) - own[:, None] - own[..., None]
            totals = _total(*(own.sum(1)[:, None, None] + changes).clip([[[1e-9]], [[-99]]]))
            np.fill_diagonal(totals, np.inf)
            kept, dropped = np.unravel_index(totals.argmin(), totals.shape)
            labels = np.unique(np.where(labels == dropped, kept, labels), return_inverse=True)[1]


def _far_apart(points: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """As many of the unit points as they have dimensions. Classes lie at right angles there."""
    chosen, nearness = [random.integers(len(points))], np.zeros(len(points))
    while len(chosen) < points.shape[1]:
        nearness = np.maximum(nearness, points @ points[chosen[-1]])
        chosen.append(nearness.argmin())
    return points[chosen]


def _costs(within: np.ndarray, volumes: np.ndarray, whole: float) -> tuple[np.ndarray, np.ndarray]:
    """Each class's share of cut edges, and its part in the sizes' negative entropy."""
    return SLACK + 1 - within / volumes, volumes / whole * np.log(volumes / whole)


def _total(cut: Any, unevenness: Any) -> Any:
    return np.log(cut) + EVENNESS * unevenness
