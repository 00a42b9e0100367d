import itertools

import numpy as np
import pytest
from scipy import stats

from autoseg.evaluation.statistics import Patients, holm


def test_intervals_agree_with_scipy():
    values = np.random.default_rng(0).beta(8, 2, 40)
    patients = Patients(range(40))
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=1).confidence_interval
    found = patients.interval(patients.resampled_means(values[:, None]))
    assert found == pytest.approx(expected, abs=0.002)


def test_repeated_scans_of_a_patient_add_no_certainty():
    first, second = np.random.default_rng(1).random((2, 9, 1))
    once, thrice = Patients(range(9)), Patients(np.repeat(range(9), 3))
    repeated = [np.repeat(table, 3, axis=0) for table in (first, second)]
    assert thrice.resampled_means(repeated[0]) == pytest.approx(once.resampled_means(first))
    assert thrice.paired_p(*repeated, 1) == pytest.approx(once.paired_p(first, second, 1))


def test_the_paired_test_agrees_with_counting_all_signs():
    first, second = np.random.default_rng(2).random((2, 10, 1))
    gaps = (first - second)[:, 0]
    ranks = 1 + np.argsort(np.argsort(abs(gaps)))
    sums = np.array(list(itertools.product((-1, 1), repeat=10))) @ ranks
    expected = np.mean(abs(sums) >= abs(np.sign(gaps) @ ranks))
    assert Patients(range(10)).paired_p(first, second, 1) == pytest.approx(expected)
    assert Patients(range(10)).paired_p(first, first, 1) == 1


def test_false_findings_count_against_rightly_predicting_nothing():
    nothing, false = np.full((7, 1), np.nan), np.zeros((7, 1))
    false[0] = np.nan  # here both are right
    assert Patients(range(7)).paired_p(nothing, false, 1) == pytest.approx(2 / 2**6)


def test_holm_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.7, 0.6]) == pytest.approx([0.12, 0.05, 0.12, 1, 1])
