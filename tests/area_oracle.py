"""The likelihood of an area in float64, written from the generative story and nothing else."""

import itertools

import numpy as np
from scipy.stats import multivariate_normal, poisson


def log_ratio(layer, composition, area, assignment):
    """``area`` is (count, places, evidence, roots). Child k takes ``assignment[k]``, or -1."""
    count, places, evidence, roots = area
    scale = layer.scale
    presence, types, offsets, covariances = (
        getattr(layer, name)[composition].double().numpy()
        for name in ("presence", "types", "offsets", "covariances")
    )
    children = np.flatnonzero(presence > 0)
    pairs = [(k, assignment[k]) for k in children if assignment[k] >= 0]
    total = sum(np.log(presence[k] if assignment[k] >= 0 else 1 - presence[k]) for k in children)

    # The children share a Gaussian root, so their positions are jointly Gaussian.
    errors, joint = [], np.kron(np.ones((len(pairs),) * 2), scale.root_spread**2 * np.eye(2))
    for at, (k, member) in enumerate(pairs):
        shares = types[k] * evidence[member]
        total += np.log(shares.sum())
        errors += list((shares[:, None] * roots[member]).sum(0) / shares.sum() - offsets[k])
        joint[2 * at : 2 * at + 2, 2 * at : 2 * at + 2] += covariances[k]
    if pairs:
        total += multivariate_normal.logpdf(errors, cov=joint)

    def clutter(rate, n):
        """Of an unordered set of n points, but for their positions."""
        return poisson.logpmf(n, rate) + np.log(np.arange(1, n + 1)).sum()

    total += clutter(max(0.5, scale.rate - len(children)), count - len(pairs))
    total -= clutter(scale.rate, count)
    for _, member in pairs:  # the other members' densities are the same under both
        distance = min(np.hypot(*places[member]), 3 * scale.spread)
        total -= multivariate_normal.logpdf([distance, 0], cov=scale.spread**2 * np.eye(2))
    return total


def best(layer, composition, area):
    """The largest log ratio over every assignment."""
    n_children, n_members = int(layer.n_children[composition]), len(area[1])
    choices = itertools.product(range(-1, n_members), repeat=n_children)
    valid = (a for a in choices if len({m for m in a if m >= 0}) == sum(m >= 0 for m in a))
    return max(log_ratio(layer, composition, area, assignment) for assignment in valid)
