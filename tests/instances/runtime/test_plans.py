"""A plan is made once, and then runs on any tensors, stream and thread."""

import statistics
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from ckprof.instances import Depthwise, Fitted, Gemm, Wavelet, build, by_name
from ckprof.instances.core.target import target_of
from ckprof.ops import InputError, Problem
from ckprof.ops.tensors import allocate
from definition import by_torch

SMALL = Problem(N=2, C=8, K=8, input=(6, 6), filter=3, left_pad=1, dtype="fp32")
ON_CPU = by_name("cpu_taps-fwd-2d-NHWGC-fp32")
DENSE = Problem(N=4, C=256, K=128, input=(20, 20), filter=3, left_pad=1)
ON_GPU = {
    "descriptors": (Fitted((152, 128, 64), warps=4, stages=5, swap=True, teams=2), DENSE),
    "counters": (Wavelet((128, 128, 64), stream_k=4), DENSE),
    "tables": (Gemm((64, 64, 32)), replace(DENSE, direction="bwd_data", stride=2)),
    "workspace": (Wavelet((128, 128, 64), two_stage=True), replace(DENSE, direction="bwd_weight")),
    "pointers": (Depthwise(3, 1, 4, vector=2, lanes=16), replace(DENSE, G=64, C=1, K=1)),
}


def drawn(problem, device):
    """x, w and y. The operands hold signs, so that any order of adding gives the same."""
    tensors = [allocate(spec, device) for spec in problem.tensors]
    a, b, result = problem.signature.by_role(tensors)
    a.random_(-1, 2), b.random_(-1, 2), result.fill_(torch.nan)
    return tensors


def is_right(problem, tensors):
    wanted = by_torch(problem, [tensor.cpu() for tensor in tensors])
    result = problem.signature.by_role(tensors)[2]
    return torch.equal(result.cpu(), wanted.to(result.dtype))


def test_one_plan_serves_many_tensors():
    plan = ON_CPU.plan(SMALL, "cpu")
    assert ON_CPU.plan(SMALL, torch.device("cpu")) is plan
    sets = [drawn(SMALL, "cpu") for _ in range(2)]
    for tensors in sets:
        plan.run(*tensors)
    assert all(is_right(SMALL, tensors) for tensors in sets)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:1], "x must have shape"),
        (lambda x: x.double(), "x must be torch.float32"),
        (lambda x: x.contiguous(), "x must have strides"),
        (lambda x: torch.empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()), "16 bytes"),
    ],
)
def test_a_plan_refuses_tensors_that_do_not_fit(change, message):
    x, w, y = drawn(SMALL, "cpu")
    plan = ON_CPU.plan(SMALL, "cpu")
    plan.run(*drawn(SMALL, "cpu"))
    with pytest.raises(InputError, match=message):
        plan.run(change(x), w, y)
    assert y.isnan().all()


def test_a_plan_refuses_another_device():
    with pytest.raises(InputError, match="the plan is for cpu, but x is on meta"):
        ON_CPU.plan(SMALL, "cpu").run(*(allocate(spec, "meta") for spec in SMALL.tensors))


def test_a_launch_keeps_its_tensors_alive_and_a_plan_does_not():
    tensors = drawn(SMALL, "cpu")
    launches, weak = [ON_CPU.prepare(SMALL, *tensors)], list(map(weakref.ref, tensors))
    del tensors
    assert all(tensor() is not None for tensor in weak)
    launches.clear()
    assert all(tensor() is None for tensor in weak)


@pytest.fixture(params=ON_GPU)
def plan(request):
    algorithm, problem = ON_GPU[request.param]
    instance = build(problem.signature, algorithm)
    if reason := instance.why_not(problem, target_of(torch.device("cuda", 0))):
        pytest.skip(reason)
    return instance.plan(problem, "cuda")


@pytest.mark.gpu
def test_fresh_threads_run_a_plan_on_their_own_streams_at_once(plan):
    work = [[drawn(plan.problem, "cuda") for _ in range(6)] for _ in range(3)]
    streams = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()

    def run(stream, sets):
        if stream is streams[0]:
            # Nothing in this thread has touched CUDA yet.
            return [plan.run(*tensors, workspace=workspace) for tensors in sets]
        with torch.cuda.stream(stream):
            torch.cuda._sleep(5_000_000)
            return [plan.run(*tensors) for tensors in sets]

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(run, streams, work))
    torch.cuda.synchronize()
    assert all(is_right(plan.problem, tensors) for sets in work for tensors in sets)


@pytest.mark.gpu
def test_a_graph_replays_a_run_on_its_own_tensors(plan):
    captured, other = drawn(plan.problem, "cuda"), drawn(plan.problem, "cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan.run(*captured)
    plan.run(*other)
    graph.replay()
    assert is_right(plan.problem, captured) and is_right(plan.problem, other)


@pytest.mark.gpu
def test_a_run_costs_the_host_less_than_torchs_convolution(plan):
    sets = [drawn(plan.problem, "cuda") for _ in range(2)]
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    x, w = (torch.ones(8, 8, 3, 3, device="cuda") for _ in range(2))

    def host_us(run):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for tensors in sets * 50:
            run(*tensors)
        return (time.perf_counter() - started) * 1e4

    given = workspace if plan.workspace_bytes else None
    runs = (lambda a, b, c: plan.run(a, b, c, workspace=given), lambda *_: torch.conv2d(x, w))
    ours, torchs = (statistics.median(host_us(run) for _ in range(15)) for run in runs)
    kernels = plan.bind(*sets[0]).runner.kernels
    print(f"{plan.name}: {ours:.1f} us for {kernels} kernels, torch {torchs:.1f} us")
    assert ours / kernels < torchs
