"""`ckprof shortlist`, on results with chosen times."""

import itertools
import random
from dataclasses import replace

import pytest
from made_up import contest, invoke, problem, saved, unsupported

from ckprof.instances.library.config import read_config
from ckprof.profiler.shortlist.cover import Cover, smallest_cover
from ckprof.profiler.shortlist.standings import standings_of

A, B, C = (f"gemm-fwd-2d-NHWGC-bf16-{rows}x64x32" for rows in (32, 64, 128))
FIRST, SECOND, THIRD = (problem(f"conv{K}", K=K) for K in (8, 16, 32))
ROWS = [
    *contest(FIRST, {A: 100, B: 110, C: 300}),
    *contest(SECOND, {A: 130, B: 100, C: 300}),
    *contest(THIRD, {A: 100, B: 150, C: 300}),
]


@pytest.fixture
def shortlist(tmp_path):
    def shortlist(*runs, options=""):
        files = [saved(tmp_path / f"{number}.csv", rows) for number, rows in enumerate(runs)]
        return invoke("shortlist", *files, *options.split())

    return shortlist


def tiles_kept(done):
    assert done.code == 0, done.stderr
    lines = [line for line in done.stdout.splitlines() if line.startswith("gemm")]
    return sorted(int(line.partition("tile=")[2].partition("x")[0]) for line in lines)


def test_the_report_has_each_instances_wins_and_leads_and_the_set(shortlist):
    done = shortlist(ROWS)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert (done.code, done.stderr, lines[0]) == (0, "", "fwd bf16 on Card A; problems: 3")
    assert lines[3:] == [
        "gemm tile=32x64x32 2 30.0 50.0 yes",
        "gemm tile=64x64x32 1 30.0 30.0 yes",
        "gemm tile=128x64x32 0",
        "ever win: 2 of 3",
        "smallest set: 2 of 3; slower by: mean 0.00%, total 0.00%, worst 0.00%",
    ]


@pytest.mark.parametrize(
    ("options", "tiles"),
    [
        ("--within 0", [32, 64]),
        ("--within 9", [32, 64]),
        ("--within 9.2%", [32]),
        ("--within 9.2 --by total", [32, 64]),
        ("--within 29 --by worst", [32, 64]),
        ("--within 31 --by worst", [32]),
        ("--within 500", [32]),
        ("--only name=conv16", [64]),
    ],
)
def test_the_options_set_the_tolerance_and_what_it_limits(shortlist, options, tiles):
    assert tiles_kept(shortlist(ROWS, options=f"--as-config {options}")) == tiles


def test_the_total_weighs_each_problem_by_its_count(shortlist):
    rows = [replace(r, problem=replace(SECOND, count=50)) for r in ROWS[3:6]] + ROWS[:3] + ROWS[6:]
    assert tiles_kept(shortlist(rows, options="--as-config --by total --within 2")) == [64]


@pytest.mark.parametrize("by", ["mean", "total", "worst"])
@pytest.mark.parametrize("seed", range(3))
def test_no_smaller_set_is_close_enough(by, seed):
    draw, rows = random.Random(seed), []
    for K in range(1, 16):
        times = {f"own{n}": draw.uniform(100, 125) * K for n in draw.sample(range(8), 6)}
        rows += contest(problem(K=K, count=draw.randint(1, 5)), times)
    (standings,) = standings_of([rows])

    def is_close(entries):
        runs_all = all(times.keys() & entries for times in standings.times_us.values())
        return runs_all and Cover(standings, entries, True).losses_pct()[by] <= 2

    cover = smallest_cover(standings, 2, by)
    assert cover.proven and is_close(cover.entries)
    smaller = itertools.combinations(standings.entries, len(cover.entries) - 1)
    assert not any(map(is_close, smaller))


def test_the_config_rebuilds_the_winners_of_each_type_over_ranks_and_layouts(shortlist, tmp_path):
    winners = {
        FIRST: "wavelet-fwd-2d-NHWGC-bf16-128x128x64-s3-Filter1x1Stride1Pad0",
        problem(dtype="fp16"): "gemm-fwd-2d-NHWGC-fp16-64x64x32-v8x4-flat",
        problem(dtype="fp16", input=9, layout="GNHWC"): "gemm-fwd-1d-GNHWC-fp16-64x64x32-v8x4-flat",
    }
    rows = [row for shape, name in winners.items() for row in contest(shape, {name: 1, "x": 2})]
    done = shortlist(rows + contest(THIRD, {"my kernel": 1}), options="--as-config")
    assert "# also my kernel, which no config line builds" in done.stdout
    (tmp_path / "set.conf").write_text(done.stdout)
    lines = read_config(tmp_path / "set.conf")
    assert len(lines) == 2
    for shape, name in winners.items():
        assert [i.name for line in lines if (i := line.instance_for(shape.signature))] == [name]


def test_an_instance_has_its_best_split_in_a_run_and_its_median_over_runs(shortlist):
    def run(*splits):
        rows = [contest(FIRST, {A: time}, split_k=k)[0] for k, time in enumerate(splits, 1)]
        return rows + contest(FIRST, {B: 100})

    assert tiles_kept(shortlist(run(900, 90), run(90, 900), run(999), options="--as-config")) == [
        32
    ]
    assert tiles_kept(shortlist(run(10), run(120), run(110), options="--as-config")) == [64]


def test_times_on_two_devices_do_not_compete_and_the_set_serves_both(shortlist):
    other = contest(FIRST, {A: 900, C: 800}, device="Card B")
    assert tiles_kept(shortlist(ROWS[:3], other, options="--as-config")) == [32, 128]


def test_an_instance_that_was_ever_wrong_is_left_out_with_a_warning(shortlist):
    done = shortlist(ROWS + contest(problem("odd", K=3), {A: "wrong", B: 5}), options="--as-config")
    assert tiles_kept(done) == [64]
    assert "tile=32x64x32: wrong on odd" in done.stderr


def test_best_rows_alone_bring_a_warning_and_show_no_lead(shortlist):
    done = shortlist([row for row in ROWS if row.best])
    assert "best rows only" in done.stderr
    assert done.stdout.count("alone") == 4


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], "", "no row has the time"),
        (unsupported(FIRST) + contest(SECOND, {A: "ok"}), "", "no row has the time"),
        (ROWS, "--within much", "--within must be a percentage"),
        (ROWS, "--only dtype=fp32", "is left by dtype=fp32; dtype is 'bf16'"),
        (ROWS, "absent.csv", "cannot read absent.csv"),
    ],
)
def test_bad_input_is_refused_with_its_cause(shortlist, rows, options, message):
    done = shortlist(rows, options=options)
    assert (done.code, done.stdout) == (2, "")
    assert message in done.stderr
