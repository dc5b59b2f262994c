from dataclasses import replace

import numpy as np
import pytest

from dagnorm import DagnormError
from dagnorm.tabular.estimators.calibration import Calibration
from dagnorm.tabular.targets import ManyClasses, Mean

TARGET, IN_SCOPE = Mean(), np.zeros((1, 1), bool)


def of(errors):
    return Calibration.fit(TARGET, np.zeros((len(errors), 1)), np.ones((len(errors), 2)), errors)


def reach(calibration, coverage):
    return calibration.thresholds(coverage)[0]


def sets_of(chances, labels, coverage):
    """Calibrate on the first half, and return the sets and the labels of the second."""
    half, count = len(labels) // 2, chances.shape[1]
    target = ManyClasses(np.arange(count), chances.mean(axis=0))
    thresholds = Calibration.fit(target, chances[:half], None, labels[:half]).thresholds(coverage)
    return target.cover(chances[half:], None, thresholds, IN_SCOPE, coverage), labels[half:]


def draw_classes(concentrations, rows):
    rng = np.random.default_rng(0)
    chances = rng.dirichlet(concentrations, rows)
    return chances, (chances.cumsum(axis=1) < rng.random((rows, 1))).sum(axis=1)


@pytest.mark.parametrize(("n", "coverage", "rank"), [(9, 0.9, 9), (99, 0.9, 90), (100, 0.9, 91)])
def test_the_threshold_is_the_order_statistic(n, coverage, rank):
    assert reach(of(-np.arange(1.0, n + 1)), coverage) == pytest.approx(rank)


def test_many_rows_are_kept_in_bounded_space_and_never_narrow_an_interval():
    stored = of(np.arange(1.0, 10**6))
    assert len(stored.scores) <= 4096
    for coverage in 0.5, 0.9, 0.999, 0.999999:
        reached = reach(stored, coverage) / 10**6
        assert coverage <= reached <= coverage + 0.004 * (1 - coverage)


def test_intervals_follow_the_scale_and_cover_as_promised():
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        scales = rng.uniform(0.1, 5, 300)
        y = 7 + scales * rng.standard_t(2, 300)
        predictions, both = np.full((300, 1), 7.0), np.c_[scales, scales]
        thresholds = Calibration.fit(TARGET, predictions[:49], both[:49], y[:49]).thresholds(0.9)
        low, high = TARGET.cover(predictions[49:], both[49:], thresholds, IN_SCOPE, 0.9).T
        covered.append((low <= y[49:]) & (y[49:] <= high))
    assert np.mean(covered) == pytest.approx(0.9, abs=0.01)
    assert np.ptp((high - low) / scales[49:]) < 1e-7


def test_sets_cover_each_class_and_are_never_empty():
    sets, labels = sets_of(*draw_classes([3, 1, 0.1], 40_000), 0.8)
    covered = [sets[labels == k, k].mean() for k in range(3)]
    assert min(covered) > 0.77 and covered[2] < 0.84 and sets.any(axis=1).all()


def test_classes_with_few_rows_share_a_threshold_and_do_not_fill_every_set():
    sets, labels = sets_of(*draw_classes([0.01] * 200, 2000), 0.9)
    assert sets[np.arange(1000), labels].mean() > 0.87 and sets.sum(axis=1).mean() < 20


def test_a_class_never_seen_counts_as_missed():
    chances, labels = draw_classes([0.5] * 4, 20_000)
    labels[::25] = -1
    sets, new = sets_of(chances, labels, 0.9)
    assert 0.89 < (sets[np.arange(10_000), new] & (new >= 0)).mean() < 0.92
    with pytest.raises(DagnormError, match="never saw"):
        sets_of(chances, labels, 0.99)


def test_errors_name_the_remedy():
    with pytest.raises(DagnormError, match="needs 99 calibration rows, and the model has 98"):
        reach(of(np.ones(98)), 0.99)
    with pytest.raises(DagnormError, match="between 0 and 1"):
        reach(of(np.ones(98)), 90)
    with pytest.raises(ValueError, match="sorted"):
        replace(of(np.arange(5.0)), scores=np.arange(5.0)[::-1])
