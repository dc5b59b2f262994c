"""Reading what a Python object holds, and putting it back, without running the object's code.

Three things are followed: attributes, the standard containers, and the variables that a function
uses. An object that keeps its state anywhere else, such as a NumPy array, is called opaque.
"""

import dis
import enum
import inspect
import re
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

Contents = dict[Any, object]
"""What an object holds, by key, position or attribute name."""

# Values that cannot change, and code that is not the model's. Only their identity is compared.
# fmt: off
IMMUTABLE = (
    bool, int, float, complex, str, bytes, range, slice, types.NoneType, types.EllipsisType,
    enum.Enum, re.Pattern, PurePath, np.generic, np.dtype, np.ufunc,
    torch.dtype, torch.device, torch.layout, torch.memory_format,
    types.ModuleType, types.BuiltinFunctionType, types.MethodDescriptorType,
    types.GenericAlias, types.UnionType,
)
# Objects from these packages, such as optimisers, loggers and tables of data, are not followed.
# They are no part of the model, and they change all the time, some in other threads.
_INFRASTRUCTURE = (
    "asyncio.", "concurrent.", "dagnorm.", "logging.", "multiprocessing.", "queue.", "threading.",
    "_thread.", "_contextvars.", "torch._C.", "torch._dynamo.", "torch._ops.", "torch.distributed.",
    "torch.futures.", "torch.fx.", "torch.jit.", "torch.nn.modules.module.", "torch.optim.",
    "torch.utils.", "lightning.", "pytorch_lightning.", "pandas.",
)
# fmt: on
_COLLECTIONS = list, deque, bytearray, set, frozenset, tuple
_WRAPS_FUNCTION = partial, types.MethodType, types.CellType, staticmethod
_MAPPINGS = dict, OrderedDict, defaultdict, types.MappingProxyType
_READABLE_BUILT_INS = {object, types.SimpleNamespace, torch.Size, *_MAPPINGS, *_COLLECTIONS}
_HEAP_TYPE = 1 << 9  # the bit of type.__flags__ that every class statement sets
_Result = TypeVar("_Result")


class Holder:
    """One way in which an object holds others. A dict subclass has both items and attributes."""

    keys_are_attributes = True

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.saved = self.read()

    def read(self) -> Contents:
        raise NotImplementedError

    def restore(self) -> None:
        """Put back the saved contents, if they can be written."""

    def live_views(self) -> list[Iterable[object]] | None:
        """Return views of all keys and values, which are faster to compare than to `read` again."""
        return None

    def has_changed(self) -> bool:
        now = self.read()
        return list(now) != list(self.saved) or bool(self.changed_keys(now))

    def changed_keys(self, now: Contents) -> set[Any]:
        """Return the keys that were added or removed, or whose value was replaced."""
        replaced = {key for key in now if key in self.saved and now[key] is not self.saved[key]}
        return replaced | (now.keys() ^ self.saved.keys())


class _DictItems(Holder):
    """Uses the built-in type's methods, since a subclass may forbid changes or fill in lazily."""

    keys_are_attributes = False

    def __init__(self, owner: Any, mapping: dict[Any, Any]) -> None:
        self._mapping = mapping
        self._base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
        super().__init__(owner)

    def read(self) -> Contents:
        return dict(self._base.items(self._mapping))

    def restore(self) -> None:
        # Another thread may be reading a weight from this dict, so it is never emptied.
        for key in self.changed_keys(self.read()):
            if key in self.saved:
                self._base.__setitem__(self._mapping, key, self.saved[key])
            else:
                self._base.__delitem__(self._mapping, key)
        if self.has_changed():  # only the order is left to mend
            for key, value in self.saved.items():
                self._base.__delitem__(self._mapping, key)
                self._base.__setitem__(self._mapping, key, value)

    def live_views(self) -> list[Iterable[object]]:
        return [self._base.keys(self._mapping), self._base.values(self._mapping)]


class Attributes(_DictItems):
    keys_are_attributes = True

    def __init__(self, owner: object) -> None:
        super().__init__(owner, object.__getattribute__(owner, "__dict__"))


class _ReadOnlyItems(Holder):
    keys_are_attributes = False

    def read(self) -> Contents:
        return dict(self.owner)

    def live_views(self) -> list[Iterable[object]]:
        return [self.owner.keys(), self.owner.values()]


class _Elements(Holder):
    keys_are_attributes = False

    def __init__(self, owner: object, base: Any) -> None:
        self._base = base
        super().__init__(owner)

    def read(self) -> Contents:
        return dict(enumerate(self._base.__iter__(self.owner)))

    def restore(self) -> None:
        fill = set.update if self._base is set else self._base.extend
        self._base.clear(self.owner)
        fill(self.owner, self.saved.values())

    def live_views(self) -> list[Iterable[object]]:
        return [] if self._base in (tuple, frozenset) else [self.owner]


class _Fields(Holder):
    """Attributes that are not in a ``__dict__``, such as those of a dataclass with slots."""

    def __init__(self, owner: object, names: list[str]) -> None:
        self._names = names
        super().__init__(owner)

    def read(self) -> Contents:
        fields: Contents = {}
        for name in self._names:
            with suppress(AttributeError, ValueError):  # it is not set
                fields[name] = object.__getattribute__(self.owner, name)
        return fields

    def restore(self) -> None:
        for name in self.changed_keys(self.read()):
            if name in self.saved:
                object.__setattr__(self.owner, name, self.saved[name])
            else:
                object.__delattr__(self.owner, name)


