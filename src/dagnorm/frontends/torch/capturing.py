"""Capturing a PyTorch model, and capturing it again when it changes."""

from typing import Any

import torch
from torch import nn

from dagnorm.errors import DagnormError
from dagnorm.frontends.build import moves, refusal
from dagnorm.frontends.torch.check import Check
from dagnorm.frontends.torch.signature import Signature
from dagnorm.frontends.torch.state import fingerprint
from dagnorm.frontends.torch.tracer import Tracer
from dagnorm.network import Network
from dagnorm.network.constants import ancestry, evaluate, without_autocast
from dagnorm.network.dag import Dag


def capture(model: nn.Module, example: Any = None, *, output: int | str | None = None) -> Network:
    """Trace a model in eval mode, check the trace on a second input, and return a `Network`.

    ``example`` is a shape without the batch axis, or a batched tensor, whose values are not used.
    For several inputs it is a tuple of those, or a dict of them by keyword. It defaults to the
    model's ``input_shape``. ``output`` picks one part of a tuple, dict or dataclass result, by
    position or name; by default all count.

    The model is left exactly as it was. `UnsupportedModelError` lists each op that is in the way.
    """
    if not isinstance(model, nn.Module):
        raise DagnormError(
            f"capture takes an nn.Module, not {type(model).__name__}. Wrap a function in a "
            "module, load a state dict into its model, and read an ONNX file with load_onnx."
        )
    if example is None and (example := getattr(model, "input_shape", None)) is None:
        raise DagnormError(
            "A module needs an example input after it: a shape without the batch axis, such as "
            "(3, 224, 224), or a batched tensor."
        )
    return Network(_Capture(model, Signature.read(example, output)), model)


class _Capture:
    """Called at each use of a network, it returns a DAG that is true of the model now."""

    def __init__(self, model: nn.Module, signature: Signature) -> None:
        self.model, self.signature = model, signature
        self._trace()

    def __call__(self) -> Dag:
        if fingerprint(self.model) != self._fingerprint or not self._constants_hold():
            self._trace()
        return self._dag

    def __reduce__(self) -> tuple[Any, ...]:
        return _Capture, (self.model, self.signature)  # recipes do not pickle, so trace again

    def _constants_hold(self) -> bool:
        """Whether tensor attributes have their shapes, and those that Python read their values."""
        if any(leaf.function().shape != leaf.shape for leaf in self._attributes):
            return False
        with torch.no_grad():
            values = evaluate(self._pinned_program)
        return all(torch.equal(values[constant], was) for constant, was in self._pinned.items())

    def _trace(self) -> None:
        _check_materialised(self.model)
        with torch.inference_mode(False), torch.no_grad(), without_autocast():
            inputs = self.signature.sample(self.model, seed=0)
            tracer, copies = Tracer(self.model), [x.clone() for x in inputs]
            with tracer.watching(copies) as nodes:
                outputs = [y for y in self.signature.call(self.model, copies) if y.numel()]
                ends = [tracer.read(y) for y in outputs]
                with tracer.working():
                    outputs = [y.clone() for y in outputs]
            dag = Dag(nodes, [moves.broadcast(end, end.shape) for end in ends])
            refusal.refuse_unsupported(dag, tracer.escapes)
            Check(self.signature, tracer, dag, inputs, outputs).run()
        refusal.strip_softmax(dag)

        self._dag, self._fingerprint = dag, fingerprint(self.model)
        self._pinned, self._pinned_program = tracer.pinned, ancestry(tracer.pinned)
        program = [*dag.program, *self._pinned_program]
        registered = {id(t) for t in (*self.model.parameters(), *self.model.buffers())}
        self._attributes = [c for c in program if c.name and id(c.example) not in registered]
        for constant in program:
            constant.example = None


def _check_materialised(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise DagnormError(f"{name} has no value yet. Run the lazy model once, then measure.")
        if tensor.is_meta:
            raise DagnormError(
                f"{name} is on the meta device and has no value. Load weights first."
            )
