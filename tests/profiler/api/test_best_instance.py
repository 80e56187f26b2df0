"""Calling a problem's winner on the user's own tensors."""

from dataclasses import replace

import pandas
import pytest
import torch
from made_up import contest, problem, saved, unsupported
from torch import nn

from ckprof.instances import Gemm, build, register
from ckprof.instances.core.target import target_of
from ckprof.instances.library import plugins
from ckprof.ops import InputError
from ckprof.profiler import best_instance, grouped_views, profile, read_results, trace
from ckprof.profiler.api.winners import OtherDeviceWarning, VendorFasterWarning

pytestmark = pytest.mark.filterwarnings("error::ckprof.profiler.api.winners.OtherDeviceWarning")

HERE = target_of(torch.device("cpu")).name
PROBLEM = problem(G=2, N=2, K=4, C=8, input=(6, 5), dtype="fp32")
TAPS, IM2COL = (f"{family}-fwd-2d-NHWGC-fp32" for family in ("cpu_taps", "cpu_im2col"))
GEMM = build(PROBLEM.signature, Gemm(tile=(64, 64, 32))).name


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})
    monkeypatch.setattr(plugins, "_loaded", {})
    return lambda rows: read_results(saved(tmp_path / "results.csv", rows))


def here(outcomes, problem=PROBLEM, **shared):
    return contest(problem, outcomes, device=HERE, **shared)


def layer_and_tensors(**form):
    form["memory_format"] = torch.channels_last
    layer = nn.Conv2d(16, 8, 3, padding=1, groups=2, bias=False).to(**form)
    x, y = (torch.randn(2, channels, 6, 5).to(**form) for channels in (16, 8))
    return layer, {"x": x, "w": layer.weight, "y": y}


@pytest.mark.parametrize("grouped", [False, True])
def test_the_launch_reads_and_writes_the_users_tensors_each_time(table, grouped):
    layer, tensors = layer_and_tensors()
    x, _, y = given = tensors.values()
    winner = best_instance(PROBLEM, table(here({IM2COL: 9, TAPS: 5})))
    assert (winner.name, winner.row.time_us) == (TAPS, 5)
    launch = winner.prepare(PROBLEM, *(grouped_views(PROBLEM, *given) if grouped else given))
    for _ in range(2):
        x.normal_()
        launch()
        torch.testing.assert_close(y, layer(x))
    assert not y.requires_grad


def test_a_fused_winner_takes_the_layers_bias(table):
    fused = replace(PROBLEM, fused="bias_clamp")
    layer, tensors = layer_and_tensors()
    layer.bias = nn.Parameter(torch.randn(8))
    winner = best_instance(fused, table(here({f"{TAPS}-bias_clamp": 5}, fused)))
    winner.prepare(fused, **tensors, extras=[layer.bias])()
    torch.testing.assert_close(tensors["y"], layer(tensors["x"]).relu())
    with pytest.raises(InputError, match="takes the extras bias, but got 0"):
        winner.prepare(fused, **tensors)


def test_a_transposed_layers_winner_writes_the_layers_output(table):
    layer = nn.ConvTranspose2d(8, 6, 3, stride=2, output_padding=1, groups=2, bias=False)
    given = torch.randn(2, 8, 4, 3)
    (traced,) = trace(layer, given)
    rows = table(here({"cpu_taps-bwd_data-2d-NGCHW_GKCYX-fp32": 1}, traced))
    output = torch.empty(2, 6, *traced.input)
    best_instance(traced, rows).prepare(traced, output, layer.weight, given)()
    torch.testing.assert_close(output, layer(given))


@pytest.mark.parametrize("factor", [1, 4])
def test_a_gradients_winner_is_split_as_its_row_says(table, factor):
    gradient = replace(PROBLEM, direction="bwd_weight")
    built = build(gradient.signature, Gemm(tile=(64, 64, 32)))
    rows = [
        replace(row, best=k == factor)
        for k in (1, 2, 4)
        for row in here({built.name: 1 if k == factor else 2}, gradient, split_k=k)
    ]
    assert best_instance(gradient, table(rows)).instance == built.with_split(factor) != built


def test_the_results_may_be_a_file_or_a_table_that_was_read_sliced_or_joined(table, tmp_path):
    rows = table(here({IM2COL: 9, TAPS: 5}) + here({IM2COL: 1}, replace(PROBLEM, stride=2)))
    path = tmp_path / "results.csv"
    for results in (path, str(path), pandas.read_csv(path), rows[::-1], rows[rows.best == 1]):
        assert best_instance(PROBLEM, results).name == TAPS
    assert best_instance(PROBLEM, rows[rows.family != "cpu_taps"]).name == IM2COL
    later = table(here({IM2COL: 9, TAPS: "wrong"}))
    assert best_instance(PROBLEM, pandas.concat([rows, later])).name == IM2COL


