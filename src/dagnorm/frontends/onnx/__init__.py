"""The ONNX front end. Only the modules below this one import the onnx package."""

from typing import Any

from dagnorm._common.errors import import_extra
from dagnorm.frontends.common.opening import Unsupported, wants_opening
from dagnorm.io.disk import PathLike
from dagnorm.network import Network

__all__ = ["load_onnx"]


def load_onnx(
    path: PathLike,
    input_shape: Any = None,
    *,
    output: int | str | None = None,
    unsupported: Unsupported = "refuse",
) -> Network:
    """Read an ONNX file as a `Network`, whose parameters are named as its initializers.

    ``input_shape`` leaves out the batch axis, and is needed only if the file leaves other sizes
    open. For several inputs it is a tuple of shapes, or a dict of them by name. ``output`` picks
    one output, by position or name; by default all that hold floats count.

    `UnsupportedModelError` lists each node that has no path norm. With ``unsupported="open"`` the
    model is opened there instead, and may take token ids.
    """
    import_extra("onnx", extra="onnx", feature="Reading an ONNX file")
    from dagnorm.frontends.onnx.loading import load

    dag = load(path, input_shape, output, opens=wants_opening(unsupported))
    return Network(lambda: dag)
