import numpy as np
import pytest

from dagnorm import DagnormError
from dagnorm.estimators.intervals import Calibration, calibrated


def of(errors):
    return Calibration.for_intervals(np.zeros(len(errors)), np.ones(len(errors)), errors)


def reach(calibration, coverage):
    return calibration.intervals(np.zeros(1), np.ones(1), coverage)[0, 1]


@pytest.mark.parametrize(("n", "coverage", "rank"), [(9, 0.9, 9), (99, 0.9, 90), (100, 0.9, 91)])
def test_the_threshold_is_the_order_statistic(n, coverage, rank):
    assert reach(of(-np.arange(1.0, n + 1)), coverage) == pytest.approx(rank)


def test_many_rows_are_kept_in_bounded_space_and_never_narrow_an_interval():
    stored = of(np.arange(1.0, 10**6)).to_arrays()
    assert all(len(array) <= 4096 and array.dtype == np.float64 for array in stored.values())
    for coverage in 0.5, 0.9, 0.999, 0.999999:
        reached = reach(Calibration.from_arrays(stored), coverage) / 10**6
        assert coverage <= reached <= coverage + 0.004 * (1 - coverage)


def test_intervals_follow_the_scale_and_cover_as_promised():
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        scales = rng.uniform(0.1, 5, 300)
        y = 7 + scales * rng.standard_t(2, 300)
        calibration = Calibration.for_intervals(np.full(49, 7.0), scales[:49], y[:49])
        low, high = calibration.intervals(np.full(251, 7.0), scales[49:], 0.9).T
        covered.append((low <= y[49:]) & (y[49:] <= high))
    assert np.mean(covered) == pytest.approx(0.9, abs=0.01)
    assert np.ptp((high - low) / scales[49:]) < 1e-9


def test_sets_cover_as_promised_and_a_class_never_seen_counts_as_missed():
    rng = np.random.default_rng(0)
    chances = rng.dirichlet([0.5] * 4, 20_000)
    labels = (chances.cumsum(axis=1) < rng.random((20_000, 1))).sum(axis=1)
    labels[::25] = -1
    calibration = Calibration.for_sets(chances[:10_000], labels[:10_000])
    sets = calibration.sets(chances[10_000:], 0.9)
    covered = sets[np.arange(10_000), labels[10_000:]] & (labels[10_000:] >= 0)
    assert covered.mean() == pytest.approx(0.9, abs=0.01)
    with pytest.raises(DagnormError, match="never saw"):
        calibration.sets(chances, 0.99)


def test_errors_name_the_remedy():
    with pytest.raises(DagnormError, match="needs 99 calibration rows, and the model has 98"):
        reach(of(np.ones(98)), 0.99)
    with pytest.raises(DagnormError, match="between 0 and 1"):
        reach(of(np.ones(98)), 90)
    with pytest.raises(DagnormError, match=r"holdout=.*calibrate"):
        calibrated(Calibration.from_arrays({}))
    with pytest.raises(ValueError, match="sorted"):
        Calibration.from_arrays({k: v[::-1] for k, v in of(np.arange(5.0)).to_arrays().items()})
