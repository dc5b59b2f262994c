"""A record of a model's Python state, to undo what a forward changes and to notice changes."""

import inspect
from collections import OrderedDict, deque
from collections.abc import Container, Iterator
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm.frontends.torch import reachable
from dagnorm.frontends.torch.operators import private
from dagnorm.frontends.torch.reachable import Contents, Holder

WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_IMMUTABLE = frozenset(reachable.IMMUTABLE)
_CONTAINERS = frozenset([dict, OrderedDict, list, set, tuple, torch.Size])
_MAX_NESTING = 32  # containers that differ and are nested deeper count as changed
_tensor_form = attrgetter("shape", "dtype", "device")


class _Visit(NamedTuple):
    """An object that was reached from the model, and the way to it."""

    value: Any
    parent: "_Visit | None"
    key: object
    is_attribute: bool
    in_script: bool  # reached through a function's variables, so it is not the model's own

    def dotted_name(self) -> str:
        parts, visit = [], self
        while visit.parent is not None:
            if visit.key not in ("cell_contents", "_parameters", "_buffers", "_modules"):
                parts.append(f".{visit.key}" if visit.is_attribute else f"[{visit.key!r}]")
            visit = visit.parent
        return "".join([str(visit.key), *reversed(parts)]).lstrip(".")


class _Log(NamedTuple):
    """An object of the user's script that the forward writes to, such as a list of activations."""

    owner: object  # kept alive, so that its id is not used again
    keys: set[Any] | None  # None if it is a sequence, of which all is ignored


