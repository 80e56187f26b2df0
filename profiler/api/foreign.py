"""Pickle what ctypes made. A library is loaded again, and its functions are declared as before."""

import ctypes
import operator
import os
from typing import Any

_Function: Any = vars(ctypes)["_CFuncPtr"]


class LibraryFile(str):
    """An absolute path, which may differ where the pickle is read."""


def reduced_foreign(value: Any) -> tuple[Any, ...] | None:
    """For pickle, or None if it is not ctypes' or needs no help."""
    if isinstance(value, ctypes.CDLL):
        declared = {
            name: _declaration(own)
            for name, own in vars(value).items()
            if isinstance(own, _Function)
        }
        return _library, (type(value), _place(value), declared)
    if isinstance(value, _Function):
        # A function keeps its library alive, and a callback has none.
        kept = (value._objects or {}).values()
        if library := next((own for own in kept if isinstance(own, ctypes.CDLL)), None):
            return _function, (library, value.__name__, _declaration(value))
    return _reduced_type(value) if isinstance(value, type) else None


def _reduced_type(kind: Any) -> tuple[Any, ...] | None:
    if issubclass(kind, ctypes._Pointer) and kind.__name__.startswith("LP_"):
        return ctypes.POINTER, (kind._type_,)
    if issubclass(kind, ctypes.Array) and "_Array_" in kind.__name__:
        return operator.mul, (kind._type_, kind._length_)
    if issubclass(kind, ctypes.Structure | ctypes.Union) and kind.__module__ == "__main__":
        # Setting `_fields_` makes each field's descriptor anew.
        fields = {name for name, *_ in getattr(kind, "_fields_", ())}
        made = {"__dict__", "__weakref__", *fields}
        members = {name: own for name, own in vars(kind).items() if name not in made}
        return _structure, (kind.__name__, kind.__bases__, members)
    return None


def _place(library: ctypes.CDLL) -> str | None:
    """A name with no slash is for the loader to find."""
    name = library._name and os.fspath(library._name)
    return LibraryFile(os.path.realpath(name)) if name and "/" in name else name


def _declaration(function: Any) -> dict[str, Any]:
    found = {name: getattr(function, name) for name in ("argtypes", "errcheck")}
    return {name: own for name, own in found.items() if own} | {"restype": function.restype}


def _declared(function: Any, declaration: dict[str, Any]) -> Any:
    for name, value in declaration.items():
        setattr(function, name, value)
    return function


def _library(kind: type[ctypes.CDLL], name: str | None, declared: dict[str, Any]) -> ctypes.CDLL:
    library = kind(name)
    for function, declaration in declared.items():
        _declared(getattr(library, function), declaration)
    return library


def _function(library: ctypes.CDLL, name: str, declaration: dict[str, Any]) -> Any:
    return _declared(library[name], declaration)


def _structure(name: str, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    return type(name, bases, members)
