"""Take the kernels that a script or a notebook has registered to the worker process.

The worker must not run the caller's script, so the kernels travel by value, in a plugin file.
"""

import ast
import hashlib
import io
import linecache
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ckprof.instances import Instance, plugins
from ckprof.ops import InputError
from ckprof.profiler.settings import cache_folder

_PLUGIN = """\
# Written by ckprof.profiler.profile: the kernels that its caller had registered.
from ckprof.profiler.api.handover import receive

receive({folders!a}, {pickled!r})
"""
_JIT_OPTIONS = (
    "do_not_specialize",
    "do_not_specialize_on_alignment",
    "debug",
    "noinline",
    "launch_metadata",
)


def registered_as_plugins() -> list[Path]:
    """The file stays in the user's cache, because each row's `command` names it."""
    if not (instances := plugins.registered_directly()):
        return []
    folders = [str(Path(folder).resolve()) for folder in sys.path]
    text = _PLUGIN.format(folders=folders, pickled=_pickled(instances))
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    path = cache_folder() / "plugins" / digest / "registered.py"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Another run of the same script may be reading it.
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(text, encoding="ascii")
        draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; set XDG_CACHE_HOME") from None
    return [path]


def receive(folders: list[str], pickled: bytes) -> None:
    """In the worker. Unpickling may import a module that registers its kernels by itself."""
    sys.path += [folder for folder in folders if folder not in sys.path]
    for instance in pickle.loads(pickled):
        if not plugins.registered_as(instance.name):
            plugins.register(instance)


def _pickled(instances: list[Instance]) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            return _reduced_kernel(value) or super().reducer_override(value)

    try:
        Pickler(data := io.BytesIO()).dump(instances)
    except Exception as error:
        raise InputError(
            f"the registered kernels ({', '.join(instance.name for instance in instances)}) cannot"
            f" be sent to the worker process: {error}; put them in a file, and give it as plugin="
        ) from None
    return data.getvalue()


def _reduced_kernel(value: Any) -> tuple[Any, ...] | None:
    """A Triton function holds locks and binaries, so it is made again from its source."""
    jit = sys.modules.get("triton.runtime.jit")
    if not (jit and isinstance(value, jit.JITCallable)):
        return None
    options = {name: getattr(value, name) for name in _JIT_OPTIONS if hasattr(value, name)}
    # Only the decorator heeds TRITON_INTERPRET.
    make = jit.jit if type(value) is jit.JITFunction else type(value)
    file = value.fn.__code__.co_filename
    source = (file, linecache.getlines(file))
    return _rebuilt_kernel, (make, value.fn, source, _globals_of(value), options)


def _globals_of(kernel: Any) -> dict[str, Any]:
    """Triton reads the source, which names more than the bytecode does: in annotations, say."""
    named = {node.id for node in ast.walk(kernel.parse()) if isinstance(node, ast.Name)}
    named -= {kernel.__name__, *kernel.fn.__code__.co_varnames}
    # Its interpreter also looks there for the language, whether or not the kernel names it.
    language = sys.modules["triton.language"]
    scope = kernel.fn.__globals__.items()
    return {name: value for name, value in scope if name in named or value is language}


def _rebuilt_kernel(
    make: Callable[..., Any],
    function: Any,
    source: tuple[str, list[str]],
    names: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    function.__globals__.update(names)
    file, lines = source
    # cloudpickle may give all the code that it carries one file name.
    function.__code__ = function.__code__.replace(co_filename=file)
    # A notebook's cell is no file. With no time of change, the entry is never checked against one.
    linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    return make(function, **options)