class Snapshot:
    """The attributes, containers, hooks, classes and closures behind a model, as they are now.

    It does not hold the values inside tensors. An object that only a function refers to belongs to
    the user's script and not to the model, so it is never restored. If the forward itself writes
    to such an object, as a hook that logs does, those writes do not count as changes.
    """

    def __init__(self, model: nn.Module, earlier: "Snapshot | None" = None) -> None:
        self.model, self.modules = model, dict(model.named_modules())
        self.opaque: list[object] = []
        """The objects that could change unseen. With any, a capture is good for one use."""
        self._module_ids = set(map(id, self.modules.values()))
        self._logs: dict[int, _Log] = earlier._logs if earlier else {}
        self._tensor_visits: list[_Visit] = []
        self._own_holders: list[Holder] = []
        self._script_holders: list[Holder] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []  # each with a copy
        self._empty: list[Any] = []  # most of a module's containers, which need no holder
        self._reached_twice: set[int] = set()
        self._walk()

        self.tensors: list[Tensor] = [visit.value for visit in self._tensor_visits]
        self._tensor_forms = list(map(_tensor_form, self.tensors))
        self._holders = self._own_holders + self._script_holders
        self._objects = [h.owner for h in self._holders if isinstance(h, reachable.Attributes)]
        self._types = list(map(type, self._objects))

        # One flat list of every key and value lets `_is_unchanged` run without a Python loop.
        self._views: list[Any] = []
        self._without_views: list[Holder] = []
        for holder in self._holders:
            if (views := holder.live_views()) is None:
                self._without_views.append(holder)
            else:
                self._views += views
        self._lengths = list(map(len, self._views))
        self._entries = list(chain.from_iterable(self._views))

    def named_tensors(self, leave_out: Container[int]) -> Iterator[tuple[str, Tensor]]:
        for visit in self._tensor_visits:
            if id(visit.value) not in leave_out:
                yield visit.dotted_name(), visit.value

    def restore(self) -> None:
        """Put back whatever has been added, removed or replaced, and touch nothing else."""
        for array, copy in self._arrays:
            if array.shape == copy.shape:
                array[...] = copy
        if self._is_unchanged():
            return
        for container in filter(None, self._empty):
            container.clear()
        for holder in self._own_holders:
            if holder.has_changed():
                holder.restore()
        for holder in self._script_holders:
            if holder.has_changed():
                has_keys = holder.keys_are_attributes or isinstance(holder.owner, dict)
                keys = holder.changed_keys(holder.read()) if has_keys else None
                self._logs[id(holder.owner)] = _Log(holder.owner, keys)

    def refresh(self, fixed: Container[int]) -> "Snapshot | None":
        """Return a snapshot of now, or None if the model may compute something else.

        A tensor may have been replaced by one of the same shape, dtype and device, as training
        does with a running average, unless its id is in ``fixed``.
        """
        if self.opaque or list(map(type, self._objects)) != self._types:
            return None
        if list(map(_tensor_form, self.tensors)) != self._tensor_forms:
            return None
        if self._is_unchanged():
            return self
        if any(self._empty):
            return None
        newer = Snapshot(self.model, self)
        saved = {id(holder.owner): holder.saved for holder in self._holders}

        def equivalent(old: Any, new: Any, depth: int) -> bool:
            if old is new:
                return True
            if isinstance(old, Tensor) and isinstance(new, Tensor):
                tied = id(old) in self._reached_twice or id(new) in newer._reached_twice
                return not tied and id(old) not in fixed and _tensor_form(old) == _tensor_form(new)
            if type(old) is not type(new) or depth > _MAX_NESTING:
                return False
            if type(old) in _CONTAINERS:
                (holder, *_) = reachable.holders(new)
                return all_equivalent(saved.get(id(old), {}), holder.saved, depth + 1)
            return isinstance(old, reachable.IMMUTABLE) and bool(old == new)

        def all_equivalent(old: Contents, new: Contents, depth: int) -> bool:
            if list(old) != list(new):
                return False
            return all(equivalent(old[key], new[key], depth) for key in old)

        for holder in self._holders:
            if holder.has_changed():
                old = self._relevant(holder.owner, holder.saved)
                new = self._relevant(holder.owner, holder.read())
                if not all_equivalent(old, new, 0):
                    return None
        return newer

    def _is_unchanged(self) -> bool:
        """Whether every holder has the very objects that it had. This runs at each use."""
        return (
            not any(self._empty)
            and list(map(len, self._views)) == self._lengths
            and all(map(is_, chain.from_iterable(self._views), self._entries))
            and not any(holder.has_changed() for holder in self._without_views)
        )

    def _relevant(self, owner: object, items: Contents) -> Contents:
        """Leave out the items that have no bearing on what the model computes in eval mode."""
        if log := self._logs.get(id(owner)):
            return {} if log.keys is None else {k: items[k] for k in items if k not in log.keys}
        if id(owner) not in self._module_ids:
            return items
        if isinstance(owner, WRAPPERS):  # its own forward is never run
            items = {key: value for key, value in items.items() if key in _MODULE_ATTRIBUTES}
        items = dict(items)
        items.pop("training", None)
        return items

    def _walk(self) -> None:
        """Visit each object that can be reached from the modules or from the global hooks."""
        roots: list[tuple[str, object]] = list(self.modules.items())
        for table in "_global_forward_hooks", "_global_forward_pre_hooks":
            roots.append(("hooks", private(f"nn.modules.module.{table}")))
        seen = {id(root): root for _, root in roots}
        pending = deque(_Visit(root, None, name, True, False) for name, root in roots)
        while pending:
            visit = pending.popleft()
            kind = type(visit.value)
            if id(kind) not in seen:
                seen[id(kind)] = kind
                pending.append(visit._replace(value=kind))
            in_script = visit.in_script and not issubclass(kind, nn.Module)
            for holder in self._record(visit, in_script):
                leads_to_script = in_script or type(holder) is reachable.Variables
                is_class = type(holder) is reachable.ClassAttributes
                for key, value in self._relevant(holder.owner, holder.saved).items():
                    if type(value) in _IMMUTABLE:
                        continue
                    if type(value) in _CONTAINERS and not value and not leads_to_script:
                        self._empty.append(value)
                    elif id(value) in seen:
                        self._reached_twice.add(id(value))
                    elif not is_class or key == "forward" or not _is_method(value):
                        seen[id(value)] = value
                        step = _Visit(
                            value, visit, key, holder.keys_are_attributes, leads_to_script
                        )
                        # What the model holds itself comes first, in case the script has it too.
                        if leads_to_script:
                            pending.append(step)
                        else:
                            pending.appendleft(step)

    def _record(self, visit: _Visit, in_script: bool) -> list[Holder]:
        """Save the state of one object, and return its holders."""
        value = visit.value
        kind: type = type(value)
        if issubclass(kind, Tensor):
            if not (nn.parameter.is_lazy(value) or value.is_nested):
                self._tensor_visits.append(visit)
            if kind in (Tensor, nn.Parameter) and not in_script and not vars(value):
                self._empty.append(vars(value))
                return []
        elif reachable.is_opaque(kind):
            self.opaque.append(value)
            if kind is np.ndarray and value.flags.writeable and not in_script:
                self._arrays.append((value, value.copy()))
        holders = reachable.holders(value)
        (self._script_holders if in_script else self._own_holders).extend(holders)
        return holders


def _is_method(value: object) -> bool:
    """Whether a class attribute is a method, a property or the like."""
    return inspect.isroutine(value) or inspect.isdatadescriptor(value)