def test_rows_of_this_device_come_first_and_those_of_another_bring_one_warning(table):
    elsewhere = contest(PROBLEM, {TAPS: 1})
    assert best_instance(PROBLEM, table(elsewhere + here({IM2COL: 9}))).name == IM2COL
    with pytest.warns(OtherDeviceWarning, match="another device, Card A") as warned:
        winner = best_instance(PROBLEM, table(elsewhere))
    assert [warning.filename for warning in warned] == [__file__]
    if not torch.cuda.is_available():
        winner.prepare(PROBLEM, **layer_and_tensors()[1])


@pytest.mark.filterwarnings("error")
def test_a_winner_that_lost_to_torch_comes_with_a_warning(table):
    best_instance(PROBLEM, table(here({IM2COL: 119})))
    with pytest.warns(VendorFasterWarning, match="120.0 µs, and the best instance 960.0") as warned:
        best_instance(PROBLEM, table(here({IM2COL: 960})))
    assert [warning.filename for warning in warned] == [__file__]


def test_a_winner_that_cannot_run_here_says_where_it_won(table):
    with pytest.warns(OtherDeviceWarning):
        winner = best_instance(PROBLEM, table(contest(PROBLEM, {GEMM: 1})))
    with pytest.raises(InputError, match=r"needs a GPU.*it won on Card A"):
        winner.prepare(PROBLEM, **layer_and_tensors()[1])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (here({TAPS: 1}, replace(PROBLEM, K=5)), r"lack conv G=2 N=2 C=8 K=4 .*profile it first$"),
        (here({TAPS: 1}, replace(PROBLEM, N=4, dtype="fp16")), "They have it with N=4 dtype=fp16"),
        ([], "the results lack"),
        (here({TAPS: "wrong", IM2COL: "crashed"}), "no winner in the results: 1 wrong, 1 crashed"),
        (here({TAPS: "ok"}), "nothing was timed"),
        (unsupported(PROBLEM), "unsupported: K is odd"),
        (here({"mine": 1}, pool="plugin"), "mine, is not registered .* plugin="),
    ],
)
def test_results_with_no_usable_winner_say_why(table, rows, message):
    with pytest.raises(InputError, match=message):
        best_instance(PROBLEM, table(rows))


def test_what_is_not_a_problem_or_not_results_is_refused(table):
    rows = table(here({TAPS: 1}))
    for arguments, message in [
        (([PROBLEM], rows), "one Problem, not list"),
        ((PROBLEM, rows.iloc[0]), "a table or a file, not Series"),
        ((PROBLEM, rows.drop(columns="status")), "lacks the columns status"),
    ]:
        with pytest.raises(InputError, match=message):
            best_instance(*arguments)


def test_a_winner_from_a_plugin_file_is_loaded_on_request(table, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "mine.py"
    path.write_text(
        "from ckprof.instances import register\nregister('mine')(lambda p, x, w, y: y.fill_(p.G))"
    )
    _, tensors = layer_and_tensors()
    winner = best_instance(PROBLEM, table(here({"mine": 1}, pool="plugin")), plugin=path)
    winner.prepare(PROBLEM, **tensors)()
    assert (tensors["y"] == 2).all()


def moved(tensor, offset, storage=None):
    storage = torch.empty(tensor.numel() + offset) if storage is None else storage
    return storage.as_strided(tensor.shape, tensor.stride(), offset)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x", lambda t: t["x"][:1], r"x must have shape \(2, 16, 6, 5\), or \(2, 2, 8, 6, 5\)"),
        ("x", lambda t: t["x"].contiguous(), "x must have the strides .*torch.channels_last"),
        ("w", lambda t: t["w"].half(), "w must be torch.float32, not torch.float16"),
        ("y", lambda t: moved(t["y"], 1), "y must start at a multiple of 16 bytes"),
        ("y", lambda t: moved(t["y"], 4, t["x"]), "x and y share memory"),
        ("y", lambda t: t["y"].to("meta"), "y is on meta, but x is on cpu"),
        ("x", lambda t: t["x"].to("meta"), "x is on meta, where no instance runs"),
        ("y", lambda t: None, "y must be a torch tensor, not NoneType"),
    ],
)
def test_tensors_are_checked_even_for_a_plugin_that_checks_nothing(table, name, spoil, message):
    register("mine")(print)
    winner = best_instance(PROBLEM, table(here({"mine": 1}, pool="plugin")))
    _, tensors = layer_and_tensors()
    with pytest.raises(InputError, match=message):
        winner.prepare(PROBLEM, **tensors | {name: spoil(tensors)})


@pytest.mark.gpu
def test_each_familys_launch_follows_the_current_stream_and_replays_in_a_graph():
    layer, tensors = layer_and_tensors(device="cuda", dtype=torch.bfloat16)
    x, _, y = tensors.values()
    (traced,) = trace(layer, x)
    results = profile(traced, pool="tile", vendor=False)
    for family, rows in results.groupby("family"):
        launch = best_instance(traced, rows).prepare(traced, **tensors)
        # A capture is on a stream of its own, so work on any other would be missing from it.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            launch()
        for _ in range(2):
            x.normal_()
            graph.replay()
            torch.testing.assert_close(y, layer(x), rtol=0.02, atol=0.02, msg=family)
