"""Measure, train and certify feed-forward neural networks through their path norm.

The path norm is the sum, over all paths from an input to an output, of the product of the
absolute weights on the path. ``dagnorm.__all__`` lists the public API. Each name is imported on
first use, so that ``import dagnorm`` loads neither torch, Numba nor scikit-learn.

Each package's docstring says which of its files to read first.

Working with a trained model:

- ``frontends``: turns a PyTorch or ONNX model into a `Network` (`capture`, `load_onnx`).
- ``network``: `Network`, a DAG of tensors, and the sweeps that sum over its paths.
- ``measure``: path norms, saliency, heaviest paths and Lipschitz bounds.
- ``pruning``: `prune`, which zeroes weights, and `shrink`, which removes channels.
- ``verification``: proofs about the outputs over a box of inputs, such as `output_range`.

Training and certifying:

- ``optim``: `PathPenalty` and `ProximalAdam`, for the user's own training loop.
- ``tabular``: `PathNormRegressor` and `PathNormClassifier`, which learn from a table.
- ``certificates``: turns predictions and labels into a `Certificate` (`certify`).

The paper (Li, Luo and Ma, arXiv 2103.16355):

- ``graph``: `Graph`, its DAG of single neurons.
- ``architectures``: its four networks and two assumptions.
- ``barron``: Barron functions, and the constructions in its proofs.
- ``bounds``: its generalisation bounds and sharper ones, as formulas on numbers.

Support:

- ``io``: reads tables and checkpoints, and writes files atomically.
- ``report``: plots and HTML pages.
- ``cli``: the ``dagnorm`` command.
- ``_common``: errors, `Magnitude`, message formatting and the Numba wrapper.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from dagnorm._common.errors import (
    DagnormError,
    DagnormWarning,
    UnsupportedModelError,
    needing_torch,
)
from dagnorm._common.magnitude import Magnitude, Magnitudes

__version__ = "0.4.0"

_NAMES_BY_MODULE = {
    "architectures": (
        "DenseNet", "FullyConnected", "ResNet", "ShortcutNetwork", "TwoLayer",
        "check_assumption_1", "check_assumption_2",
    ),
    "certificates": ("Certificate", "certify"),
    "frontends": ("capture", "load_onnx", "register_activation"),
    "graph": ("Graph",),
    "verification.properties": ("Property",),
    "verification.ranges": ("output_range",),
    "verification.verifying": ("verify",),
    "measure.lipschitz": ("lipschitz_bound",),
    "measure.norms": (
        "heaviest_paths", "layer_masses", "output_bound", "path_norm", "saliency", "summary",
        "weighted_path_norm",
    ),
    "pruning.masking": ("prune",),
    "verification.radius": ("certified_radius",),
    "pruning.shrinking": ("shrink",),
    "network": ("ActivationRule", "Network"),
    "tabular.estimators.evaluation": ("evaluate",),
    "io.tables.reading": ("read_table",),
    "tabular.estimators.classifier": ("PathNormClassifier",),
    "tabular.estimators.loading": ("load",),
    "tabular.estimators.regressor": ("PathNormRegressor",),
    "optim.penalty": ("PathPenalty",),
    "optim.proximal": ("ProximalAdam",),
}  # fmt: skip
_PUBLIC_MODULES = {"barron": "barron", "bounds": "bounds", "plots": "report.plots"}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = ["DagnormError", "DagnormWarning", "Magnitude", "Magnitudes", "UnsupportedModelError"]
__all__ += [*_MODULE_OF, *_PUBLIC_MODULES]

if TYPE_CHECKING:  # the same names, for editors and type checkers
    from dagnorm import barron as barron, bounds as bounds
    from dagnorm.architectures import (
        DenseNet as DenseNet,
        FullyConnected as FullyConnected,
        ResNet as ResNet,
        ShortcutNetwork as ShortcutNetwork,
        TwoLayer as TwoLayer,
        check_assumption_1 as check_assumption_1,
        check_assumption_2 as check_assumption_2,
    )
    from dagnorm.certificates import Certificate as Certificate, certify as certify
    from dagnorm.frontends import (
        capture as capture,
        load_onnx as load_onnx,
        register_activation as register_activation,
    )
    from dagnorm.graph import Graph as Graph
    from dagnorm.io.tables.reading import read_table as read_table
    from dagnorm.measure.lipschitz import lipschitz_bound as lipschitz_bound
    from dagnorm.measure.norms import (
        heaviest_paths as heaviest_paths,
        layer_masses as layer_masses,
        output_bound as output_bound,
        path_norm as path_norm,
        saliency as saliency,
        summary as summary,
        weighted_path_norm as weighted_path_norm,
    )
    from dagnorm.network import ActivationRule as ActivationRule, Network as Network
    from dagnorm.optim.penalty import PathPenalty as PathPenalty
    from dagnorm.optim.proximal import ProximalAdam as ProximalAdam
    from dagnorm.pruning.masking import prune as prune
    from dagnorm.pruning.shrinking import shrink as shrink
    from dagnorm.report import plots as plots
    from dagnorm.tabular.estimators.classifier import PathNormClassifier as PathNormClassifier
    from dagnorm.tabular.estimators.evaluation import evaluate as evaluate
    from dagnorm.tabular.estimators.loading import load as load
    from dagnorm.tabular.estimators.regressor import PathNormRegressor as PathNormRegressor
    from dagnorm.verification.properties import Property as Property
    from dagnorm.verification.radius import certified_radius as certified_radius
    from dagnorm.verification.ranges import output_range as output_range
    from dagnorm.verification.verifying import verify as verify
else:

    def __getattr__(name: str) -> object:
        with needing_torch(f"dagnorm.{name}"):
            if name in _PUBLIC_MODULES:
                return import_module(f"dagnorm.{_PUBLIC_MODULES[name]}")
            if name in _MODULE_OF:
                return getattr(import_module(f"dagnorm.{_MODULE_OF[name]}"), name)
        raise AttributeError(f"module 'dagnorm' has no attribute {name!r}")

    def __dir__() -> list[str]:
        """List the public names. Without PyTorch, omit those that would make `help` fail."""
        return sorted(__all__ if find_spec("torch") else filter(_can_import, __all__))

    def _can_import(name: str) -> bool:
        try:
            __getattr__(name)
        except DagnormError:
            return False
        return True
