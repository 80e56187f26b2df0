"""Users' own kernels: `register`, and loading the files that call it."""

import contextlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, overload

from ckprof.instances.core.contract import Instance, Launch
from ckprof.instances.core.target import Target
from ckprof.ops import InputError, Problem
from ckprof.ops.signature import direction_named

if TYPE_CHECKING:
    from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., object])
Supports = Callable[[Problem], object]

_registered: dict[str, Instance] = {}
_loaded: dict[Path, list[Instance]] = {}


class FunctionInstance(Instance):
    """The short form of a plugin: a function whose whole call is the launch."""

    def __init__(
        self, name: str, function: Callable[..., object], direction: str, supports: Supports | None
    ) -> None:
        self._name = name
        self._function = function
        self._supports = supports
        self.direction = direction

    @property
    def name(self) -> str:
        return self._name

    def why_not(self, problem: Problem, target: Target) -> str | None:
        if problem.direction != self.direction:
            return f"it is registered for {self.direction}"
        if problem.fused:
            return "a plugin function is not offered fused problems"
        if self._supports and not self._supports(problem):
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
        return lambda: self._function(problem, x, w, y)


@overload
def register(name: Instance) -> Instance: ...
@overload
def register(
    name: str, *, direction: str | None = None, supports: Supports | None = None
) -> Callable[[Function], Function]: ...
def register(
    name: str | Instance, *, direction: str | None = None, supports: Supports | None = None
) -> Instance | Callable[[Function], Function]:
    """Add an Instance to every pool, or decorate a `function(problem, x, w, y)` to add that.

    `direction` defaults to `fwd`.
    """
    if isinstance(name, Instance):
        if direction or supports:
            raise InputError("an Instance says what it supports in why_not, not through register")
        return _add(name, name)
    if not isinstance(name, str):
        raise InputError('register takes an Instance object or a name: @register("mine")')

    def decorate(function: Function) -> Function:
        instance = FunctionInstance(name, function, direction_named(direction or "fwd"), supports)
        _add(instance, function)
        return function

    return decorate


def _add(instance: Instance, definition: object) -> Instance:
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
    return instance


def registered_as(name: str) -> Instance | None:
    return _registered.get(name)


def registered_directly() -> list[Instance]:
    """Those that this process's own code has registered, and not a plugin file."""
    from_files = {id(instance) for instances in _loaded.values() for instance in instances}
    return [instance for instance in _registered.values() if id(instance) not in from_files]


def load_plugin(path: Path) -> list[Instance]:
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
