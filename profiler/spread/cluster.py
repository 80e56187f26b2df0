"""A Ray cluster's devices as stations. Each is an actor that holds an ordinary local session."""

import contextlib
import importlib.metadata
import importlib.util
import logging
import os
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from ckprof.ops import InputError, Problem
from ckprof.profiler.core.offers import Offer, Report
from ckprof.profiler.core.settings import Settings
from ckprof.profiler.measure.outcomes import Environment, Failure
from ckprof.profiler.selection import parcel
from ckprof.profiler.spread.fleet import Discover, LocalStation, Station
from ckprof.profiler.workers.worker import DeviceLost

# The release on which `_connect`'s patch of a private function is tested. setup.cfg names it too.
_TESTED_RAY = "2.61"
_CONNECT_S = 5
_CLOSE_S = 5
# Only rows pass through it, and Ray would otherwise reserve a third of the memory.
_OBJECT_STORE_BYTES = 2**28
_MODEL = "accelerator_type:"


@contextlib.contextmanager
def joined(address: str, settings: Settings, warn: Callable[[str], None]) -> Iterator[Discover]:
    """`address` is a `--ray` value."""
    if not importlib.util.find_spec("ray"):
        raise InputError("--ray needs Ray: pip install 'ckprof[cluster]'")
    files = parcel.pack(settings.selection)
    if address == "local":
        _prepare_local()
    elif address != "auto":
        _check_reachable(address)
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    import ray

    # Ray announces a lost node on stdout, where the results may be going.
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        _connect(address)
        device, model = choose_devices(ray.nodes(), settings.device, warn)
        remote = replace(settings, device=device)
        yield lambda: {
            slot.name: _RemoteStation(slot, remote, files) for slot in slots_of(ray.nodes(), model)
        }


def _prepare_local() -> None:
    version = importlib.metadata.version("ray")
    if not version.startswith(f"{_TESTED_RAY}."):
        raise InputError(
            f"--ray local needs Ray {_TESTED_RAY}, not {version}: pip install 'ckprof[cluster]'"
        )
    # Ray reads these as it is imported. The second keeps it on the loopback address, where only
    # the token keeps this machine's other users out.
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_MODE="token"
    )
    from ray._private.authentication.authentication_utils import is_token_auth_enabled

    if not is_token_auth_enabled():
        raise InputError(
            "--ray local needs token authentication, but this process has already loaded Ray"
            " without it; start it with RAY_AUTH_MODE=token"
        )


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
        if not (host and port):
            raise ValueError
        socket.create_connection((host, port), _CONNECT_S).close()
    except ValueError:
        raise InputError(f"--ray takes HOST:PORT, auto or local, not {address!r}") from None
    except OSError as error:
        raise InputError(f"--ray {address}: nothing answers: {error.strerror or error}") from None


def _connect(address: str) -> None:
    import ray

    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address != "local":
            ray.init(address, **quiet)
            return
        # With the dashboard and usage statistics off, Ray still starts this server, and all that
        # it then does is to ask the cloud providers' metadata addresses where it is.
        with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
            ray.init(
                "local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, **quiet
            )
    except Exception as error:
        raise InputError(f"--ray {address}: {_first_line(error)}") from None


@dataclass(frozen=True)
class Slot:
    """One GPU with its share of the node's cores, or for a CPU device a whole node."""

    name: str
    node: str
    cores: int
    gpus: int


def choose_devices(
    nodes: Sequence[Mapping[str, Any]], device: str, warn: Callable[[str], None]
) -> tuple[str, str | None]:
    """The `--device` of each worker, and Ray's name for the commonest GPU if they take GPUs."""
    models: Counter[str] = Counter()
    for node in nodes:
        if node["Alive"] and (count := int(node["Resources"].get("GPU", 0))):
            models[_model_of(node)] += count
    if device == "cuda" and not models:
        raise InputError("--device cuda: the Ray cluster has no GPU")
    if device not in ("auto", "cuda") or not models:
        return "cpu" if device == "auto" else device, None
    chosen = max(sorted(models), key=models.__getitem__)
    for model in sorted(models.keys() - {chosen}):
        warn(f"the cluster's {model} GPUs are left out: their times are not those of a {chosen}")
    return "cuda", chosen


