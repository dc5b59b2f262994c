"""Looking inside Python objects, and putting their contents back, without running their code.

Containers are read and written through their base type. So one that forbids changes, or fills
itself lazily, is never asked.
"""

import array
import dis
import gc
import inspect
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

Contents = dict[Any, Any]

ATOMS = bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, np.generic

# Objects from these packages, such as optimisers and loggers, are not looked into. They are no part
# of the model, and they change all the time, some in other threads.
_INFRASTRUCTURE = tuple(
    f"{name}."
    for name in (
        *("asyncio", "concurrent", "dagnorm", "logging", "multiprocessing", "queue", "threading"),
        *("torch._C", "torch._dynamo", "torch._ops", "torch.distributed", "torch.futures"),
        *("torch.fx", "torch.jit", "torch.optim", "torch.utils", "lightning", "pytorch_lightning"),
    )
)
_BUILT_IN_MEMBERS: dict[type, list[Any]] = {
    partial: [partial.func, partial.args, partial.keywords],
    types.MethodType: [types.MethodType.__func__, types.MethodType.__self__],
}
_WRITTEN_IN_PYTHON = 1 << 9


class Store(NamedTuple):
    """One way in which an object holds others."""

    read: Callable[[Any], Contents]
    write: Callable[[Any, Contents, Contents], None] | None = None
    """``write(owner, then, now)`` puts earlier items back. An immutable store has none."""
    views: Callable[[Any], Iterable[Any]] | None = None
    """Live views of all its keys and values, where it has them."""
    named: bool = False  # its keys are attribute names


def stores(kind: type) -> list[Store]:
    """Return the ways in which the objects of a type hold others."""
    if issubclass(kind, ATOMS):
        return []
    for special, store in _SPECIAL.items():
        if issubclass(kind, special):
            return [store]
    found = [store for base, store in _CONTAINERS.items() if issubclass(kind, base)][:1]
    if not found and is_infrastructure(kind):
        return []
    if issubclass(kind, torch.jit.ScriptModule):
        found.append(SCRIPT)
    if kind.__dictoffset__:
        found.append(ATTRIBUTES)
    slotted = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    members = [m for c in slotted for m in vars(c).values() if inspect.ismemberdescriptor(m)]
    members += [m for base, own in _BUILT_IN_MEMBERS.items() if issubclass(kind, base) for m in own]
    return [*found, _members(members)] if members else found


def is_infrastructure(kind: type) -> bool:
    homes = (f"{base.__module__}." for base in kind.__mro__)
    return not issubclass(kind, Tensor | nn.Module) and any(
        h.startswith(_INFRASTRUCTURE) for h in homes
    )


def has_own_attributes(kind: type) -> bool:
    """Whether a class can hold settings that its objects share."""
    settable = bool(kind.__flags__ & _WRITTEN_IN_PYTHON)
    return settable and not issubclass(kind, Tensor) and not is_infrastructure(kind)


def holds_tensors(start: Any) -> bool:
    seen, pending = {}, [start]
    while pending:
        if isinstance(value := pending.pop(), Tensor):
            return True
        if id(value) not in seen and not isinstance(value, type):
            seen[id(value)] = value
            pending += [v for store in stores(type(value)) for v in store.read(value).values()]
    return False


def _differences(then: Contents, now: Contents) -> Iterator[tuple[Any, Any]]:
    return ((key, value) for key, value in then.items() if now.get(key, now) is not value)


def _mapping(base: Any) -> Store:
    def write(owner: Any, then: Contents, now: Contents) -> None:
        for key in now.keys() - then.keys():
            base.__delitem__(owner, key)
        for key, value in _differences(then, now):
            base.__setitem__(owner, key, value)
        if list(base.keys(owner)) != list(then):
            for key, value in then.items():
                base.__delitem__(owner, key)
                base.__setitem__(owner, key, value)

    return Store(lambda d: dict(base.items(d)), write, lambda d: (base.keys(d), base.values(d)))


def _collection(base: Any, fill: Callable[..., None] | None = None) -> Store:
    def read(owner: Any) -> Contents:
        return dict(enumerate(base.__iter__(owner)))

    def write(owner: Any, then: Contents, now: Contents) -> None:
        base.clear(owner)
        fill(owner, then.values())  # type: ignore[misc]

    return Store(read, write, lambda owner: (owner,)) if fill else Store(read)