class ClassAttributes(Holder):
    def read(self) -> Contents:
        own = {key: value for key, value in vars(self.owner).items() if not key.startswith("__")}
        own.pop("_abc_impl", None)  # the cache of isinstance
        return {**own, "__bases__": self.owner.__bases__}

    def restore(self) -> None:
        for name in self.changed_keys(self.read()):
            if name in self.saved:
                type.__setattr__(self.owner, name, self.saved[name])
            else:
                type.__delattr__(self.owner, name)

    def live_views(self) -> list[Iterable[object]]:
        return [vars(self.owner).keys(), vars(self.owner).values()]


class Variables(Holder):
    """A function's closure, defaults and globals. These are not the model's to restore."""

    def read(self) -> Contents:
        function = self.owner
        return {
            **self._globals(),
            **vars(function),
            **dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)),
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
        }

    def _globals(self) -> Contents:
        """Return the globals that it names, without classes and functions of other files."""
        scope = self.owner.__globals__
        if str(scope.get("__name__")).startswith("torch."):
            return {}
        used = {name: scope[name] for name in _global_names(self.owner.__code__) if name in scope}
        return {
            name: value
            for name, value in used.items()
            if not isinstance(value, type | types.ModuleType | types.FunctionType)
            or getattr(value, "__globals__", None) is scope
        }


class _ScriptAttributes(Holder):
    """The attributes of a TorchScript module, which live in C++ and are read as copies."""

    def read(self) -> Contents:
        listing = torch._C._jit_debug_module_iterators(self.owner._c)  # type: ignore[attr-defined]
        attributes = listing["named_attributes"]
        return {k: value for k, value in attributes if not isinstance(value, torch.ScriptObject)}

    def restore(self) -> None:
        for name in self.changed_keys(self.read()):
            self.owner._c.setattr(name, self.saved[name])


def holders(value: Any) -> list[Holder]:
    """Return the ways in which an object holds others, each with its present contents saved."""
    kind: type = type(value)
    if kind is types.FunctionType:
        home = f"{value.__globals__.get('__name__')}."
        return [] if home.startswith(_INFRASTRUCTURE) else [Variables(value)]
    if issubclass(kind, type):
        return [ClassAttributes(value)] if has_class_attributes(value) else []
    if issubclass(kind, IMMUTABLE):
        return []
    found: list[Holder] = []
    if issubclass(kind, dict):
        found.append(_DictItems(value, value))
    elif kind is types.MappingProxyType:
        found.append(_ReadOnlyItems(value))
    elif issubclass(kind, _COLLECTIONS):
        found.append(_Elements(value, next(c for c in _COLLECTIONS if issubclass(kind, c))))
    elif is_infrastructure(kind):
        return []
    if issubclass(kind, torch.jit.ScriptModule):
        found.append(_ScriptAttributes(value))
    if kind.__dictoffset__:
        found.append(Attributes(value))
    if names := _field_names(kind):
        found.append(_Fields(value, names))
    return found


def _for_each_type(function: Callable[[type], _Result]) -> Callable[[type], _Result]:
    """Cache a function of a class. mypy does not know that `lru_cache` takes classes."""
    return lru_cache(maxsize=1024)(function)


@_for_each_type
def is_opaque(kind: type) -> bool:
    """Whether objects of this type can change in a way that their `holders` do not show."""
    if issubclass(kind, torch.jit.ScriptModule):
        return True
    if issubclass(kind, (type, types.FunctionType, Tensor, *IMMUTABLE, *_WRAPS_FUNCTION)):
        return False
    if kind in _READABLE_BUILT_INS or is_infrastructure(kind):
        return False
    native = {base for base in kind.__mro__ if not base.__flags__ & _HEAP_TYPE}
    has_attributes = kind.__dictoffset__ or hasattr(kind, "__slots__")
    return not (has_attributes and native <= _READABLE_BUILT_INS)


@_for_each_type
def is_infrastructure(kind: type) -> bool:
    if issubclass(kind, Tensor | nn.Module):
        return False
    return any(f"{base.__module__}.".startswith(_INFRASTRUCTURE) for base in kind.__mro__)


def has_class_attributes(kind: type) -> bool:
    """Whether a class can hold settings that its objects share."""
    if issubclass(kind, (Tensor, *IMMUTABLE)) or is_infrastructure(kind):
        return False
    return bool(kind.__flags__ & _HEAP_TYPE)


def holds_tensors(start: object) -> bool:
    seen, pending = {}, [start]
    while pending:
        value = pending.pop()
        if isinstance(value, Tensor):
            return True
        if id(value) in seen or isinstance(value, type):
            continue
        seen[id(value)] = value
        for holder in holders(value):
            pending += holder.saved.values()
    return False


@_for_each_type
def _field_names(kind: type) -> list[str]:
    if kind is types.CellType:
        return ["cell_contents"]
    bases = [b for b in kind.__mro__ if b in _WRAPS_FUNCTION or "__slots__" in vars(b)]
    members = (member for base in bases for member in vars(base).items())
    names = [name for name, member in members if inspect.ismemberdescriptor(member)]
    return [name for name in names if not name.endswith("offset__")]


@lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> list[str]:
    """``code.co_names`` would also list attributes, and so take ``x.data`` for a global."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # a lambda, a comprehension or an inner function
            names += _global_names(constant)
    return names
