"""The sentence on what limits a kernel, the padding behind it, and each kernel's time."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from ckprof.instances import Gemm, build
from ckprof.instances.core.costs import Code, Kernel, Resources, Work
from ckprof.instances.core.target import TARGETS
from ckprof.ops import Problem
from ckprof.profiler.inspection.limits import Roofs, findings_of
from ckprof.profiler.measure import ceilings
from ckprof.profiler.measure.kernels import timed_kernels
from ckprof.profiler.measure.outcomes import Ceilings
from ckprof.profiler.measure.trace import Operation
from launch_each_family import CASES
from targets import H100

ROOFS = Roofs(Ceilings(800, 3000), Ceilings(50, 3000))
# At those ceilings, 48 us of multiplying, and 34 us of memory traffic.
DENSE = Problem(N=8, C=256, K=256, input=(64, 64), filter=3, left_pad=1)
THIN = Problem(G=256, N=32, C=1, K=1, input=(56, 56), filter=3, left_pad=1)
SOUND = Kernel("k", (1320,), 256, Resources(128, 0, 65536), Code(True, 16), time_us=100)


def work(problem, times=1, tile=(128, 128)):
    return Work(int(times * problem.flops / 2), tile)


@pytest.mark.parametrize(
    ("problem", "changes", "words"),
    [
        (DENSE, {}, "the rate of multiplying, of which it reaches 48%"),
        (THIN, {}, "memory bandwidth, of which it reaches 34%"),
        (DENSE, {"time_us": 55}, "The rate of multiplying limits it: it reaches 88%"),
        (THIN, {"time_us": 40, "grid": (140,)}, "Memory bandwidth limits it: it reaches 86%"),
        (replace(DENSE, input=(4, 4)), {"time_us": 4}, "so short"),
        (DENSE, {"grid": (3, 4)}, "only 12 of 132 multiprocessors"),
        (DENSE, {"grid": (198,)}, "idle for about 25%"),
        (THIN, {"grid": (198,)}, "No figure stands out"),
        (DENSE, {"work": work(DENSE, 2)}, "50% of its multiplies are padding"),
        (THIN, {"work": work(THIN, 2)}, "No figure stands out"),
        (THIN, {"work": work(THIN, 4096)}, "99.9% of its multiplies are padding"),
        (DENSE, {"resources": Resources(255, 400, 0)}, "spills 400 bytes"),
        (DENSE, {"code": Code(True, 2)}, "the widest moves 2 of the 16 bytes"),
        (DENSE, {"code": Code(True, 2, tma=True)}, "No figure stands out"),
        (DENSE, {"code": Code(False, 16), "time_us": 2000}, "does not use the matrix units"),
        (DENSE, {"work": work(DENSE, tile=(64, 32))}, "a tile of 64x32"),
        (THIN, {"code": Code(False, 4), "resources": Resources(255, 0, 0)}, "occupancy at 12%"),
        (DENSE, {"resources": Resources(32, 0, 2**18)}, "cannot be launched"),
    ],
)
def test_the_sentence_names_the_likeliest_limit(problem, changes, words):
    kernel = replace(SOUND, **{"work": work(problem)} | changes)
    (finding,) = findings_of([kernel], problem, H100, ROOFS)
    assert words in finding.limit


def test_only_the_kernel_that_multiplies_is_held_to_the_problems_roofline():
    # On the whole problem's FLOPs, the first two would be far above the ceiling.
    kernels = [Kernel("Memset", time_us=10), replace(SOUND, time_us=30), replace(SOUND, time_us=60)]
    fill, part, _ = findings_of(kernels, DENSE, H100, ROOFS)
    assert fill.limit == "It is a copy or a fill, in 10% of the launch's time."
    assert part.limit.startswith("It does a part of the work, in 30%") and part.padding is None
    kernels[2] = replace(kernels[2], work=work(DENSE))
    _, helper, main = findings_of(kernels, DENSE, H100, ROOFS)
    assert "rearranges or adds up data" in helper.limit and "81% of the ceiling" in main.limit


def test_the_pieces_of_a_batch_share_the_problems_work():
    pieces = [replace(SOUND, work=work(DENSE, n), time_us=80 * n) for n in (0.75, 0.5)]
    for finding in findings_of(pieces, DENSE, H100, ROOFS):
        assert finding.padding == pytest.approx(0.2)
        assert "20% of its multiplies are padding" in finding.limit


@pytest.mark.parametrize(("matrix", "time_us"), [(True, 330), (False, 858)])
def test_fp32_on_matrix_units_is_held_to_a_sixth_of_the_bf16_rate(matrix, time_us):
    problem, rates = replace(DENSE, dtype="fp32"), Ceilings(50, 3000, split_tflops=130)
    kernel = replace(SOUND, code=Code(matrix, 16), time_us=time_us)
    (finding,) = findings_of([kernel], problem, H100, Roofs(rates, rates))
    assert "it reaches 90% of the ceiling" in finding.limit


@pytest.mark.parametrize(("target", "tflops"), [(H100, 130), (TARGETS["sm_89"], 50)])
def test_the_floor_of_fp32_is_below_what_bf16x6_can_reach(target, tflops, monkeypatch):
    rates = {"bf16-tflops": 780, "fp32-tflops": 50, "copy-gb_s": 3000}
    monkeypatch.setattr(ceilings, "_remembered", lambda device, what, *_: rates[what])
    measured = ceilings.ceilings_of(SimpleNamespace(target=target), None, "fp32")
    problem = replace(DENSE, dtype="fp32")
    assert measured.floor_us(problem) == pytest.approx(problem.flops / tflops / 1e6)


def test_one_kernel_of_every_launch_states_at_least_the_problems_work():
    pytest.importorskip("triton")
    for algorithm, problem in CASES:
        calls = build(problem.signature, algorithm).calls(problem, H100)
        (stated,) = [call.work for call in calls if call.work]
        assert 2 * stated.multiply_adds >= problem.flops, (algorithm, problem)


@pytest.mark.parametrize(("changes", "share"), [({}, 0), ({"K": 192}, 1 / 4), ({"C": 40}, 3 / 8)])
def test_padding_is_what_the_tiles_add(changes, share):
    pytest.importorskip("triton")
    problem = replace(DENSE, **changes)
    (call,) = build(problem.signature, Gemm((128, 128, 64))).calls(problem, H100)
    (finding,) = findings_of([replace(SOUND, work=call.work)], problem, H100)
    assert finding.padding == share


def operation(name, start_us, end_us, stream=7):
    return Operation(name, stream, start_us, end_us, (4, 1, 1), 64, Resources(40, None, 16))


def test_a_kernels_time_is_its_median_without_its_wait_for_the_one_before():
    traces = [[operation("copy", 0, 10), operation("k", 2, end)] for end in (30, 31, 90)]
    lossy = [[], [operation("k", 0, 500)]]
    copy, known = timed_kernels([SOUND], [*lossy, *traces])
    assert copy == Kernel("copy", (4, 1, 1), 64, Resources(40, None, 16), time_us=10)
    assert known == replace(SOUND, time_us=21)


def test_kernels_on_two_streams_each_keep_their_whole_time():
    trace = [operation("a", 0, 10), operation("b", 2, 8, stream=9)]
    assert [kernel.time_us for kernel in timed_kernels([], [trace])] == [10, 6]


def test_with_no_trace_the_binaries_still_show():
    untimed = replace(SOUND, time_us=None)
    assert timed_kernels([untimed], [[], []]) == [untimed]
