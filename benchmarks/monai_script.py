"""MONAI's side of the metrics benchmark: python monai_script.py REFERENCE PREDICTION"""

import sys
import warnings

import nibabel
import numpy as np
import torch
from monai import metrics


def read(path: str) -> tuple[np.ndarray, list[float]]:
    image = nibabel.load(path)
    return np.asarray(image.dataobj).T, [float(mm) for mm in image.header.get_zooms()[::-1]]


def monai_scores(
    reference: np.ndarray, prediction: np.ndarray, spacing: list[float], values: list[int]
) -> dict[str, np.ndarray]:
    """Each metric that MONAI shares with autoseg, for each label value."""
    pair = [
        torch.from_numpy(np.stack([label_map == value for value in values]))[None]
        for label_map in (prediction, reference)
    ]
    shared = {"include_background": True, "spacing": spacing}
    with warnings.catch_warnings(action="ignore"):
        scores = {
            "dice": metrics.compute_dice(*pair),
            "jaccard": metrics.compute_iou(*pair),
            "nsd": metrics.compute_surface_dice(*pair, [3.0] * len(values), **shared),
            "asd": metrics.compute_average_surface_distance(*pair, symmetric=True, **shared),
            "hd": metrics.compute_hausdorff_distance(*pair, **shared),
            "hd95": metrics.compute_hausdorff_distance(*pair, percentile=95, **shared),
        }
    return {key: score[0].numpy() for key, score in scores.items()}


if __name__ == "__main__":
    (first, spacing_mm), (second, _) = map(read, sys.argv[1:])
    found = np.union1d(first[first > 0], second[second > 0])
    print(monai_scores(first, second, spacing_mm, found.tolist()))
