"""Take the kernels that a script or a notebook has registered to the worker process.

The worker must not run the caller's script, so the kernels travel by value, in a plugin file.
"""

import hashlib
import io
import os
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ckprof.instances import Instance
from ckprof.instances.library import plugins
from ckprof.instances.library.spaces import Space
from ckprof.ops import InputError
from ckprof.profiler.api.foreign import LibraryFile, reduced_foreign
from ckprof.profiler.core.settings import cache_folder

_PLUGIN = """\
# Written by ckprof.profiler.profile: the kernels that its caller had registered.
from ckprof.profiler.api.handover import receive

receive({folders!a}, {pickled!r}, __file__, {libraries!a})
"""


def registered_as_plugins() -> list[Path]:
    """The file stays in the user's cache, because each row's `command` names it."""
    if not (instances := plugins.registered_directly()):
        return []
    folders = [str(Path(folder).resolve()) for folder in sys.path]
    pickled, files = _pickled(instances)
    # Named from the plugin's folder, a library counts as its code, and goes with it to a cluster.
    libraries = [os.path.relpath(file, cache_folder() / "plugins" / "digest") for file in files]
    text = _PLUGIN.format(folders=folders, pickled=pickled, libraries=libraries)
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


def receive(
    folders: list[str], pickled: bytes, plugin: str = "", libraries: Sequence[str] = ()
) -> None:
    """In the worker. Unpickling may import a module that registers its kernels by itself."""
    sys.path += [folder for folder in folders if folder not in sys.path]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> str:
            return os.path.normpath(Path(plugin).parent / libraries[number])

    for instance in Unpickler(io.BytesIO(pickled)).load():
        if not plugins.is_taken(instance.name):
            plugins.add(instance)


def _pickled(instances: list[Instance | Space]) -> tuple[bytes, list[str]]:
    """And the files of the libraries that they call, which the pickle has by number."""
    import cloudpickle

    files: dict[str, int] = {}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return files.setdefault(value, len(files)) if isinstance(value, LibraryFile) else None

        def reducer_override(self, value: Any) -> Any:
            reduced = _reduced_kernel(value) or reduced_foreign(value)
            reduced = reduced or super().reducer_override(value)
            if isinstance(reduced, tuple) and reduced[0].__name__.startswith("_make_skeleton"):
                # cloudpickle gives a script's class a random id. With it the file would differ
                # in every run, and `resume` would take that for an edit.
                make, (*arguments, _, extra), *rest = reduced
                return make, (*arguments, None, extra), *rest
            return reduced

    try:
        Pickler(data := io.BytesIO()).dump(instances)
    except Exception as error:
        raise InputError(
            f"the registered kernels ({', '.join(instance.name for instance in instances)}) cannot"
            f" be sent to the worker process: {error}; put them in a file, and give it as plugin="
        ) from None
    return data.getvalue(), list(files)


def _reduced_kernel(value: Any) -> tuple[Any, ...] | None:
    """A script that has not imported Triton holds none of its functions."""
    if "triton" not in sys.modules:
        return None
    from ckprof.instances.runtime.releases import reduced_kernel

    return reduced_kernel(value)
