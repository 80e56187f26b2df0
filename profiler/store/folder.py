"""The store on disk: a JSON file for each entry, which is written whole or not at all."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ckprof.ops import InputError, Problem
from ckprof.ops.errors import file_errors
from ckprof.profiler.core.settings import cache_folder
from ckprof.profiler.store.entry import SEARCHES, Conditions, Entry, problem_fields

FORMAT = 1
# An entry of any format, or the draft that a killed writer left.
_OWN_NAME = re.compile(r"winner-[0-9a-f]{32}\.(json|[0-9a-f]{32})")
_MOST_BYTES = 2**16


class Store:
    """Any number of processes may read and write at once."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(folder, str | os.PathLike | None):
            raise InputError(f"the store must be a folder's path, not {type(folder).__name__}")
        chosen = folder or os.environ.get("CKPROF_STORE") or cache_folder() / "store"
        self.folder = Path(chosen).expanduser().absolute()
        with file_errors("read", self.folder):
            if self.folder.exists() and not self.folder.is_dir():
                raise InputError(f"the store must be a folder, and {self.folder} is not")

    def get(self, problem: Problem, conditions: Conditions) -> Entry | None:
        """A damaged entry is as good as none."""
        return self.read(self._path(problem, conditions))

    def put(self, entry: Entry) -> None:
        body = {"format": FORMAT, **vars(entry), "problem": problem_fields(entry.problem)}
        body["conditions"] = entry.conditions._asdict()
        path = self._path(entry.problem, entry.conditions)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        with file_errors("write", path):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_text(json.dumps(body | {"checksum": _digest(body)}), encoding="ascii")
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def read(self, path: Path) -> Entry | None:
        """None if it is absent, damaged or of another format."""
        try:
            with path.open("rb") as file:
                body = json.loads(file.read(_MOST_BYTES))
            # One changed digit could name another instance, which was never verified.
            if body.pop("checksum") != _digest(body) or body.pop("format") != FORMAT:
                return None
            problem, conditions = Problem(**body["problem"]), Conditions(**body["conditions"])
            entry = Entry(**body | {"problem": problem, "conditions": conditions})
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return None
        in_place = path == self._path(problem, conditions)
        return entry if in_place and entry.search in SEARCHES else None

    def files(self) -> list[Path]:
        return [path for path in self._own_files() if path.suffix == ".json"]

    def clear(self) -> int:
        """Remove the entries and nothing else. Returns their number."""
        paths = self._own_files()
        for path in paths:
            with file_errors("remove", path):
                path.unlink(missing_ok=True)
        return sum(path.suffix == ".json" for path in paths)

    @contextlib.contextmanager
    def taking_turn(self, on_wait: Callable[[], object]) -> Iterator[None]:
        """One process profiles at a time, so the ranks of a job do the work once, undisturbed.

        The lock ends with its process. A folder that cannot be locked is used without one.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((self.folder / "profiling.lock").open("a"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    on_wait()
                    fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _own_files(self) -> list[Path]:
        with file_errors("read", self.folder):
            paths = self.folder.iterdir() if self.folder.exists() else ()
            return sorted(path for path in paths if _OWN_NAME.fullmatch(path.name))

    def _path(self, problem: Problem, conditions: Conditions) -> Path:
        """The format is in the key, so that two releases can share a folder."""
        return self.folder / f"winner-{_digest([FORMAT, problem_fields(problem), conditions])}.json"


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]