def slots_of(nodes: Sequence[Mapping[str, Any]], model: str | None) -> Iterator[Slot]:
    for node in nodes:
        cores, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        name = f"node {node['NodeID'][:8]} at {node['NodeManagerAddress']}"
        if node["Alive"] and model is None and cores:
            yield Slot(name, node["NodeID"], cores, 0)
        elif node["Alive"] and _model_of(node) == model:
            for number in range(gpus):
                yield Slot(f"worker {number} of {name}", node["NodeID"], cores // gpus, 1)


def _model_of(node: Mapping[str, Any]) -> str:
    marks = (name.removeprefix(_MODEL) for name in node["Resources"] if name.startswith(_MODEL))
    return next(marks, "unknown")


class _Host:
    """The actor. Its answers name the user's own files, not the copies here."""

    def open(self, settings: Settings, files: dict[Path, bytes], cores: int) -> Environment:
        self._copies = tempfile.TemporaryDirectory(prefix="ckprof-")
        self._root = Path(self._copies.name).resolve()
        selection = parcel.unpack(files, settings.selection, self._root)
        self._station = LocalStation(replace(settings, selection=selection), max(cores, 1))
        try:
            return self._station.open()
        except InputError as error:
            raise InputError(self._original(str(error))) from None

    def offers(self, problem: Problem) -> list[Offer]:
        return self._restored(self._station.offers(problem))

    def profile(self, problem: Problem) -> Report:
        report = self._station.profile(problem)
        rows = [
            replace(row, command=self._original(row.command), reason=self._original(row.reason))
            for row in report.rows
        ]
        return replace(report, offers=self._restored(report.offers), rows=rows)

    def close(self) -> None:
        self._station.close()
        self._copies.cleanup()

    def _restored(self, offers: Sequence[Offer]) -> list[Offer]:
        return [replace(offer, plugin=self._original(offer.plugin)) for offer in offers]

    def _original(self, text: str) -> str:
        return text.replace(str(self._root), "")


class _RemoteStation(Station):
    def __init__(self, slot: Slot, settings: Settings, files: dict[Path, bytes]) -> None:
        self._slot = slot
        self._settings = settings
        self._files = files
        self._actor: Any = None
        self._interrupted = False

    def open(self) -> Environment:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        slot = self._slot
        place = NodeAffinitySchedulingStrategy(slot.node, soft=False)
        host = ray.remote(num_cpus=slot.cores, num_gpus=slot.gpus, scheduling_strategy=place)(_Host)
        self._actor = host.remote()
        return self._ask("open", self._settings, self._files, slot.cores)

    def offers(self, problem: Problem) -> list[Offer]:
        return self._ask("offers", problem)

    def profile(self, problem: Problem) -> Report:
        return self._ask("profile", problem)

    def _ask(self, request: str, *arguments: object, timeout_s: float | None = None) -> Any:
        import ray
        from ray.exceptions import RayError

        if self._interrupted:
            raise DeviceLost("the run was stopped")
        try:
            return ray.get(getattr(self._actor, request).remote(*arguments), timeout=timeout_s)
        except RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, InputError | Failure | DeviceLost):
                raise cause from None
            raise DeviceLost(_first_line(cause or error)) from None

    def interrupt(self) -> None:
        import ray

        self._interrupted = True
        if (actor := self._actor) is not None:
            ray.kill(actor)

    def close(self) -> None:
        import ray

        if self._actor is not None:
            with contextlib.suppress(DeviceLost):
                self._ask("close", timeout_s=_CLOSE_S)
            ray.kill(self._actor)
        self._actor = None


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
