"""The Python objects that a model or a function can reach, and how to put each one back."""

import contextlib
import functools
import io
import operator
import queue
import random
import socket
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy
import torch
from torch import Tensor

from ckprof.profiler.tracing.tensors import Undo, gradient_of

_ABSENT = object()
_MACHINERY = {*sys.stdlib_module_names, "ckprof", "numpy", "triton"}
# Each with the method that fills it. A subclass may forbid or redefine its own.
_CONTAINERS: dict[Any, str] = {
    OrderedDict: "__setitem__",
    dict: "__setitem__",
    list: "append",
    deque: "append",
    set: "add",
}
_GENERATORS: dict[type, tuple[str, str]] = {
    torch.Generator: ("get_state", "set_state"),
    random.Random: ("getstate", "setstate"),
    numpy.random.RandomState: ("get_state", "set_state"),
}
# An object that holds one of these has state outside Python, so it is not restored.
_LIVE = (
    *(io.IOBase, socket.socket, queue.Queue, threading.Thread, threading.Condition),
    *(type(threading.Lock()), type(threading.RLock())),
)


def parts_of(value: Any, in_model: bool) -> Iterable[object]:
    """What `value` leads to. A library's object counts only as part of a model or of its inputs."""
    if isinstance(value, Tensor):
        return vars(value), gradient_of(value), value._base
    if isinstance(value, FunctionType):
        named = [space.get(name) for space, names in _globals_of(value) for name in names]
        return *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, *named
    if isinstance(value, CellType):
        return [_read(value, "cell_contents")]
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, numpy.random.Generator):
        return [value.bit_generator]
    if isinstance(value, type):
        own = [kind for kind in value.__mro__ if _is_users(kind.__module__)]
        return [part for kind in own for part in vars(kind).values()]
    parts = _items(value) if isinstance(value, (tuple, *_CONTAINERS)) else []
    if _has_state(value, in_model):
        slots = [_read(value, name) for name in _slots(type(value))]
        attributes = getattr(value, "__dict__", {})
        if is_stateful(value) or not any(isinstance(part, _LIVE) for part in attributes.values()):
            return *parts, attributes, *slots, type(value)
        return [part for part in attributes.values() if is_stateful(part)]
    return parts


def undos_for(value: Any, in_model: bool) -> Iterator[Undo]:
    """For `value` alone, and not its parts."""
    if isinstance(value, FunctionType):
        yield from (_undo_for_names(space, names) for space, names in _globals_of(value))
    elif isinstance(value, CellType):
        yield _undo_for_attribute(value, "cell_contents")
    elif isinstance(value, numpy.random.BitGenerator):
        yield functools.partial(setattr, value, "state", value.state)
    elif _has_state(value, in_model):
        yield from (_undo_for_attribute(value, name) for name in _slots(type(value)))
    for kind, (read, write) in _GENERATORS.items():
        if isinstance(value, kind) and not isinstance(value, random.SystemRandom):
            yield functools.partial(getattr(value, write), getattr(value, read)())
    if base := next((kind for kind in _CONTAINERS if isinstance(value, kind)), None):
        yield _undo_for_container(value, base)


def is_stateful(value: object) -> bool:
    """A module, an optimiser, a scheduler, a gradient scaler, or the like."""
    return hasattr(type(value), "state_dict")


def _has_state(value: object, in_model: bool) -> bool:
    kind = type(value)
    if is_stateful(value) or kind is SimpleNamespace:
        return not isinstance(value, Iterator)
    if _is_machinery(kind.__module__) or isinstance(value, Iterator | ModuleType | type | Tensor):
        return False
    return in_model or _is_users(kind.__module__)


def _is_machinery(module: str) -> bool:
    """Not restored: torch's C++ holds pointers into an operator's cache, and would fault."""
    return module.partition(".")[0] in _MACHINERY or module.startswith(("torch._", "torch.library"))


def _is_users(module: str | None) -> bool:
    """A script, a notebook or a project's own file, and not an installed package."""
    package = (module or "").partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package not in _MACHINERY and package != "torch" and "-packages/" not in path


def _globals_of(function: FunctionType) -> list[tuple[dict[str, Any], set[str]]]:
    """The namespaces in which a user's function may look up these names."""
    if not _is_users(function.__globals__.get("__name__")):
        return []
    names = set(_names(function.__code__))
    named = (function.__globals__.get(name) for name in names)
    modules = [part for part in named if isinstance(part, ModuleType) and _is_users(part.__name__)]
    return [(space, names) for space in (function.__globals__, *map(vars, modules))]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _slots(kind: type) -> list[str]:
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [k for space in declared for k, v in space.items() if type(v) is MemberDescriptorType]


def _read(holder: object, name: str) -> object:
    with contextlib.suppress(AttributeError, ValueError):
        return object.__getattribute__(holder, name)
    return _ABSENT


def _items(container: Any) -> list[object]:
    """A mapping's keys and values alternate."""
    if isinstance(container, dict):
        mapping = OrderedDict if isinstance(container, OrderedDict) else dict
        return [part for pair in list(mapping.items(container)) for part in pair]
    base: Any = next(kind for kind in (tuple, *_CONTAINERS) if isinstance(container, kind))
    return list(base.__iter__(container))


def _undo_for_container(container: Any, base: Any) -> Undo:
    before = _items(container)

    def undo() -> None:
        now = _items(container)
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            base.clear(container)
            width = 2 if isinstance(container, dict) else 1
            for start in range(0, len(before), width):
                getattr(base, _CONTAINERS[base])(container, *before[start : start + width])

    return undo


def _undo_for_attribute(holder: object, name: str) -> Undo:
    before = _read(holder, name)

    def undo() -> None:
        if _read(holder, name) is not before:
            if before is _ABSENT:
                object.__delattr__(holder, name)
            else:
                object.__setattr__(holder, name, before)

    return undo


def _undo_for_names(space: dict[str, Any], names: set[str]) -> Undo:
    before = {name: space[name] for name in names if name in space}

    def undo() -> None:
        for name in names - before.keys():
            space.pop(name, None)
        space.update(before)

    return undo
