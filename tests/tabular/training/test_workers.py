"""How many of the trainer's tasks run at once."""

import os
import subprocess
import sys
import threading
import time

import joblib
import numba
import pytest

from dagnorm.tabular.training.workers import workers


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


def test_the_first_fit_after_installing_equals_the_later_ones(tmp_path):
    """Only the first compiles the trainer. The later ones load it from the cache."""
    program = (
        "import numpy as np, dagnorm as dn\n"
        "X = np.random.default_rng(0).random((300, 3))\n"
        "y, quick = np.sin(6 * X[:, 0] * X[:, 1]), {'width': 8, 'folds': 2, 'steps': 30}\n"
        "print(dn.PathNormRegressor('densenet', **quick).fit(X, y).predict(X[:3]).tolist())\n"
        "classifier = dn.PathNormClassifier(**quick).fit(X, y.round())\n"
        "print(classifier.predict_proba(X[:1]).tolist())\n"
    )
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, later = (subprocess.check_output([sys.executable, "-c", program], env=env) for _ in "12")
    assert first == later and any(tmp_path.rglob("*.nbc"))
