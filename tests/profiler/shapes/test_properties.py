"""Seeded properties: what is written is read back, and junk never gives a traceback."""

import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckprof.ops import InputError, Problem
from ckprof.ops.dtypes import DTYPES
from ckprof.ops.layouts import LAYOUTS
from ckprof.ops.signature import DIRECTIONS
from ckprof.profiler import read_shapes
from ckprof.profiler.core.csvtext import csv_lines
from ckprof.profiler.core.row import SHAPE_COLUMNS, cells_of
from ckprof.profiler.shapes.sources import Overrides, gather
from support import ROOT

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
NAMES = st.text(st.sampled_from("ab =+-@'\",;|#\t\n[é中"), min_size=1).map(str.strip).filter(bool)


@st.composite
def problems(draw, symmetric=False, **choices):
    axes = []
    for _ in range(draw(st.integers(1, 3))):
        filter, stride, dilation, left, right, slack = (draw(st.integers(1, 5)) for _ in range(6))
        right = left if symmetric else right
        input = max(1, (filter - 1) * dilation + slack - left - right + 2)
        axes.append((filter, input, stride, dilation, left - 1, right - 1))
    spatial = ("filter", "input", "stride", "dilation", "left_pad", "right_pad")
    return Problem(
        **{name: draw(st.integers(1, 2000)) for name in "GNKC"},
        **dict(zip(spatial, zip(*axes, strict=True), strict=True)),
        **{name: draw(choice) for name, choice in choices.items()},
    )


@pytest.fixture(scope="module")
def reread(tmp_path_factory):
    path = tmp_path_factory.mktemp("properties") / "list"

    def read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_shapes(path)

    return read


ANY_PROBLEM = problems(
    direction=st.sampled_from(DIRECTIONS),
    dtype=st.sampled_from(list(DTYPES)),
    layout=st.sampled_from(list(LAYOUTS)),
    fused=st.sampled_from([None, "relu", "bilinear:alpha=-0.1,beta=1e-9", "bias_clamp:bias=full"]),
    name=NAMES,
    count=st.integers(1, 10**9),
)


@seeded
@given(st.lists(ANY_PROBLEM, min_size=1, max_size=3, unique=True))
def test_a_written_csv_is_read_back(reread, written):
    found = reread(csv_lines([SHAPE_COLUMNS, *map(cells_of, written)]))
    assert [(p, p.name, p.count) for p in found] == [(p, p.name, p.count) for p in written]


def numbers(*groups):
    return [str(number) for group in groups for number in group]


def as_ckprofiler(p):
    sizes = numbers(p.filter, p.input, p.stride, p.dilation, p.left_pad, p.right_pad)
    return f"grouped_conv_fwd 2 1 0 1 2 0 1 {p.rank} {p.G} {p.N} {p.K} {p.C} {' '.join(sizes)}"


def as_ck_row(p):
    sizes = (p.filter, p.input, p.output, p.stride, p.dilation, p.left_pad, p.right_pad)
    return ",".join(numbers((p.rank, p.G, p.N, p.K, p.C), *sizes, ["test"]))


def as_benchdnn(p):
    sizes = {"i": p.input, "o": p.output, "k": p.filter, "s": p.stride, "p": p.left_pad}
    sizes["d"] = [dilation - 1 for dilation in p.dilation]
    spatial = "_".join(
        f"{key}{axis}{size}"
        for key, values in sizes.items()
        for axis, size in zip("dhw"[-p.rank :], values, strict=True)
    )
    return f"--dt=bf16 g{p.G}mb{p.N}ic{p.G * p.C}oc{p.G * p.K}{spatial}"


def as_miopen(p):
    sizes = {"in": p.input, "fil": p.filter, "pad": p.left_pad, "conv_stride": p.stride}
    spatial = " ".join(
        f"--{stem}_{axis} {size}"
        for stem, values in (sizes | {"dilation": p.dilation}).items()
        for axis, size in zip("dhw"[-p.rank :], values, strict=True)
    )
    counts = f"-g {p.G} -n {p.N} -c {p.G * p.C} -k {p.G * p.K}"
    return f"MIOpenDriver convbfp16 {counts} -_ {p.rank} {spatial} -O NHWC -F 1"


@seeded
@given(problems(), problems(symmetric=True))
def test_a_problem_is_read_back_from_every_tools_notation(reread, any_pads, equal_pads):
    for write in (as_ckprofiler, as_ck_row, as_benchdnn, lambda problem: problem.shape_text):
        assert reread(write(any_pads)) == [any_pads]
    assert reread(as_miopen(equal_pads)) == [equal_pads]


SEED = Problem(G=2, N=4, K=6, C=8, filter=(3, 5), input=(20, 30), stride=2, fused="elu:alpha=2")
GOOD = [
    *(write(SEED) for write in (as_ckprofiler, as_ck_row, as_benchdnn, as_miopen)),
    as_ckprofiler(SEED).removeprefix("grouped_conv_fwd "),
    f"MIOpen: [LogCmdConvolution] {as_miopen(SEED)} -m trans -Y 1 -z same 2>&1",
    f'benchdnn --conv --dir=BWD_D --mb=1,2 --stag=axb --match=g {as_benchdnn(SEED)}n"a*2"',
    f"{SEED.shape_text} fused=elu:alpha=2 name='a b'",
    csv_lines([SHAPE_COLUMNS, cells_of(SEED)]),
    *(
        (ROOT / "tests" / "shapes" / name).read_text()
        for name in (
            "cases/torch_trace.json",
            "cases/torch_cudnn_error.txt",
            "captured/cudnn_legacy.log",
        )
    ),
]
JUNK = ["", "0", "-1", "1.5", "9" * 5000, "²", "٣", "nan", "--batch=", *"\0\n\r\"'\\#;,=x(:- İ"]


@st.composite
def damaged(draw):
    """A good text with some of its words, numbers or marks replaced."""
    pieces = re.findall(r"(?s)[A-Za-z_]+|\d+|.", draw(st.sampled_from(GOOD)))
    random = draw(st.randoms(use_true_random=True))
    for _ in range(random.randint(1, 3)):
        pieces[random.randrange(len(pieces))] = random.choice(JUNK)
    return "".join(pieces)


@settings(seeded, max_examples=300)
@given(st.integers(0, 9).flatmap(lambda n: damaged() if n else st.text() | st.binary()))
def test_junk_gives_problems_or_a_message_that_names_the_file(reread, junk):
    with contextlib.suppress(InputError):
        gather([], [junk if isinstance(junk, str) else ""], Overrides())
    try:
        found = reread(junk)
    except InputError as error:
        assert "list" in str(error)
    else:
        assert reread(csv_lines([SHAPE_COLUMNS, *map(cells_of, found)])) == found
