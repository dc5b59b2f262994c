"""ONNX's own test cases for each operator. A case is either refused, or gives the stated result."""

import warnings

import numpy as np
import torch
from onnx_cases import onnx, saved
from packaging.version import Version

import dagnorm as dn

MAX_ENTRIES = 2000
MIN_AGREEING = 300  # so that a loader which refuses everything cannot pass
# Older releases of onnx align the corners to the output's length before it is rounded down. They
# state results that onnxruntime does not give, and that onnx has since corrected.
CORRECTED = {
    "test_resize_downsample_scales_linear_align_corners",
    "test_resize_downsample_scales_cubic_align_corners",
}
IS_OLD_ONNX = Version(onnx.__version__) < Version("1.24")


def plain_cases():
    """Yield each case of one node whose first input and results are small and finite float32s."""
    from onnx.backend.test.case.node import collect_testcases

    for case in collect_testcases(None):
        if not case.model or not case.data_sets or len(case.model.graph.node) != 1:
            continue
        if IS_OLD_ONNX and case.name in CORRECTED:
            continue
        inputs, outputs = case.data_sets[0]
        if not inputs or not all(
            isinstance(a, np.ndarray | np.generic) for a in [*inputs, *outputs]
        ):
            continue
        ends = [inputs[0], *outputs]
        if all(
            a.dtype == np.float32 and a.size < MAX_ENTRIES and np.isfinite(a).all() for a in ends
        ):
            yield case.name, case.model, inputs, outputs


def test_every_case_that_loads_gives_its_stated_result(tmp_path):
    agreeing = 0
    with warnings.catch_warnings(action="ignore"):
        for name, built, (x, *constants), wanted in plain_cases():
            graph = built.graph
            for info, array in zip(graph.input[1:], constants, strict=True):
                graph.initializer.append(onnx.numpy_helper.from_array(np.array(array), info.name))
            try:
                network = dn.load_onnx(saved(built, tmp_path), x.shape if x.ndim > 1 else None)
            except dn.DagnormError:
                continue
            found = network(torch.tensor(x)[None])
            found = found if isinstance(found, tuple) else [found]
            np.testing.assert_allclose(
                np.concatenate([y.flatten() for y in found]),
                np.concatenate([y.ravel() for y in wanted]),
                rtol=1e-3,
                atol=1e-5,
                err_msg=name,
            )
            agreeing += 1
    assert agreeing >= MIN_AGREEING
