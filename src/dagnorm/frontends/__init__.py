"""The front ends, which only translate: a PyTorch model or an ONNX file becomes a `Network`."""

from dagnorm.frontends.onnx import load_onnx
from dagnorm.frontends.pytorch import capture
from dagnorm.frontends.registry import register_activation

__all__ = ["capture", "load_onnx", "register_activation"]
