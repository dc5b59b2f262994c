"""A record of a model's Python state, to undo what a forward changes and to notice changes."""

import types
from collections import OrderedDict, deque
from collections.abc import Container, Iterator
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dagnorm.frontends.torch import reachable
from dagnorm.frontends.torch.operators import private
from dagnorm.frontends.torch.reachable import ATOMS, Contents, Store

WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel
BOOKKEEPING = frozenset(vars(nn.Module()))

_PLAIN_ATOMS = frozenset(ATOMS)
_PLAIN_CONTAINERS = frozenset([dict, OrderedDict, list, set, tuple, torch.Size])
_PLAIN_TENSORS = Tensor, nn.Parameter
_FORM = attrgetter("shape", "dtype", "device")
_DEEPEST = 32  # levels on which two new containers are compared

_Path = tuple[Any, ...]  # a name, or (parent, key, whether that is an attribute)


class _Place(NamedTuple):
    owner: Any
    store: Store
    items: Contents
    in_closure: bool


class Snapshot:
    """The attributes, containers, hooks, classes and closures behind a model, as they are now.

    It does not hold the values inside tensors. An object that only a closure refers to belongs to
    the user's script and not to the model, so it is never restored. If the forward itself writes
    to such an object, as a hook that logs does, those writes do not count as changes.
    """

    def __init__(self, model: nn.Module, earlier: "Snapshot | None" = None) -> None:
        self.model, self.modules = model, dict(model.named_modules())
        self.tensors: list[Tensor] = []
        self._paths: list[_Path] = []
        self._logs: dict[int, tuple[Any, set[Any] | None]] = earlier._logs if earlier else {}
        self._places: list[_Place] = []
        self._empty: list[Any] = []  # most of a module's containers, which need no copy
        self._shared: set[int] = set()  # what is reached in more than one way
        self._registered = set(map(id, self.modules.values()))
        self._walk()

        mutable = [p for p in self._places if p.store.write or p.store is reachable.FUNCTION]
        self._views = [view for p in mutable if p.store.views for view in p.store.views(p.owner)]
        self._unviewed = [place for place in mutable if not place.store.views]
        self._lengths, self._entries = list(map(len, self._views)), list(chain(*self._views))
        self._objects = [p.owner for p in mutable if p.store is reachable.ATTRIBUTES]
        self._types, self._forms = list(map(type, self._objects)), list(map(_FORM, self.tensors))

    def named_tensors(self, leave_out: Container[int]) -> Iterator[tuple[str, Tensor]]:
        for tensor, path in zip(self.tensors, self._paths, strict=True):
            if id(tensor) not in leave_out:
                yield _dotted_name(path), tensor

    def restore(self) -> None:
        """Put back whatever has been added, removed or replaced, and touch nothing else."""
        if self._is_unchanged():
            return
        for container in filter(None, self._empty):
            container.clear()
        for (owner, store, then, in_closure), now in self._changed_places():
            if in_closure:
                keys = {key for key in (*then, *now) if then.get(key) is not now.get(key)}
                keyed = store.named or isinstance(owner, dict)
                self._logs[id(owner)] = owner, keys if keyed else None
            elif store.write:
                store.write(owner, then, now)

    def refreshed(self, fixed: Container[int]) -> "Snapshot | None":
        """Return a snapshot of now, or None if the model may compute something else.

        A tensor may have been replaced by one like it, unless its id is in ``fixed``.
        """
        if list(map(_FORM, self.tensors)) != self._forms:
            return None
        if list(map(type, self._objects)) != self._types:
            return None
        if self._is_unchanged():
            return self
        if any(self._empty):
            return None
        newer = Snapshot(self.model, self)
        contents = {id(place.owner): place.items for place in reversed(self._places)}

        def alike(old: Any, new: Any, depth: int = 0) -> bool:
            if old is new:
                return True
            if isinstance(old, Tensor) and isinstance(new, Tensor):
                tied = id(old) in self._shared or id(new) in newer._shared
                return not tied and id(old) not in fixed and _FORM(old) == _FORM(new)
            if type(old) is not type(new) or type(old) not in _PLAIN_CONTAINERS:
                return _same(old, new)
            then, now = contents.get(id(old), {}), reachable.stores(type(new))[0].read(new)
            return depth < _DEEPEST and _matching(then, now, alike, depth + 1)

        for place, now in self._changed_places():
            watched = self._watched(place.owner, place.items), self._watched(place.owner, now)
            if not _matching(*watched, alike):
                return None
        return newer

    def _is_unchanged(self) -> bool:
        """Whether every place holds the very objects that it did. This runs at each use."""
        return (
            not any(self._empty)
            and list(map(len, self._views)) == self._lengths
            and all(map(is_, chain.from_iterable(self._views), self._entries))
            and all(_matching(p.items, p.store.read(p.owner), _same) for p in self._unviewed)
        )

    def _changed_places(self) -> list[tuple[_Place, Contents]]:
        pairs = ((place, place.store.read(place.owner)) for place in self._places)
        return [
            (place, now)
            for place, now in pairs
            if not _matching(place.items, now, is_ if place.store.views else _same)
        ]

    def _watched(self, owner: Any, items: Contents) -> Contents:
        """Leave out the items that have no bearing on what the model computes in eval mode."""
        if id(owner) in self._logs:
            written = self._logs[id(owner)][1]
            return {} if written is None else {k: v for k, v in items.items() if k not in written}
        if id(owner) not in self._registered:
            return items
        if isinstance(owner, WRAPPERS):
            items = {key: value for key, value in items.items() if key in BOOKKEEPING}
        items = {**items}
        items.pop("training", None)
        if isinstance(owner, torch.jit.ScriptModule):
            items.pop("forward", None)  # cached at the first call
        return items

    def _walk(self) -> None:
        hooks = [private(f"nn.modules.module._global_forward_{k}hooks") for k in ("", "pre_")]
        roots = [*self.modules.items(), *(("hooks", table) for table in hooks)]
        seen = {id(root): root for _, root in roots}
        pending: deque[tuple[Any, _Path, bool]] = deque((r, (name,), False) for name, r in roots)
        known: dict[type, list[Store]] = {}
        while pending:
            owner, path, in_closure = pending.popleft()
            kind = type(owner)
            if kind not in known:
                known[kind] = reachable.stores(kind)
                if known[kind] and id(kind) not in seen and reachable.has_own_attributes(kind):
                    seen[id(kind)] = kind
                    pending.append((kind, path, in_closure))
            if issubclass(kind, Tensor) and not (nn.parameter.is_lazy(owner) or owner.is_nested):
                self.tensors.append(owner)
                self._paths.append(path)
            in_closure = in_closure and not issubclass(kind, nn.Module)
            if kind in _PLAIN_TENSORS and not in_closure and not (own := vars(owner)):
                self._empty.append(own)
                continue
            for store in known[kind]:
                items = store.read(owner)
                self._places.append(_Place(owner, store, items, in_closure))
                via_closure = in_closure or store is reachable.FUNCTION
                for key, value in self._watched(owner, items).items() if items else ():
                    if type(value) in _PLAIN_ATOMS:
                        continue
                    if type(value) in _PLAIN_CONTAINERS and not value and not via_closure:
                        self._empty.append(value)
                    elif id(value) in seen:
                        self._shared.add(id(value))
                    elif store is not reachable.CLASS or key == "forward" or not _is_method(value):
                        seen[id(value)] = value
                        # What the model holds directly comes first, in case a closure has it too.
                        add = pending.append if via_closure else pending.appendleft
                        add((value, (path, key, store.named), via_closure))


def _is_method(value: Any) -> bool:
    return isinstance(value, types.FunctionType)


def _matching(then: Contents, now: Contents, alike: Any, *more: Any) -> bool:
    if len(then) != len(now) or list(then) != list(now):
        return False
    return all(alike(*pair, *more) for pair in zip(then.values(), now.values(), strict=True))


def _same(old: Any, new: Any) -> bool:
    """Compare by identity, or by value what TorchScript and NumPy hand out as fresh copies."""
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) in (list, tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    if type(old) is dict:
        return _matching(old, new, _same)
    return isinstance(old, ATOMS) and bool(old == new)


def _dotted_name(path: _Path) -> str:
    parts = []
    while len(path) > 1:
        path, key, named = path
        if key not in ("cell_contents", "_parameters", "_buffers", "_modules"):
            parts.append(f".{key}" if named else f"[{key!r}]")
    return "".join([path[0], *reversed(parts)]).lstrip(".")