def _members(descriptors: list[Any]) -> Store:
    """Slots, and attributes of built-in types."""
    by_name = {descriptor.__name__: descriptor for descriptor in descriptors}

    def read(owner: Any) -> Contents:
        items = {}
        for name, descriptor in by_name.items():
            with suppress(AttributeError, ValueError):  # it is not set
                items[name] = descriptor.__get__(owner)
        return items

    def write(owner: Any, then: Contents, now: Contents) -> None:
        for name in now.keys() - then.keys():
            by_name[name].__delete__(owner)
        for name, value in _differences(then, now):
            by_name[name].__set__(owner, value)

    return Store(read, write, named=True)


def _own(owner: Any) -> Contents:
    return object.__getattribute__(owner, "__dict__")


def _read_class(kind: type) -> Contents:
    if not has_own_attributes(kind):
        return {}
    own = {key: value for key, value in vars(kind).items() if not key.startswith("__")}
    return {**own, "__bases__": kind.__bases__}


def _write_class(kind: type, then: Contents, now: Contents) -> None:
    for key in now.keys() - then.keys():
        type.__delattr__(kind, key)
    for key, value in _differences(then, now):
        type.__setattr__(kind, key, value)


def _read_function(function: Any) -> Contents:
    if f"{function.__globals__.get('__name__')}.".startswith(_INFRASTRUCTURE):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    return {**_globals_used(function), **vars(function), **dict(cells), **defaults}


def _globals_used(function: Any) -> Contents:
    """Return the global variables that a function names, and the functions of its own file."""
    scope = function.__globals__
    if str(scope.get("__name__")).startswith("torch."):
        return {}
    used = {name: scope[name] for name in _global_names(function.__code__) if name in scope}
    return {
        name: value
        for name, value in used.items()
        if not isinstance(value, type | types.ModuleType | types.FunctionType)
        or getattr(value, "__globals__", None) is scope
    }


@lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = (part for part in code.co_consts if isinstance(part, types.CodeType))
    return [*names, *(name for part in inner for name in _global_names(part))]


def _read_array(entries: Any) -> Contents:
    if entries.dtype == object:
        return dict(enumerate(entries.flat))
    return (
        {}
        if isinstance(entries, np.memmap)
        else {(entries.shape, entries.dtype): entries.tobytes()}
    )


def _write_array(entries: Any, then: Contents, now: Contents) -> None:
    if entries.dtype != object and entries.flags.writeable and then.keys() == now.keys():
        (contents,) = then.values()
        entries.flat = np.frombuffer(contents, entries.dtype)


def _write_numbers(numbers: Any, then: Contents, now: Contents) -> None:
    numbers[:] = array.array(numbers.typecode, then[0])


def _read_script(module: Any) -> Contents:
    attributes = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    return {key: value for key, value in attributes if not isinstance(value, torch.ScriptObject)}


def _write_script(module: Any, then: Contents, now: Contents) -> None:
    for key, value in _differences(then, now):
        module._c.setattr(key, value)


_DICT = _mapping(dict)
_CONTAINERS: dict[type, Store] = {
    OrderedDict: _mapping(OrderedDict),
    dict: _DICT,
    list: _collection(list, list.extend),
    deque: _collection(deque, deque.extend),
    bytearray: _collection(bytearray, bytearray.extend),
    set: _collection(set, set.update),
    frozenset: _collection(frozenset),
    tuple: _collection(tuple),
}
ATTRIBUTES = Store(
    lambda owner: dict.copy(_own(owner)),
    lambda owner, then, now: _DICT.write(_own(owner), then, now),  # type: ignore[misc]
    lambda owner: (dict.keys(own := _own(owner)), dict.values(own)),
    named=True,
)
CLASS = Store(_read_class, _write_class, lambda c: (vars(c).keys(), vars(c).values()), named=True)
FUNCTION = Store(_read_function, named=True)
SCRIPT = Store(_read_script, _write_script, named=True)
_SPECIAL: dict[type, Store] = {
    type: CLASS,
    types.FunctionType: FUNCTION,
    types.CellType: _members([types.CellType.cell_contents]),
    types.ModuleType: Store(lambda _: {}),
    types.MappingProxyType: Store(lambda view: {"mapping": gc.get_referents(view)[0]}, named=True),
    weakref.ref: Store(lambda ref: {"target": ref()}, named=True),
    array.array: Store(lambda numbers: {0: numbers.tobytes()}, _write_numbers),
    np.ndarray: Store(_read_array, _write_array),
}
