"""The front ends, which only translate: a PyTorch model or an ONNX file becomes a `Network`."""

from dagnorm.frontends.common.activations import register_activation
from dagnorm.frontends.onnx import load_onnx
from dagnorm.frontends.torch.capturing import capture

__all__ = ["capture", "load_onnx", "register_activation"]
