"""Every launch is judged, the timed ones too, and the judging is not timed."""

import time
from dataclasses import replace

import pytest

from ckprof.ops import Problem
from ckprof.ops.expected import Expected
from ckprof.profiler.measure import timer
from ckprof.profiler.measure.outcomes import Failure
from spoilt import Kernel, bench_for, verdict

PROBLEM = Problem(G=2, N=2, C=6, K=5, input=(6, 5), filter=3, left_pad=1)
each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def small_flush(monkeypatch):
    monkeypatch.setattr(timer, "_MOST_CPU_FLUSH_BYTES", 2**12)


def corrupts(result, values):
    result.copy_(values)
    result[0, 0, 0, 2, 2] = 77


def does_nothing(result, values):
    pass


def faulty_at(number, fault, **fields):
    return Kernel(store=lambda n, *tensors: (fault if n == number else store)(*tensors), **fields)


def store(result, values):
    result.copy_(values)


def launches_in_a_first_look(bench, **fields):
    seen = []
    assert verdict(bench, Kernel(store=lambda n, *t: (seen.append(n), store(*t)), **fields)) == "ok"
    return len(seen)


@each_device
@pytest.mark.parametrize("fault", [corrupts, does_nothing])
@pytest.mark.parametrize(
    ("change", "settings"),
    [
        ({}, {"cache": "cold"}),
        ({}, {"cache": "hot"}),
        ({"direction": "bwd_data"}, {"data": "zeros"}),
        ({"direction": "bwd_weight", "N": 200}, {}),
        ({"dtype": "int8"}, {}),
        ({"fused": "bias_clamp"}, {"data": "integers"}),
    ],
)
def test_a_fault_in_any_one_launch_is_wrong(device, fault, change, settings):
    bench = bench_for(replace(PROBLEM, **change), device, timed=True, **settings)
    count = launches_in_a_first_look(bench)
    reasons, struck = [], []
    for number in range(count):
        struck.clear()
        reason = verdict(bench, faulty_at(number, lambda *t: (struck.append(True), fault(*t))))
        # A busy host repeats a batch, so the look that was counted may have been longer than this.
        assert (reason != "ok") == bool(struck)
        reasons.append(reason)
    assert sum(reason.startswith("while timed") for reason in reasons) >= 3


def writes_past_the_end(result, values):
    store(result, values)
    result.as_strided((1,), (1,), result.storage_offset() + result.numel()).zero_()


@each_device
@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_a_passing_fault_in_any_queued_check_is_wrong(device, dtype):
    bench = bench_for(replace(PROBLEM, dtype=dtype), device)
    for number in range(launches_in_a_first_look(bench, deterministic=True)):
        waited, queued = (
            verdict(bench, faulty_at(number, corrupts, deterministic=True, planned=planned))
            for planned in (False, True)
        )
        stage = waited.partition(":")[0]
        assert queued == f"{stage}: it failed once, and passed when it was run again"


@each_device
@pytest.mark.parametrize("fault", [corrupts, does_nothing, writes_past_the_end])
def test_a_lasting_fault_is_described_alike_when_checks_are_queued(device, fault):
    bench, kernel = bench_for(PROBLEM, device), Kernel(store=lambda n, *tensors: fault(*tensors))
    assert verdict(bench, replace(kernel, planned=True)) == verdict(bench, kernel) != "ok"


@each_device
@pytest.mark.parametrize("planned", [False, True])
def test_a_stray_write_in_the_last_timed_launch_is_wrong(device, planned):
    bench = bench_for(PROBLEM, device, timed=True)
    kernel = Kernel(store=lambda n, *tensors: act(*tensors), planned=planned)
    act = store
    bench.sample(kernel, 1)
    act = writes_past_the_end
    with pytest.raises(Failure, match="while timed: it wrote past the end of the output"):
        bench.sample(kernel, 1)


@each_device
def test_queued_checks_measure_the_same_error(device):
    bench = bench_for(PROBLEM, device)
    waited, queued = (bench.first_look(Kernel(planned=p)).max_error for p in (False, True))
    assert queued == waited > 0


@each_device
def test_a_finalists_late_launch_is_judged(device):
    bench, kernel = bench_for(PROBLEM, device, timed=True), faulty_at(40, corrupts)
    with pytest.raises(Failure, match="while timed"):
        for _ in range(10):
            bench.sample(kernel, 5)


@each_device
def test_last_bits_may_vary_only_in_an_instance_that_admits_it(device):
    def store_unsteadily(number, result, values):
        varies = number >= first_timed and number % 2
        store(result, values.where(values == values.round(), values * (1 + 2e-7 * varies)))

    problem = replace(PROBLEM, dtype="fp32")
    first_timed = launches_in_a_first_look(bench_for(problem, device)) + 1
    bench, kernel = bench_for(problem, device, timed=True), Kernel(store=store_unsteadily)
    assert verdict(bench, kernel) == "ok"
    reason = verdict(bench, replace(kernel, deterministic=True))
    assert reason.startswith("while timed: it claims to be deterministic")


def test_a_kernel_that_trusts_what_it_left_in_the_workspace_is_wrong():
    class Caching(Kernel):
        def workspace_bytes(self, problem, target):
            return 1

        def prepare(self, problem, x, w, y, *, extras=(), workspace=None):
            kept = w.clone()
            compute = super().prepare(problem, x, kept, y)

            def launch():
                if workspace.item() != 1:
                    kept.copy_(w)
                    workspace.fill_(1)
                compute()

            return launch

    assert verdict(bench_for(PROBLEM, timed=True), Caching()).startswith("after timing")


@pytest.mark.parametrize("cache", ["cold", "hot"])
def test_the_judging_is_outside_the_samples(monkeypatch, cache):
    rejects = Expected.rejects
    monkeypatch.setattr(Expected, "rejects", lambda *given: time.sleep(0.1) or rejects(*given))
    look = bench_for(PROBLEM, timed=True, cache=cache).first_look(Kernel())
    assert min(look.samples.times_us) < 100_000


def test_waiving_real_also_spares_the_timed_launches_its_precision():
    coarse = Kernel(a=lambda t: t.float().bfloat16().double())
    problem = replace(PROBLEM, dtype="fp32")
    assert verdict(bench_for(problem, timed=True), coarse).startswith("real pass")
    bench = bench_for(problem, timed=True, waived=("real",))
    assert verdict(bench, coarse) == "ok"
    last_timed = launches_in_a_first_look(bench) - 2
    assert verdict(bench, faulty_at(last_timed, corrupts)).startswith("while timed")
    unwatched = bench_for(problem, timed=True, waived=("real", "timed"))
    assert verdict(unwatched, faulty_at(last_timed, corrupts)) == "ok"
