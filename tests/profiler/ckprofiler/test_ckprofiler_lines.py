"""The positional form prints ckProfiler's lines, in their form and order."""

import re

import pytest

from support import PLUGINS, by_instance, ckprof

# NDIM, G N K C, then filter, input, stride, dilation, left pad and right pad.
SHAPE = "2  2 3 5 4  3 2  9 8  2 1  1 1  1 0  1 0"
TINY = "1  1 1 1 1  2  5  1  1  0  0"
DESCRIPTORS = {
    "input": "dim 5, lengths {2, 3, 4, 9, 8}, strides {4, 576, 1, 64, 8}",
    "weight": "dim 5, lengths {2, 5, 4, 3, 2}, strides {120, 24, 1, 8, 4}",
    "output": "dim 5, lengths {2, 3, 5, 5, 7}, strides {5, 350, 1, 70, 10}",
}
PERF = re.compile(r"Perf: (?P<ms>.{10,11}) ms, (\S+) TFlops, (\S+) GB/s, (?P<name>\S+)")


def positional(words, *options):
    return ckprof(*words.split(), "--device", "cpu", "--cache", "hot", *options)


@pytest.fixture(scope="module")
def classic(tmp_path_factory):
    path = tmp_path_factory.mktemp("classic") / "all.csv"
    run = positional(f"grouped_conv_fwd 1 1 0 1 2 0 1 {SHAPE}", "--csv", path)
    assert run.code == 0, run.stderr
    assert "\x1b" not in run.stdout
    return run.stdout.splitlines(), by_instance(path)


def test_the_classic_lines_come_in_ckprofilers_order(classic):
    lines, rows = classic
    assert lines[:3] == [f"{label}: {text} " for label, text in DESCRIPTORS.items()]
    found = int(re.fullmatch(r"ckProfiler found (\d+) instances", lines[3])[1])
    each, rest = lines[4 : 4 + found], lines[4 + found :]
    timed = [PERF.fullmatch(line) for line in each if line.startswith("Perf")]
    assert [perf["name"] for perf in timed] == list(rows)
    declined = [line for line in each if re.fullmatch(r"\S+ does not support this problem", line)]
    assert len(declined) == found - len(timed) > 0

    best = min(timed, key=lambda perf: float(perf["ms"]))
    assert rest[:6] == [
        f"valids: {len(timed)}",
        "Best configuration parameters:",
        f"name: {best['name']} (instance {timed.index(best)})",
        f"avg_time: {best['ms'].strip()}",
        f"tflops: {best[2]}",
        f"GB/s: {best[3]}",
    ]
    assert any(line.startswith("vendor: ") for line in rest[6:])


def test_a_perf_line_is_in_milliseconds_by_ckprofilers_formulas(classic):
    lines, rows = classic
    flops = 2 * 2 * 3 * 5 * 4 * (5 * 7) * (3 * 2)
    size = 2 * (2 * 3 * 4 * 9 * 8 + 2 * 5 * 4 * 3 * 2 + 2 * 3 * 5 * 5 * 7)
    perfs = list(filter(None, map(PERF.fullmatch, lines)))
    assert perfs
    for perf in perfs:
        ms, tflops, gb_s = map(float, perf.groups()[:3])
        assert perf["ms"] == f"{ms:10g}"
        assert ms == pytest.approx(float(rows[perf["name"]]["time_us"]) / 1e3, rel=1e-3)
        assert (tflops, gb_s) == pytest.approx((flops / 1e9 / ms, size / 1e6 / ms), rel=1e-4)


def test_the_tile_lines_have_no_rates_and_a_wrong_instance_has_no_perf_line():
    run = positional(
        f"grouped_conv_fwd_tile 1 1 0 1 2 0 1 {SHAPE}",
        *("--plugin", PLUGINS / "faulty.py", "--exclude", "[!cs]*", "--no-vendor"),
    )
    assert run.code == 1
    lines = run.stdout.splitlines()
    assert lines[:3] == list(DESCRIPTORS.values())
    end = lines.index("Best configuration parameters:")
    perfs = [re.fullmatch(r"Perf: (.{10,11}) ms, (\S+)", line) for line in lines[3:end]]
    others = [line for line, perf in zip(lines[3:end], perfs, strict=True) if not perf]
    assert others and all(re.fullmatch(r"\[Not supported\] \S+", line) for line in others)
    times = {perf[2]: perf[1].strip() for perf in filter(None, perfs)}
    best = min(times, key=lambda name: float(times[name]))
    assert lines[end + 1 : end + 3] == [f"name: {best}", f"avg_time: {times[best]}"]
    assert "sound" in times and "skips_one_element" not in times
    assert "wrong: skips_one_element" in run.stderr


def test_list_instances_gives_the_indices_that_instance_takes(classic):
    _, rows = classic
    words = f"grouped_conv_fwd 1 1 0 0 2 0 0 {SHAPE}"
    listing = positional(words, "--list-instances").stdout.splitlines()
    assert listing[4:6] == ["", "Valid instances for this problem:"]
    indexed = [line for line in listing if line.startswith("[")]
    assert indexed == [f"[{index}] {name}" for index, name in enumerate(rows)]
    assert listing[-2:] == ["", f"Total: {len(rows)} valid instances"]

    run = positional(words, "--instance", "1")
    assert run.code == 0
    assert "does not support" not in run.stdout and "inf" not in run.stdout
    assert "verified" not in run.stdout
    (perf,) = filter(None, map(PERF.fullmatch, run.stdout.splitlines()))
    assert (perf["name"], float(perf["ms"])) == (list(rows)[1], 0)
    assert f"grouped_conv_fwd_instance (1/{len(rows)}): Passed" in run.stdout.splitlines()


def logged(init, *options):
    run = positional(f"grouped_conv_fwd 0 1 0 1 {init} 1 0 {TINY}", "--instance", "0", *options)
    assert run.code == 0, run.stderr
    labels = ("input : ", "weight: ", "host_output  : ", "device_output: ")
    pattern = "\n".join(rf"{label}([-0-9.,e]+)" for label in labels)
    return [list(map(float, text.split(","))) for text in re.search(pattern, run.stdout).groups()]


def test_log_prints_the_data_that_init_and_the_seed_choose():
    x, w, host, device = logged(1)
    assert len(x) == 5 and all(value == round(value) for value in x + w)
    assert host == device == [x[at] * w[0] + x[at + 1] * w[1] for at in range(4)]
    assert logged(1, "--seed", "5")[0] != x


def test_instances_after_three_numbers_prints_one_name_a_line(classic):
    lines, _ = classic
    run = positional("grouped_conv_fwd 1 1 2 --instances")
    names = run.stdout.splitlines()
    assert run.code == 0 and f"ckProfiler found {len(names)} instances" in lines
    assert all("-fwd-2d-NHWGC-fp16" in name for name in names)


@pytest.mark.parametrize(
    ("words", "column", "value"),
    [
        (
            "conv_fwd_bias_relu_add 1 1 1 1 1 2 0 0 2 3 4 2 2 5 5 1 1 1 1 0 0 0 0",
            "fused",
            "bias_relu_add",
        ),
        (f"grouped_conv_bwd_data 1 1 1 2 0 0 {SHAPE}", "split_k", "1"),
    ],
)
def test_older_commands_run_and_are_verified(tmp_path, words, column, value):
    run = positional(words, "--csv", tmp_path / "all.csv")
    assert run.code == 0, run.stderr
    rows = by_instance(tmp_path / "all.csv").values()
    assert {(row["status"], row[column]) for row in rows} == {("ok", value)}
