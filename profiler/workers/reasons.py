"""A row's `reason` from an exception or from a compiler's output: the root cause comes first."""

import contextlib
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

_LENGTH = 400
_STDERR = 2
# MLIR's `file:1:2: error: ...`, ptxas's `error   : ...` and `fatal   : ...`, `LLVM ERROR: ...`,
# and a failed assertion or an unreachable line in C++.
_DIAGNOSTIC = re.compile(
    r"^(?:(?P<place>\S+:\d+):\d+: error: |ptxas\b.*?\b(?:error|fatal) *: |error: "
    r"|(?=LLVM ERROR: |UNREACHABLE executed)|.*: (?=Assertion .* failed))(?P<cause>.+)",
    re.MULTILINE,
)
_NO_DRIVER = "a Triton kernel needs a GPU; --device interpreter verifies one without"
_LIBRARIES = {"ckprof", "torch", "triton", *sys.stdlib_module_names}


def reason_of(error: BaseException) -> str:
    """The cause, then the kernel's line for a compile error, then the plugin's file and line."""
    chain = list(_causes(error))
    # Triton wraps an error once for each call on the way to it, and a wrapper only quotes source.
    compiling = [link for link in chain if hasattr(link, "src") and hasattr(link, "node")]
    kernel_line = _kernel_line(compiling[-1]) if compiling else ""
    places = ", ".join(filter(None, [kernel_line, _users_line(chain)]))
    return _cause(chain[-1] if compiling else error) + (f" ({places})" if places else "")


def diagnostic_in(output: str) -> str | None:
    """A compiler's first error. The later ones follow from it, or only say that a pass failed."""
    if not (found := _DIAGNOSTIC.search(output)):
        return None
    return _shortened(found["cause"]) + (f" (at {found['place']})" if found["place"] else "")


def printed_cause(error: BaseException, again: Callable[[], object]) -> str | None:
    """Triton's passes only print their error, so repeat the request with stderr captured.

    Capturing it on every request would lose the output of one that kills the process.
    """
    modules = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    triton = sys.modules.get("triton")
    if type(error) is not RuntimeError or not triton or triton.compile.__module__ not in modules:
        return None
    with tempfile.TemporaryFile() as printed, contextlib.ExitStack() as undo:
        usual = os.dup(_STDERR)
        undo.callback(os.close, usual)
        undo.callback(os.dup2, usual, _STDERR)
        os.dup2(printed.fileno(), _STDERR)
        with contextlib.suppress(Exception):
            again()
        printed.seek(0)
        return diagnostic_in(printed.read().decode(errors="replace"))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _cause(error: BaseException) -> str:
    # Triton has no cause to give for an error in the kernel's own text, only the error's repr.
    if error.__context__ and getattr(error, "error_message", None) == repr(error.__context__):
        error = error.__context__
    text = str(getattr(error, "error_message", error) or "")
    if text.startswith("0 active drivers"):
        return _NO_DRIVER
    return f"{type(error).__name__}: {diagnostic_in(text) or _shortened(text)}".removesuffix(": ")


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    if len(text) > _LENGTH:
        return f"{text[: _LENGTH // 2]} ... {text[-_LENGTH // 2 :]}"
    return text


def _kernel_line(error: BaseException) -> str:
    source, number = vars(error)["src"] or "", getattr(vars(error)["node"], "lineno", 0)
    function = re.search(r"def (\w+)", source)
    lines = source.splitlines()
    if not function or not 0 < number <= len(lines):
        return ""
    return f"compiling `{lines[number - 1].strip()}` in {function[1]}"


def _users_line(chain: list[BaseException]) -> str:
    lines = (
        f"at {frame.f_code.co_filename}:{number}"
        for link in chain
        for frame, number in reversed(list(traceback.walk_tb(link.__traceback__)))
        if _is_users(frame)
    )
    return next(lines, "")


def _is_users(frame: FrameType) -> bool:
    """In a plugin, or in a file that it imports and that is no installed package's."""
    module = frame.f_globals.get("__package__") or frame.f_globals.get("__name__", "")
    if module.startswith("ckprof_plugin_"):
        return True
    installed = re.search(r"/(site|dist)-packages/|^<string>$", frame.f_code.co_filename)
    return not installed and module.partition(".")[0] not in _LIBRARIES
