"""The user's plugins and config files, packed for a machine that does not share their disk."""

import ast
import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ckprof.ops.errors import file_errors
from ckprof.profiler.core.settings import Selection

_MODULE_SUFFIXES = (".py", ".so")
_NATIVE_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip", ".ptx", ".cubin")


def pack(selection: Selection) -> dict[Path, bytes]:
    """The files by absolute path, with the code beside a plugin that it imports or names."""
    files = {path: _read(path) for path in (*selection.plugins, *selection.configs)}
    for plugin in selection.plugins:
        unread, seen = [plugin], {plugin}
        while unread:
            source = files[user := unread.pop()]
            modules = (p for name in imported(source) for p in _module_files(plugin.parent, name))
            for path in {*modules, *_named_files(user.parent, source)} - seen:
                seen.add(path)
                files[path] = _read(path)
                unread += [path] if path.suffix == ".py" else []
    return files


def unpack(files: dict[Path, bytes], selection: Selection, root: Path) -> Selection:
    """Each file lands at its own path under `root`. Returns the selection that names them there."""

    def moved(path: Path) -> Path:
        return root / path.relative_to(path.anchor)

    for path, content in files.items():
        moved(path).parent.mkdir(parents=True, exist_ok=True)
        moved(path).write_bytes(content)
    plugins, configs = (tuple(map(moved, own)) for own in (selection.plugins, selection.configs))
    return replace(selection, plugins=plugins, configs=configs)


def _read(path: Path) -> bytes:
    with file_errors("read", path):
        return path.read_bytes()


def _nodes(source: bytes) -> Iterator[ast.AST]:
    """A file that does not parse says so when the worker loads it."""
    with contextlib.suppress(SyntaxError, ValueError):
        yield from ast.walk(ast.parse(source))


def imported(source: bytes) -> set[str]:
    """The top-level names."""
    names: list[str] = []
    for node in _nodes(source):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}


def _named_files(folder: Path, source: bytes) -> Iterator[Path]:
    """Code that a string names, such as the "conv.cu" that a plugin compiles."""
    for node in _nodes(source):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            path = os.path.normpath(folder / node.value)
            # Unlike Path.is_file, isfile takes a string that is too long to be a name.
            if path.endswith(_MODULE_SUFFIXES + _NATIVE_SUFFIXES) and os.path.isfile(path):  # noqa: PTH113
                yield Path(path)


def _module_files(folder: Path, name: str) -> Iterator[Path]:
    # A checkout of these beside the plugin is not what it imports, and is large.
    if name not in ("ckprof", "torch", "triton"):
        for path in (*folder.glob(f"{name}.*"), *(folder / name).rglob("*")):
            if path.suffix in _MODULE_SUFFIXES and path.is_file():
                yield path
