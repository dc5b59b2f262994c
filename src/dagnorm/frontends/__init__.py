"""Turns a model into a `Network`. It only translates, and measures nothing.

There is one tracer, in `torch/`, which records the operators that a module runs. An ONNX file is
run as a module under it, by `onnx/`. `common/` builds the nodes. Read `torch/capturing.py` first.
"""

from dagnorm.frontends.common.activations import register_activation
from dagnorm.frontends.onnx import load_onnx
from dagnorm.frontends.torch.capturing import capture

__all__ = ["capture", "load_onnx", "register_activation"]
