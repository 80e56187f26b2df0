"""--ray, on real clusters that listen on 127.0.0.1 alone and contact nothing else."""

import contextlib
import ipaddress
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from ckprof.ops import InputError
from ckprof.profiler.core.settings import Selection
from ckprof.profiler.selection import parcel
from ckprof.profiler.spread import cluster
from ckprof.profiler.spread.cluster import choose_devices, slots_of
from support import NO_GPU, PLUGINS, ROOT, ckprof, csv_rows, run
from sweeping import (
    ONE_THREAD,
    assert_all_end,
    assert_each_once,
    held_at,
    in_process,
    shapes_file,
    sweep,
    wait_until,
)

LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Ray's API server is not started: even with the dashboard and usage statistics off, it would ask
# the cloud providers' metadata addresses where it is.
TWO_NODES = """
import sys
from unittest import mock
from ray.cluster_utils import Cluster

quick = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
node = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "include_dashboard": False}
with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
    cluster = Cluster()
    cluster.add_node(**node, _system_config=quick)
    second = cluster.add_node(**node)
print(cluster.address, second.all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def ray_env(tmp_path):
    pytest.importorskip("ray")
    # Ray's sockets need a short path, and its token a home that is not the user's.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        homes = dict.fromkeys(("RAY_TMPDIR", "TMPDIR", "HOME"), folder)
        yield {**ONE_THREAD, **NO_GPU, **homes, "GATES": str(tmp_path)}


@pytest.fixture
def two_nodes(ray_env):
    """The address, the second node's raylet, and the variables that a client needs."""
    manual = (ROOT / "docs" / "sweeps.md").read_text("utf-8")
    (mode,) = re.findall(r"^export RAY_AUTH_MODE=(\w+)", manual, re.MULTILINE)
    env = {**ray_env, **LOOPBACK, "RAY_AUTH_MODE": mode}
    with subprocess.Popen(
        [sys.executable, "-c", TWO_NODES],
        env={**os.environ, **env},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as keeper:
        address, raylet = keeper.stdout.readline().split()
        assert address.startswith("127.0.0.1:")
        yield address, psutil.Process(int(raylet)), env


def assert_needs_its_token(address, env, folder):
    """A sweep from another home, with no token, a wrong one, or authentication turned off."""
    (folder / "stranger").mkdir()
    stranger = env | LOOPBACK | {"HOME": folder / "stranger", "RAY_AUTH_MODE": "token"}
    arguments = sweep(shapes_file(folder / "stranger", 1), "--ray", address)
    for more in ({}, {"RAY_AUTH_TOKEN": "wrong"}, {"RAY_AUTH_MODE": "disabled"}):
        refused = ckprof(*arguments, env=stranger | more, timeout_s=120)
        assert refused.code == 2 and "AuthenticationError" in refused.stderr, refused.stderr


def travelling_plugin(folder):
    """A plugin whose instances are in a package beside it."""
    (folder / "kernels").mkdir(parents=True)
    shutil.copy(PLUGINS / "gated.py", folder / "kernels")
    (folder / "mine.py").write_text("from kernels import gated\n")
    return folder / "mine.py"


def test_a_cluster_needs_its_token_and_gives_each_problem_once_despite_a_lost_node(
    two_nodes, tmp_path
):
    address, raylet, env = two_nodes
    assert_needs_its_token(address, env, tmp_path)
    plugin = travelling_plugin(tmp_path / "mine")
    options = ("--ray", address, "--csv", "-", "--best-csv", tmp_path / "best.csv")
    arguments = sweep(shapes_file(tmp_path, 6), *options, plugin=plugin)
    (tmp_path / "p2.hold").touch()
    with held_at("p1", tmp_path, arguments, env) as (command, first):
        # Each node is now stuck in a problem, and only one will get out of it.
        wait_until((tmp_path / "p2.held").exists, "both nodes are at work")
        second = psutil.Process(int((tmp_path / "p2.held").read_text()))
        doomed, spared = sorted((first, second), key=lambda worker: raylet not in worker.parents())
        assert raylet in doomed.parents() and raylet not in spared.parents()
        # From here on, a node has only the copy that travels with the work.
        shutil.rmtree(plugin.parent)
        for process in (raylet, doomed.parent()):
            process.kill()
        spared.send_signal(signal.SIGUSR1)
        stdout, stderr = command.communicate(timeout=300)
    assert command.returncode == 0, stderr
    assert "was lost while it held" in stderr and "Traceback" not in stderr
    (tmp_path / "all.csv").write_text(stdout)
    assert_each_once(tmp_path / "all.csv", 6)
    assert len(csv_rows(tmp_path / "best.csv")) == 6
    assert all(
        row["vendor_us"] and f"--plugin {plugin}" in row["command"] for row in csv_rows(stdout)
    )
    assert_all_end([doomed, spared])


def addresses_of(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in process.net_connections("inet"):
                for end in filter(None, (connection.laddr, connection.raddr)):
                    address = ipaddress.ip_address(end.ip)
                    yield getattr(address, "ipv4_mapped", None) or address


def test_a_local_cluster_is_private_ends_with_ctrl_c_and_resumes(ray_env, tmp_path):
    results = tmp_path / "all.csv"
    arguments = sweep(shapes_file(tmp_path, 3), "--ray", "local", "--csv", results, device=())
    careless = ray_env | {"RAY_AUTH_MODE": "disabled"}
    with held_at("p2", tmp_path, arguments, careless) as (command, worker):
        started = psutil.Process(command.pid).children(recursive=True)
        addresses = set(addresses_of(started))
        assert addresses and all(address.is_loopback for address in addresses), addresses
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in started)
        (head,) = (process for process in started if process.name() == "gcs_server")
        (port,) = {c.laddr.port for c in head.net_connections() if c.status == psutil.CONN_LISTEN}
        assert_needs_its_token(f"127.0.0.1:{port}", ray_env, tmp_path)
        assert Path(ray_env["HOME"], ".ray", "auth_token").stat().st_mode & 0o077 == 0
        command.send_signal(signal.SIGINT)
        stderr = command.communicate(timeout=120)[1]
    assert command.returncode == 130 and "Traceback" not in stderr, stderr
    assert "no GPU was found" in stderr
    assert_all_end([worker, *started])
    resumed = ckprof(*arguments, "--resume", env=ray_env)
    assert resumed.code == 0, resumed.stderr
    assert_each_once(results, 3)


def test_a_local_cluster_starts_only_on_the_ray_that_is_tested(ray_env, monkeypatch):
    monkeypatch.setattr(cluster.importlib.metadata, "version", lambda name: "2.610.0")
    refused = in_process(["sweep", "retinanet", "--ray", "local"])
    assert refused.code == 2 and "needs Ray 2.61, not 2.610.0" in refused.stderr
    bounds = re.findall(r"^ +ray(.*)", (ROOT / "setup.cfg").read_text(), re.MULTILINE)
    assert set(bounds) == {f"=={cluster._TESTED_RAY}.*"}


def test_a_local_cluster_is_refused_where_ray_was_loaded_without_authentication(ray_env):
    script = (
        "from ray._private.authentication.authentication_utils import is_token_auth_enabled\n"
        "assert not is_token_auth_enabled()\n"
        "from ckprof.profiler import profile\n"
        "profile('N=1 C=1 K=1 input=4 filter=1', ray='local')"
    )
    env = ray_env | LOOPBACK | {"RAY_AUTH_MODE": "disabled"}
    refused = run(sys.executable, "-c", script, env=env)
    assert refused.code == 1 and "needs token authentication" in refused.stderr


def test_an_address_where_nothing_listens_is_refused_at_once(ray_env):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        refused = in_process(["sweep", "retinanet", "--ray", address])
    assert refused.code == 2 and f"--ray {address}: nothing answers" in refused.stderr


def node(name, cores, gpus=0, model=None, alive=True):
    resources = {"CPU": cores} | ({"GPU": gpus, f"accelerator_type:{model}": 1} if gpus else {})
    return {"NodeID": name, "NodeManagerAddress": name, "Alive": alive, "Resources": resources}


def test_each_gpu_of_the_commonest_model_gets_a_worker_and_its_share_of_the_cores():
    nodes = [node("head", 8), node("a", 16, 2, "H100"), node("b", 6, 1, "H100")]
    nodes += [node("old", 8, 2, "T4"), node("dead", 8, 8, "T4", alive=False)]
    warnings = []
    assert choose_devices(nodes, "auto", warnings.append) == ("cuda", "H100")
    assert len(warnings) == 1 and "T4 GPUs are left out" in warnings[0]
    slots = {slot.name: (slot.node, slot.cores, slot.gpus) for slot in slots_of(nodes, "H100")}
    assert list(slots.values()) == [("a", 8, 1), ("a", 8, 1), ("b", 6, 1)]
    with pytest.raises(InputError, match="has no GPU"):
        choose_devices(nodes[:1], "cuda", warnings.append)


def test_a_plugin_travels_with_what_it_imports_and_nothing_else(tmp_path):
    files = {
        "mine.py": "import os, helper",
        "helper.py": "import mine\ndef late():\n    from deep.er import tiles",
        "deep/er/tiles.py": "",
        "own.conf": "gemm",
    }
    for name, text in {**files, "unrelated.py": "", "deep/weights.pt": ""}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    selection = Selection((), plugins=(tmp_path / "mine.py",), configs=(tmp_path / "own.conf",))
    moved = parcel.unpack(parcel.pack(selection), selection, tmp_path / "node")
    there = moved.plugins[0].parent
    arrived = {str(p.relative_to(there)): p.read_text() for p in there.rglob("*") if p.is_file()}
    assert arrived == files
    assert moved.configs == (there / "own.conf",) and Path(tmp_path, "node") in there.parents
