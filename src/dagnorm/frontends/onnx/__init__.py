"""Reads an ONNX file as a `Network`, by running it as a torch module under the tracer.

Read `loading.py` first: it goes from a file to a checked DAG. `module.py` runs the file's nodes,
each as the torch call that `operators/` lists for it, and `tracing.py` attaches the tracer. No rule
for the path norm is written here: those are in `frontends/torch/aten.py`.

This file does not import the onnx package, which is optional.
"""

from collections.abc import Mapping, Sequence

from dagnorm._common.errors import import_extra
from dagnorm.frontends.common.opening import Unsupported, wants_opening
from dagnorm.io.disk import PathLike
from dagnorm.network import Network

__all__ = ["load_onnx"]

_RowShape = int | Sequence[int]


def load_onnx(
    path: PathLike,
    input_shape: _RowShape | Sequence[_RowShape] | Mapping[str, _RowShape] | None = None,
    *,
    output: int | str | None = None,
    unsupported: Unsupported = "refuse",
) -> Network:
    """Read an ONNX file as a `Network`, whose parameters are named as its initializers.

    The file may be compressed, as ``model.onnx.gz`` is.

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
