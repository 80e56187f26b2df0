"""A row's `code`: digests of the source that decided its status and its time."""

import hashlib
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ckprof import instances, ops
from ckprof.ops.errors import file_errors
from ckprof.profiler import measure
from ckprof.profiler.core.row import words_of
from ckprof.profiler.core.settings import Selection
from ckprof.profiler.selection import parcel

_PARTS = {
    "builtin": "ckprof's own kernels, verifier or timer",
    "plugins": "a plugin or a file that it uses",
    "configs": "a config file",
}
# `versions` records these libraries, and a change of version is no change of code.
_LIBRARIES = {"ckprof", "torch", "triton", "numpy", *sys.stdlib_module_names}
_INSTALLED = {"site-packages", "dist-packages"}


def fingerprint(selection: Selection, loaded: Collection[str]) -> str:
    """`loaded` names the modules that loading the plugins brought into this process."""
    plugins = parcel.pack(Selection((), plugins=selection.plugins))
    sources = (source for path, source in plugins.items() if path.suffix == ".py")
    imported = {name for source in sources for name in parcel.imported(source)}
    parts = {
        "builtin": set(_builtin_files()),
        "plugins": {*plugins, *_module_files(loaded, imported)} if plugins else (),
        "configs": selection.configs,
    }
    return " ".join(f"{part}={_digest(files)}" for part, files in parts.items() if files)


def changed_code(then: str, now: str) -> str:
    """What differs between two fingerprints, in words."""
    old, new = words_of(then), words_of(now)
    return ", and ".join(what for part, what in _PARTS.items() if old.get(part) != new.get(part))


def _builtin_files() -> Iterator[Path]:
    for package in (ops, instances, measure):
        for pattern in ("*.py", "*.conf"):
            yield from filter(Path.is_file, Path(package.__path__[0]).rglob(pattern))


def _module_files(loaded: Iterable[str], imported: Collection[str]) -> Iterator[Path]:
    """Those of the packages that the plugins import by name, and any source not installed."""
    for name in loaded:
        package, file = name.partition(".")[0], getattr(sys.modules[name], "__file__", None)
        if package in _LIBRARIES or not isinstance(file, str) or not (path := Path(file)).is_file():
            continue
        if package in imported or (path.suffix == ".py" and _INSTALLED.isdisjoint(path.parts)):
            yield path.resolve()


def _digest(paths: Iterable[Path]) -> str:
    """Folders do not count, so that another checkout or a cluster's copy is the same code."""
    files = set()
    for path in paths:
        with file_errors("read", path):
            files.add((path.name, hashlib.sha256(path.read_bytes()).hexdigest()))
    return hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()[:12]
