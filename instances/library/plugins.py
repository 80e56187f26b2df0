"""Users' own kernels: `register`, and loading the files that call it."""

import contextlib
import functools
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from ckprof.instances.core.contract import Instance, Launch
from ckprof.instances.core.target import Target
from ckprof.instances.library.spaces import Space
from ckprof.ops import InputError, Problem
from ckprof.ops.signature import direction_named

if TYPE_CHECKING:
    from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., object])
Supports = Callable[..., object]

_registered: dict[str, Instance | Space] = {}
_loaded: dict[Path, list[Instance | Space]] = {}


@dataclass(frozen=True, eq=False)
class FunctionInstance(Instance):
    """The short form of a plugin: a function whose whole call is the launch.

    `values` are its keywords. `supports` gets those that are named in `asked`.
    """

    function: Callable[..., object]
    direction: str
    supports: Supports | None
    asked: tuple[str, ...]
    family: str = "plugin"
    deterministic: bool = False
    name: str = ""
    values: Mapping[str, Any] = field(default_factory=dict)

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if problem.direction != self.direction:
            return f"it is registered for {self.direction}"
        if problem.fused:
            return "a plugin function is not offered fused problems"
        values = {key: self.values[key] for key in self.asked}
        if self.supports and not self.supports(problem, **values):
            return "its supports function declines this problem"
        return None

    def prepare(
        self,
        problem: Problem,
        x: "Tensor",
        w: "Tensor",
        y: "Tensor",
        *,
        extras: Sequence["Tensor"] = (),
        workspace: "Tensor | None" = None,
    ) -> Launch:
        return functools.partial(self.function, problem, x, w, y, **self.values)


@overload
def register(name: Instance) -> Instance: ...
@overload
def register(
    name: str,
    *,
    direction: str | None = None,
    supports: Supports | None = None,
    space: Mapping[str, Sequence[Any]] | None = None,
    family: str | None = None,
    deterministic: bool | None = None,
) -> Callable[[Function], Function]: ...
def register(
    name: str | Instance,
    *,
    direction: str | None = None,
    supports: Supports | None = None,
    space: Mapping[str, Sequence[Any]] | None = None,
    family: str | None = None,
    deterministic: bool | None = None,
) -> Instance | Callable[[Function], Function]:
    """Add an Instance to every pool, or decorate a `function(problem, x, w, y)` to add that.

    `direction` defaults to `fwd`. A `space` lists the values of each parameter, and gives an
    instance for each combination. The function gets them as keywords, and `supports` those of them
    that it names.
    """
    if isinstance(name, Instance):
        if direction or supports:
            raise InputError("an Instance says what it supports in why_not, not through register")
        if (space, family, deterministic) != (None, None, None):
            raise InputError(
                "space, family and deterministic are for a function; give an Instance its own"
                " family and deterministic, and register an object for each combination"
            )
        add(name, name)
        return name
    if not isinstance(name, str):
        raise InputError('register takes an Instance object or a name: @register("mine")')
    if family is not None and not (isinstance(family, str) and re.fullmatch(r"[\w.+-]+", family)):
        raise InputError(f"{name}: family must be one word, not {family!r}")
    if not isinstance(deterministic, bool | None):
        raise InputError(f"{name}: deterministic must be True or False, not {deterministic!r}")

    def decorate(function: Function) -> Function:
        keys = tuple(space) if isinstance(space, Mapping) else ()
        facts = (direction_named(direction or "fwd"), supports, _taken(supports, keys))
        make = functools.partial(
            FunctionInstance, function, *facts, family or "plugin", bool(deterministic)
        )
        own = make(name) if space is None else Space(name, family or "plugin", space, make)
        if missing := [key for key in keys if key not in _taken(function, keys)]:
            raise InputError(f"{name}: its function does not take the keyword {missing[0]}")
        add(own, function)
        return function

    return decorate


def _taken(function: Callable[..., object] | None, keys: tuple[str, ...]) -> tuple[str, ...]:
    """Those of the keywords that it takes."""
    parameters = inspect.signature(function).parameters if function and keys else {}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return tuple(key for key in keys if takes_any or key in parameters)


def add(instance: Instance | Space, definition: object = None) -> None:
    name = instance.name
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise InputError(f"an instance needs a printable name, not {name!r}")
    if name != name.strip():
        raise InputError(f"the name {name!r} has spaces around it, which a CSV file does not keep")
    if name.isdecimal():
        raise InputError(f"an instance cannot be named {name}, which --instance reads as an index")
    # A notebook's cell is run again after each edit.
    if name in _registered and getattr(definition, "__module__", None) != "__main__":
        raise InputError(f"an instance named {name!r} is already registered")
    _registered[name] = instance


def is_taken(name: str) -> bool:
    return name in _registered


def registered_as(name: str) -> Instance | None:
    """An instance, or a combination of a space."""
    if isinstance(own := _registered.get(name), Instance):
        return own
    spaces = (space for space in _registered.values() if isinstance(space, Space))
    return next((space.at(places) for space in spaces if (places := space.places_of(name))), None)


def registered_directly() -> list[Instance | Space]:
    """Those that this process's own code has registered, and not a plugin file."""
    from_files = {id(instance) for instances in _loaded.values() for instance in instances}
    return [instance for instance in _registered.values() if id(instance) not in from_files]


def load_plugin(path: Path) -> list[Instance | Space]:
    """Run a plugin file, once, and return the instances that it registers."""
    path = path.resolve()
    if path not in _loaded:
        before = len(_registered)
        try:
            _run_file(path)
        except InputError:
            # Once mended, the file must be able to register the same names.
            for name in list(_registered)[before:]:
                del _registered[name]
            raise
        if len(_registered) == before:
            raise InputError(f"plugin {path} registers no instance; see ckprof.instances.register")
        _loaded[path] = list(_registered.values())[before:]
    return _loaded[path]


def _run_file(path: Path) -> None:
    loader = SourceFileLoader(f"ckprof_plugin_{len(_loaded)}", str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    # Like a script, a plugin may import the files beside it.
    sys.path.append(str(path.parent))
    try:
        # Stdout is for results.
        with contextlib.redirect_stdout(sys.stderr):
            loader.exec_module(module)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(path)]
        where = f"{path}{lines[-1] if lines else ''}"
        raise InputError(f"plugin {where}: {type(error).__name__}: {error}") from None
