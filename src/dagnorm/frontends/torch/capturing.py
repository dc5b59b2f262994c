"""Capturing a PyTorch model, and capturing it again when it changes."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from dagnorm._common.errors import DagnormError, UnsupportedModelError
from dagnorm._common.wording import argument
from dagnorm.frontends.common import opening, refusal
from dagnorm.frontends.torch import check
from dagnorm.frontends.torch.signature import Signature
from dagnorm.frontends.torch.snapshot import Snapshot
from dagnorm.frontends.torch.state import LOCK, Sandbox, own_tensors
from dagnorm.frontends.torch.tracer import Tracer
from dagnorm.frontends.torch.watcher import Watcher
from dagnorm.network import Network
from dagnorm.network.collector import collector_paused
from dagnorm.network.constants import ancestry, evaluate, without_autocast
from dagnorm.network.dag import Dag


def capture(
    model: nn.Module,
    example: Any = None,
    *,
    output: int | str | None = None,
    unsupported: opening.Unsupported = "refuse",
    check: bool = True,
) -> Network:
    """Trace a model in eval mode, check the trace on a second input, and return a `Network`.

    ``example`` is a shape without the batch axis, or a batched tensor, whose values are not used.
    For several arguments it is a tuple of those, or a dict of them by keyword. They may be nested
    in lists and dicts, and a number or flag among them is passed on as it is. It defaults to the
    model's ``input_shape``. ``output`` picks one part of the result, by position or name; by
    default all count.

    `UnsupportedModelError` lists each op that has no path norm. With ``unsupported="open"`` the
    model is opened there instead, and may take token ids. ``check=False`` trusts the trace, which
    is faster. The model is left exactly as it was.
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
    opens = opening.wants_opening(unsupported)
    signature = Signature.read(example, output, model)
    for given in signature.examples:
        if given is not None and not given.is_floating_point() and not opens:
            raise UnsupportedModelError(
                f"The example holds {given.dtype}, and a path norm is for real inputs. Pass a "
                "float tensor or a shape; with an embedding, measure the layers after it. Or pass "
                f"{argument('unsupported', 'open')} {refusal.OPENING}."
            )
    return Network(_Capture(model, signature, opens, check), model)


def fresh_dag(network: Network) -> Dag:
    """Return the DAG that `capture` has just made, without asking whether the model has changed."""
    return cast(_Capture, network._current).dag


def signature_of(network: Network) -> Signature:
    """Return how the model of a captured network is called."""
    current: Any = network._current
    while not isinstance(current, _Capture):  # the logits' network wraps its model's
        (current,) = current.args
    return current.signature


def run_rows(network: Network, batches: Sequence[Tensor]) -> list[Tensor]:
    """Return the model's own outputs for each row, in its own number type.

    Rows run one at a time, since a batch can round otherwise, and some models take no other size.
    A network that no module computes, such as a model's logits, evaluates itself.
    """
    captured = network._current
    if not isinstance(captured, _Capture):
        dtype = captured().dtype
        result = network(*(batch.to(dtype) for batch in batches))
        return [y.to(dtype) for y in (result if isinstance(result, tuple) else [result])]
    with LOCK:
        watcher = Watcher(Sandbox(captured.model))
        samples = captured.signature.sample(watcher.sandbox.registered, seed=0)
        batches = [batch.to(sample) for batch, sample in zip(batches, samples, strict=True)]
        results = [
            watcher.outputs(captured.signature, [x[None] for x in row])
            for row in zip(*batches, strict=True)
        ]
    return [torch.stack(rows) for rows in zip(*results, strict=True)]


class _Capture:
    """Returns the model's DAG at each use of a network, and traces again if it has changed."""

    _snapshot: Snapshot
    _fixed: set[int]  # ids of the tensors that the DAG holds itself, and cannot look up by name

    def __init__(self, model: nn.Module, signature: Signature, opens: bool, checks: bool) -> None:
        self.model, self.signature, self.opens, self.checks = model, signature, opens, checks
        with LOCK, collector_paused():
            self._capture()

    def __call__(self) -> Dag:
        with LOCK:
            snapshot = self._snapshot.refresh(self._fixed)
            if snapshot is None or not self._read_values_hold():
                with collector_paused():
                    self._capture()
            else:
                self._snapshot = snapshot
            return self.dag

    def __reduce__(self) -> tuple[Any, ...]:
        # A DAG's constants hold functions that do not pickle, so loading traces again.
        return _Capture, (self.model, self.signature, self.opens, self.checks)

    def _read_values_hold(self) -> bool:
        """Whether the tensors that Python read still have their values."""
        if not self._read_values:
            return True
        with torch.no_grad():
            values = evaluate(self._read_program)
        return all(
            torch.equal(values[constant], was) for constant, was in self._read_values.items()
        )

    def _capture(self) -> None:
        with torch.inference_mode(False), torch.no_grad(), without_autocast():
            sandbox = Sandbox(self.model)
            _check_materialised(sandbox)
            tracer, dag = self._trace_shapes(sandbox) or self._trace(sandbox, compute=True)
        dag = opening.measured_part(dag)
        if tracer.branched_on:
            # The model chose a branch by the values of an integer input, such as a mask. The DAG
            # has only the example's branch, so other inputs must go through the model itself.
            dag.whole.run_model = self._run_model

        self.dag, self._snapshot = dag, sandbox.snapshot
        self._read_values, self._read_program = tracer.read_values, ancestry(tracer.read_values)
        program = [*dag.program, *dag.whole.program, *self._read_program]
        self._fixed = {id(c.example) for c in program if c.name and c not in tracer.live}
        for constant in program:
            constant.example = None  # free the tensors of the traced run

    def _run_model(self, batches: Sequence[Tensor]) -> list[Tensor]:
        with LOCK:
            return Watcher(Sandbox(self.model)).outputs(self.signature, batches)

    def _trace_shapes(self, sandbox: Sandbox) -> tuple[Tracer, Dag] | None:
        """Trace with zeros in place of costly results. Return None if that may have misled."""
        try:
            return self._trace(sandbox, compute=False)
        except DagnormError as error:
            if type(error) is UnsupportedModelError:
                raise
            return None  # the zeros may have caused the error, so the caller tries real values

    def _trace(self, sandbox: Sandbox, *, compute: bool) -> tuple[Tracer, Dag]:
        inputs = self.signature.sample(sandbox.registered, seed=0)
        tracer = Tracer(sandbox, compute=compute)
        dag = tracer.trace(self.signature, inputs)
        dag = opening.opened_or_refused(dag, tracer.escapes, tracer.reruns, opens=self.opens)
        if self.checks:
            check.check(self.signature, tracer, dag, inputs)
        return tracer, dag


def _check_materialised(sandbox: Sandbox) -> None:
    """Refuse a model with a parameter or buffer that has no values."""
    for tensor in sandbox.registered:
        if nn.parameter.is_lazy(tensor):
            problem = "has no value yet. Run the lazy model once, then measure."
        elif tensor.is_meta:
            problem = "is on the meta device and has no value. Load weights first."
        else:
            continue
        for path, module in sandbox.modules.items():
            for name, own in own_tensors(module):
                if own is tensor:
                    raise DagnormError(f"{path}.{name} {problem}".lstrip("."))
