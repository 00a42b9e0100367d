"""Intervals and paired tests on tables of (cases, structures), with patients as the units."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from autoseg.evaluation.summary import nanmean

RESAMPLES = 10_000


class Patients:
    """The patient of each case. One patient's scans are not independent, so they stay together."""

    def __init__(self, of_case: Sequence[object]) -> None:
        numbers = {patient: number for number, patient in enumerate(dict.fromkeys(of_case))}
        self.count, self.index = len(numbers), np.array([numbers[p] for p in of_case])
        # One fixed set of draws for all methods, so that their differences are paired.
        chances = np.full(self.count, 1 / self.count)
        draws = np.random.default_rng(0).multinomial(self.count, chances, RESAMPLES)
        self.weights = draws.astype(np.float32)[:, self.index]  # (resamples, cases)

    def resampled_means(self, table: np.ndarray) -> np.ndarray:
        """The mean over cases and then over structures, for each bootstrap draw."""
        with np.errstate(invalid="ignore"):
            means = self.weights @ np.nan_to_num(table) / (self.weights @ ~np.isnan(table))
        return nanmean(means, axis=1)

    def interval(self, resampled: np.ndarray) -> tuple[float, float]:
        """The 95% percentile interval. One patient gives none."""
        if self.count < 2 or np.isnan(resampled).all():
            return np.nan, np.nan
        low, high = np.nanquantile(resampled, (0.025, 0.975))
        return float(low), float(high)

    def paired_p(self, first: np.ndarray, second: np.ndarray, perfect: float) -> float:
        """Wilcoxon's two-sided signed-rank test on each patient's mean difference.

        A method that rightly predicts nothing has NaN. Against another's false finding it counts
        as `perfect`, or false findings would drop out of the test.
        """
        gaps = np.nan_to_num(first, nan=perfect) - np.nan_to_num(second, nan=perfect)
        per_case = nanmean(np.where(np.isnan(first) & np.isnan(second), np.nan, gaps), axis=1)
        known = ~np.isnan(per_case)
        sums, counts = (np.bincount(self.index[known], w) for w in (per_case[known], None))
        differences = sums[sums != 0] / counts[sums != 0]
        return float(stats.wilcoxon(differences).pvalue) if len(differences) > 1 else 1.0


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Adjusted so that the chance of any false finding among them is held at the chosen level."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
