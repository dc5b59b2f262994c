"""How many of the trainer's tasks run at once."""

import threading
import time

import joblib
import numba
import pytest

from dagnorm.trainer.workers import workers


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 3)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 3)


def test_every_core_works_by_default():
    together = threading.Barrier(3, timeout=20)
    with workers(None) as run_all:
        assert sorted(run_all([together.wait] * 3)) == [0, 1, 2]


@pytest.mark.parametrize(("given", "configured"), [(1, None), (None, 1), (1, 3)])
def test_one_job_is_one_thread(given, configured):
    def task():
        time.sleep(0.01)
        return threading.get_ident()

    with joblib.parallel_config(n_jobs=configured), workers(given) as run_all:
        assert len(set(run_all([task] * 4))) == 1
