"""How well clusters match true classes."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def accuracy(clusters: np.ndarray, classes: np.ndarray) -> float:
    """The share that is right under the best one-to-one map."""
    table = np.zeros((clusters.max() + 1, classes.max() + 1))
    np.add.at(table, (clusters, classes), 1)
    return float(table[linear_sum_assignment(table, maximize=True)].sum() / len(classes))
