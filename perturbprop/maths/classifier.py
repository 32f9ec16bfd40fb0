"""Measures how well classes can be told apart on rows that the classifier has not seen."""

import numpy as np
from jaxtyping import Bool, Float, Int

from perturbprop.maths.stats import quiet

# Fixed, not tuned: enough to invert the covariance of features that nearly repeat each other.
SHRINKAGE = 0.1


def held_out_hits(
    features: Float[np.ndarray, "row feature"], classes: Int[np.ndarray, " row"], folds: Int[np.ndarray, " row"]
) -> Bool[np.ndarray, " row"]:
    """Returns whether linear discriminant analysis, fitted on the other folds, gets each row right."""
    hits = np.zeros(len(classes), dtype=bool)
    for fold in np.unique(folds):
        train = folds != fold
        with quiet():
            scaled = (features - np.nanmean(features[train], 0)) / np.nanstd(features[train], 0)
        scaled = np.nan_to_num(scaled, posinf=0, neginf=0)
        hits[~train] = _predict(scaled[train], classes[train], scaled[~train]) == classes[~train]
    return hits


def _predict(
    features: Float[np.ndarray, "row feature"],
    classes: Int[np.ndarray, " row"],
    unseen: Float[np.ndarray, "new feature"],
) -> Int[np.ndarray, " new"]:
    """Returns the class that a linear discriminant, with equal priors and a shrunk covariance, gives each new row."""
    seen_classes, class_of_row = np.unique(classes, return_inverse=True)
    centres = np.stack([features[classes == seen].mean(0) for seen in seen_classes])
    deviations = features - centres[class_of_row]
    covariance = (1 - SHRINKAGE) * deviations.T @ deviations / len(deviations) + SHRINKAGE * np.eye(features.shape[1])
    weights = np.linalg.solve(covariance, centres.T)
    scores = unseen @ weights - (centres.T * weights).sum(0) / 2
    return seen_classes[scores.argmax(1)]
