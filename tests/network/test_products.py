"""The sweep's matrix product, whichever library makes it, and what a measurement imports."""

import os
import subprocess
import sys

import pytest
import torch

from dagnorm.network.readers import times_transposed

ALL_BITS = """
import torch
from dagnorm.network.readers import times_transposed
weights = torch.rand(256, 256) + 1
assert times_transposed(torch.eye(256), weights).equal(weights.T)
"""
LIGHT = """
import sys, torch, dagnorm as dn
dn.path_norm(torch.nn.Linear(3, 2), (3,))
assert not {"numba", "scipy", "sklearn", "pandas"} & set(sys.modules)
"""


@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize("strided", ["neither", "rows", "weights"])
def test_a_float32_product_agrees_with_float64(rows, strided):
    torch.manual_seed(0)
    x = torch.rand(300, rows).T if strided == "rows" else torch.rand(rows, 300)
    w = torch.rand(300, 100).T if strided == "weights" else torch.rand(100, 300)
    wanted = x.double() @ w.double().T
    torch.testing.assert_close(times_transposed(x, w).double(), wanted, rtol=1e-5, atol=0)


def test_the_environment_cannot_lower_its_precision():
    lowered = {**os.environ, "ONEDNN_DEFAULT_FPMATH_MODE": "BF16"}
    assert not subprocess.run([sys.executable, "-c", ALL_BITS], env=lowered).returncode


def test_measuring_a_module_imports_no_other_large_library():
    assert not subprocess.run([sys.executable, "-c", LIGHT]).returncode
