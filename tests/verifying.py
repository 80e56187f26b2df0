"""Put instances to the verifier, untimed, and problems with every awkward feature to do it on."""

import functools
from dataclasses import replace

from hypothesis import strategies

from ckprof.instances.library.registry import CPU_POOL, GPU_POOLS, registered
from ckprof.ops import Problem
from ckprof.ops.layouts import LAYOUTS
from ckprof.ops.signature import DIRECTIONS
from ckprof.profiler import read_shapes
from ckprof.profiler.core.settings import Selection, Settings
from ckprof.profiler.measure.bench import Bench
from ckprof.profiler.measure.device import Device
from ckprof.profiler.measure.outcomes import Failure
from ckprof.profiler.run.session import Session
from support import ROOT

# Every operation, with values that are not its defaults.
FUSED = (
    "clamp:floor=-0.5,ceil=6",
    "bias_clamp",
    "bias_clamp:floor=-1,ceil=3,bias=full",
    "bias_bnorm_clamp:epsilon=0.25",
    "bias_bnorm_clamp:bias=full",
    "bilinear:alpha=0.3,beta=-2",
    "scale:scale=-0.01",
    "convscale:scale_in=0.5,scale_wei=0.01,scale_out=-3",
    "convinvscale:scale_in=4,scale_wei=0.3",
    "convscale_add:scale_in=0.01,scale_wei=0.02,scale_out=7",
    "convscale_relu:scale_in=-0.5,scale_out=-1.5",
    "comb_convscale:scale_wei=0.2",
    "comb_convscale_relu:scale_in=-3",
    "scaleadd_ab:scale=0.7",
    "scaleadd_scaleadd_relu:alpha1=-0.5",
    "bias_relu_add",
    "swish:beta=1.5",
    "sigmoid",
    "passthrough",
    "logistic:alpha=2",
    "tanh",
    "relu",
    "soft_relu:alpha=0.5",
    "abs",
    "power:alpha=0.5,beta=2,gamma=3",
    "power:gamma=0.5",
    "clipped_relu:alpha=-1,beta=2",
    "leaky_relu:alpha=0.1",
    "elu:alpha=0.5",
    "bias",
    "add",
    "gelu_tanh",
    "bias+silu",
    "bias+add+gelu",
    "bnorm+hardswish:stats=fp32",
    "bnorm+add+relu:epsilon=0.25",
    "bnorm+relu6",
    "add+leaky_relu:alpha=0.2",
)

device_named = functools.cache(Device)


def accepting(problem, target):
    pools = (CPU_POOL,) if target.kind == "cpu" else GPU_POOLS
    offered = dict.fromkeys(i for pool in pools for i in registered(pool, problem.signature))
    return [instance for instance in offered if not instance.why_not(problem, target)]


def failures(problem, device, instances=None):
    """What the verifier says of each instance that fails. By default, all that accept are tried."""
    device = device_named(device)
    instances = accepting(problem, device.target) if instances is None else instances
    assert instances, f"nothing accepts {problem}"
    bench = Bench(problem, device, None, Settings(Selection(())))
    failed = {}
    for instance in instances:
        try:
            bench.first_look(instance)
        except Failure as failure:
            failed[instance.name] = failure.reason
    return failed


def verifier(device, *instances, split_k="auto"):
    """A worker process, with the compile pool on a GPU."""
    return Session(Settings(Selection(GPU_POOLS, instances, split_k=split_k), device, timed=False))


def assert_verified(session, problems):
    """Every problem has an instance, and every instance that accepts one passes."""
    rows = [row for report in session.run(problems) for row in report.rows]
    bad = [f"{row.status}: {row.reason}: {row.command}" for row in rows if row.status != "ok"]
    assert rows and not bad, f"{len(bad)} of {len(rows)} rows:\n" + "\n".join(bad[:10])
    print(f"{len(rows)} rows verified on {len(problems)} problems")
    return rows


def shape_list(name, large=False, direction="fwd"):
    """The rows of one direction of a list in tests/shapes. CK's tests name none, and serve all."""
    listed = read_shapes(ROOT / "tests" / "shapes" / f"{name}.csv")
    if name == "ck_tests":
        listed = [replace(problem, direction=direction) for problem in listed]
    return [p for p in listed if p.direction == direction and (p.bytes > 2**30) == large]


def ragged(rank, **changes):
    """No size divides a tile, and the pads differ. Whole vectors let most instances accept it."""
    sizes = {
        "input": [(203,), (17, 11), (5, 7, 6)][rank - 1],
        "filter": 3,
        "stride": (1, 2, 1)[:rank],
    }
    return replace(Problem(G=2, N=3, C=48, K=80, left_pad=2, right_pad=0, **sizes), **changes)


@strategies.composite
def problems(draw, dtypes, channels=(1, 2, 3, 4, 8, 12, 16, 40), largest=7, directions=DIRECTIONS):
    def spatial(low, high):
        return [draw(strategies.integers(low, high)) for _ in range(rank)]

    rank = draw(strategies.integers(1, 3))
    sizes = {
        "filter": spatial(1, 3 if rank == 3 else 5),
        "stride": spatial(1, 3),
        "dilation": spatial(1, 2),
        "left_pad": spatial(0, 3),
        "right_pad": spatial(0, 3),
    }
    spans = zip(*sizes.values(), spatial(0, largest // rank), strict=True)
    return Problem(
        G=draw(strategies.sampled_from([1, 1, 2, 4, 5])),
        N=draw(strategies.integers(1, 3)),
        K=draw(strategies.sampled_from(channels)),
        C=draw(strategies.sampled_from(channels)),
        input=[max(1, (f - 1) * d + 1 - left - right) + n for f, _, d, left, right, n in spans],
        direction=draw(strategies.sampled_from(directions)),
        dtype=draw(strategies.sampled_from(dtypes)),
        layout=draw(strategies.sampled_from(list(LAYOUTS))),
        **sizes,
    )


@strategies.composite
def depthwise_problems(draw, dtypes, longest=(80, 15, 5), largest=60, groups=(2, 3, 8, 12)):
    """`longest` is the most taps along an axis, at each rank. Half have rows of whole vectors."""

    def each_axis(values):
        return [draw(strategies.sampled_from(values)) for _ in range(rank)]

    rank = draw(strategies.integers(1, 3))
    taps, dilation = each_axis(range(longest[rank - 1], 0, -1)), each_axis([1, 1, 1, 2, 3])
    windows = [(size - 1) * apart + 1 for size, apart in zip(taps, dilation, strict=True)]
    left, right = ([draw(strategies.integers(0, size)) for size in windows] for _ in range(2))
    spans = zip(windows, left, right, each_axis(range(largest // rank)), strict=True)
    sizes = [max(1, window - before - after) + more for window, before, after, more in spans]
    sizes[-1] += -sizes[-1] % draw(strategies.sampled_from([1, 8]))
    return Problem(
        G=draw(strategies.sampled_from(groups)),
        N=draw(strategies.integers(1, 3)),
        C=1,
        K=1,
        input=sizes,
        filter=taps,
        stride=each_axis([1, 1, 1, 2, 3]),
        dilation=dilation,
        left_pad=left,
        right_pad=right,
        dtype=draw(strategies.sampled_from(dtypes)),
        layout=draw(strategies.sampled_from(list(LAYOUTS))),
    )
