"""Several processes on this machine, joined over loopback."""

import os
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from table_cases import QUICK, houses

import dagnorm as dn

EXAMPLE = Path(__file__).parents[3] / "examples" / "distributed.py"


def test_two_ranks_end_with_the_weights_of_one_process(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    for name, launcher in ("one.pt", []), ("two.pt", torchrun):
        command = [sys.executable, *launcher, EXAMPLE, "--save", tmp_path / name]
        subprocess.run(command, check=True, timeout=300, env=os.environ | loopback)
    one, two = (torch.load(tmp_path / name) for name in ("one.pt", "two.pt"))
    torch.testing.assert_close(two, one, rtol=0, atol=1e-9)
    reach = two["proximal"]["2.weight"].abs() @ two["proximal"]["0.weight"].abs()
    assert reach[0].nonzero().tolist() == [[0]]  # the target reads the first input alone


def test_the_search_on_a_dask_cluster_gives_the_local_result():
    dask = pytest.importorskip("dask.distributed")
    X, y = houses(1200)
    settings = QUICK | {"folds": 4, "steps": 20}
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        dask.LocalCluster(host="127.0.0.1", **options) as cluster,
        dask.Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
    ):
        remote = dn.PathNormRegressor(n_jobs=-1, **settings).fit(X, y)
        assert any(client.run(lambda: "dagnorm.tabular.training.descent" in sys.modules).values())
    local = dn.PathNormRegressor(**settings).fit(X, y)
    np.testing.assert_array_equal(remote.predict(X), local.predict(X))
