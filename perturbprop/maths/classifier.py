"""How well classes can be told apart on rows that the classifier has not seen."""

import numpy as np
from jaxtyping import Bool, Float, Int

from perturbprop.maths.stats import quiet

# Fixed, not tuned: enough to invert the covariance of features that nearly repeat each other.
SHRINKAGE = 0.1


def held_out_hits(
    features: Float[np.ndarray, "row feature"], classes: Int[np.ndarray, " row"], folds: Int[np.ndarray, " row"]
) -> Bool[np.ndarray, " row"]:
    """Whether linear discriminant analysis, fitted on the other folds, gets each row right."""
    hits = np.zeros(len(classes), dtype=bool)
    for fold in np.unique(folds):
        train = folds != fold
        with quiet():
            scaled = (features - np.nanmean(features[train], 0)) / np.nanstd(features[train], 0)
        scaled = np.nan_to_num(scaled, posinf=0, neginf=0)
        seen, index = np.unique(classes[train], return_inverse=True)
        centres = np.stack([scaled[train][index == i].mean(0) for i in range(len(seen))])
        within = scaled[train] - centres[index]
        covariance = (1 - SHRINKAGE) * within.T @ within / len(within) + SHRINKAGE * np.eye(scaled.shape[1])
        weights = np.linalg.solve(covariance, centres.T)
        scores = scaled[~train] @ weights - (centres.T * weights).sum(0) / 2
        hits[~train] = seen[scores.argmax(1)] == classes[~train]
    return hits
