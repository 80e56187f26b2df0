import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from made_up import CONDITIONS, as_csv, contest, invoke, problem, saved, unsupported
from markdown_it import MarkdownIt

from support import ckprof

A, B, C = problem("first"), problem("second", K=128), problem("third", K=256)
USUAL = {"gemm-a": 100, "wavelet-b": 102}
STEADY = contest(B, USUAL)


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(old, new, *options):
        saved(tmp_path / "old.csv", old)
        saved(tmp_path / "new.csv", new)
        return invoke("compare", "old.csv", "new.csv", *options)

    return run


def verdicts(run):
    """The table, in its order: the first cell of each line and the last."""
    return re.findall(r"^(\S.*?)  .*%\s+(faster|same|slower.*?)\s*$", run.stdout, re.MULTILINE)


def listed(run, heading):
    (block,) = (block for block in run.stdout.split("\n\n") if block.startswith(heading))
    return [line.strip() for line in block.splitlines()[1:]]


def with_setting(old, new):
    return {"settings": CONDITIONS["settings"].replace(old, new)}


@pytest.mark.parametrize(
    ("old", "new", "options", "verdict"),
    [
        (100, 105, (), "same"),
        (100, 105.1, (), "slower"),
        (10, 10.7, (), "slower"),
        (10, 10.7, ("--by", "instance"), "same"),
        (10, 10.9, ("--by", "instance"), "slower"),
        (100, 95, (), "same"),
        (100, 94.9, (), "faster"),
        (100, 103, ("--threshold", "2"), "slower"),
        (100, 109, ("--threshold", "10%"), "same"),
        ({"time_us": 100, "noise_pct": 4}, 110, (), "same"),
        (100, {"time_us": 110, "noise_pct": 4}, (), "same"),
        (100, {"time_us": 113, "noise_pct": 4}, (), "slower"),
        (100, {"time_us": 125, "noise_pct": 500}, (), "same"),
        (100, {"time_us": 125.1, "noise_pct": 500}, (), "slower"),
        ({"time_us": 100, "noise_pct": 500}, 1000, ("--relative",), "slower"),
        (100, {"time_us": 125, "throttled": True}, (), "slower (throttled)"),
        (100, {"time_us": 125.1, "throttled": True}, (), "slower"),
        (100, {"time_us": 1000, "throttled": True}, ("--by", "instance"), "slower"),
        (1, 1.3, ("--by", "instance"), "slower"),
        (100, 140, ("--threshold", "50"), "same"),
        (100, {"time_us": 151, "throttled": True}, ("--threshold", "50"), "slower"),
        (
            {"time_us": 6, "noise_pct": 0},
            {"time_us": 6.064, "noise_pct": 0},
            ("--threshold=0",),
            "same",
        ),
    ],
)
def test_a_change_must_pass_both_the_threshold_and_the_noise(compare, old, new, options, verdict):
    run = compare(contest(A, {"gemm": old}), contest(A, {"gemm": new}), *options)
    assert set(verdicts(run)) == {("first", verdict)}
    assert run.code == (verdict == "slower")


def test_the_worst_comes_first_and_the_totals_follow(compare):
    old = [row for each in (A, B, C) for row in contest(each, USUAL)]
    new = contest(A, {"gemm-a": 100, "wavelet-b": 25}) + STEADY + contest(C, {"gemm-a": 200})
    run = compare(old, new)
    assert verdicts(run) == [("third", "slower"), ("second", "same"), ("first", "faster")]
    assert listed(run, "Changed winners") == ["first: gemm-a -> wavelet-b"]
    assert run.stdout.splitlines()[-3:] == [
        "3 problems: 1 faster, 1 slower, 1 the same (threshold 5%)",
        "speed-up of NEW over OLD: geometric mean 1.260; NEW wins 1, OLD wins 1",
        "FAIL: 1 slower",
    ]


def test_problems_match_by_size_and_signature_not_by_name_or_order(compare):
    half = problem("first", dtype="fp16")
    old = contest(A, USUAL) + contest(half, {"gemm-a": 50})
    new = contest(problem("x", dtype="fp16", count=3), {"gemm-a": 60}) + contest(
        problem("x"), USUAL
    )
    assert verdicts(compare(old, new)) == [("x fp16", "slower"), ("x bf16", "same")]


@pytest.mark.parametrize("by", ["problem", "instance"])
@pytest.mark.parametrize(
    ("new", "heading", "line"),
    [
        ([], "Missing", f"first: {A.shape_text}"),
        (unsupported(A), "Problems that lost", "first: unsupported: K is odd"),
        (contest(A, {"gemm-a": "no_memory"}), "Problems that lost", "first: 1 no_memory"),
        (contest(A, USUAL | {"wavelet-b": "wrong"}), "Newly wrong", "wavelet-b on first: wrong"),
        (contest(A, USUAL | {"added": "crashed"}), "Newly wrong", "added on first: crashed"),
        (contest(A, USUAL) + contest(C, {"k": "timeout"}), "Newly wrong", "k on third: timeout"),
    ],
)
def test_what_fails_without_a_slowdown(compare, by, new, heading, line):
    run = compare(contest(A, USUAL) + STEADY, new + STEADY, "--by", by)
    assert (run.code, listed(run, heading)[0]) == (1, line)
    assert run.stdout.splitlines()[-1].startswith("FAIL: 1 ")


@pytest.mark.parametrize("by", ["problem", "instance"])
@pytest.mark.parametrize(
    ("old", "new", "heading", "line"),
    [
        (unsupported(A), contest(A, USUAL), "Problems that gained", "was unsupported: K is odd"),
        (contest(A, USUAL), contest(A, {"gemm-a": 100}), "Removed", "wavelet-b: from 1 problem"),
        (
            contest(A, {"k": 100}),
            contest(A, {"k": 115}, throttled=True),
            "Timed while",
            "first: in NEW; its slowdown is not failed",
        ),
        (contest(A, {"k": 100}, throttled=True), contest(A, {"k": 100}), "Timed while", "in OLD"),
        (
            contest(A, {"k": "wrong", "m": 9}),
            contest(A, {"k": "crashed", "m": 9}),
            "Still",
            "k on first: crashed",
        ),
        (contest(A, {"k": "wrong"}), contest(A, {"k": 9}), "No longer", "k on first: was wrong"),
        (unsupported(A), unsupported(A), "Unsupported in both", "first: K is odd"),
        (
            contest(A, USUAL),
            contest(A, USUAL | {"wavelet-b": "no_memory"}),
            "Newly out of memory",
            "wavelet-b on first: no_memory",
        ),
        (
            contest(A, USUAL),
            contest(A, USUAL, versions="ckprof=0.1.0 torch=2.12.0 cudnn=91900"),
            "Changed versions",
            "torch: 2.11.0 -> 2.11.0 and 2.12.0",
        ),
    ],
)
def test_what_is_listed_and_does_not_fail(compare, by, old, new, heading, line):
    run = compare(old + STEADY, new + STEADY, "--by", by)
    (only,) = listed(run, heading)
    assert run.code == 0 and only.endswith(line)


def test_a_throttled_baseline_does_not_excuse_a_slowdown(compare):
    assert compare(contest(A, {"k": 100}, throttled=True), contest(A, {"k": 115})).code == 1


def test_only_by_instance_sees_a_slower_winner_behind_a_close_second(compare):
    old, new = contest(A, USUAL), contest(A, USUAL | {"gemm-a": 110})
    assert compare(old, new).code == 0
    run = compare(old, new, "--by", "instance")
    assert run.code == 1
    assert re.search(r"first +gemm-a +100.00 +110.00 +\+10.0% +5.3% +slower", run.stdout)


def look(time_us, **more):
    return {"time_us": time_us, "samples": 3, **more}


def test_by_instance_fails_a_first_look_only_past_the_ceiling(compare):
    old = contest(A, USUAL | {"loser": look(200)})
    new = contest(A, {"gemm-a": 100, "wavelet-b": look(120), "loser": look(250)})
    run = compare(old, new, "--by", "instance")
    assert (run.code, set(verdicts(run))) == (0, {("first", "same")})
    assert listed(run, "Slower at a first look") == ["wavelet-b on first: +17.6%"]
    new = contest(A, {"gemm-a": 100, "wavelet-b": look(130), "loser": look(251, throttled=True)})
    run = compare(old, new, "--by", "instance")
    assert run.code == 1 and run.stdout.endswith("FAIL: 2 slower instances\n")
    assert re.search(r"first +loser +200.00 +251.00 +\+25.5% +25.0% +slower", run.stdout)


@pytest.mark.parametrize("by", ["problem", "instance"])
@pytest.mark.parametrize(
    "new",
    [
        {"gemm-x": 300, "wavelet-y": 306, "direct-z": 330},
        {"direct-c": 110},
        {"gemm-a": "no_memory", "wavelet-b": "no_memory", "direct-c": 110},
        {"gemm-a": look(120), "wavelet-b": look(120), "direct-c": 110},
    ],
    ids=["renamed", "removed", "out of memory", "out of the final"],
)
def test_a_slower_best_time_fails_whatever_became_of_the_instances(compare, by, new):
    old = contest(A, USUAL | {"direct-c": 110})
    run = compare(old + STEADY, contest(A, new) + STEADY, "--by", by)
    assert run.code == 1 and run.stdout.splitlines()[-1].startswith("FAIL: 1 slower")
    assert "2 problems: 0 faster, 1 slower, 1 the same" in run.stdout


def test_by_instance_follows_a_renamed_instance_that_never_wins(compare):
    old = contest(A, USUAL | {"mine-v1": 200, "mine-other": 900})

    def judged(outcomes):
        return compare(old, contest(A, USUAL | outcomes | {"mine-other": 900}), "--by", "instance")

    assert judged({}).code == judged({"mine-v2": 201}).code == 0
    assert judged({"mine-v1": 200, "mine-added": 600}).code == 0
    run = judged({"mine-v2": 600})
    assert run.code == 1 and re.search(r"mine-v1 -> mine-v2 .* slower", run.stdout)


def whole(status):
    return [replace(row, status=status, reason="why") for row in unsupported(A)]


@pytest.mark.parametrize("by", ["problem", "instance"])
@pytest.mark.parametrize(
    ("old", "new", "options", "cause"),
    [
        ([], contest(A, USUAL), (), "OLD lacks it"),
        (whole("no_memory"), whole("no_memory"), (), "it has no winner in either run (no_memory"),
        (contest(A, {"k": "wrong"}), contest(A, {"k": "wrong"}), (), "it has no winner in either"),
        (whole("crashed"), contest(A, USUAL), (), "no instance ran on it in OLD (crashed: why)"),
        (contest(A, {"k": "no_memory"}), contest(A, USUAL), (), "it has no time in OLD (1 no_m"),
        (contest(A, {"k": "ok"}), contest(A, {"k": 9}), (), "it has no time in OLD"),
        (
            contest(A, USUAL, vendor_us=None, vendor_note="wrong: why"),
            contest(A, {"k": 1000}),
            ("--relative",),
            "the vendor library has no time for it in OLD (wrong: why)",
        ),
    ],
)
def test_a_problem_that_cannot_be_judged_is_no_pass(
    compare, tmp_path, by, old, new, options, cause
):
    runs = (old + STEADY, new + STEADY, "--by", by, "--junit", "out.xml", *options)
    run = compare(*runs)
    assert run.code == 2 and f"1 problem could not be judged, first first: {cause}" in run.stderr
    assert run.stdout.endswith("NOT JUDGED: 1 problem\n") and "PASS" not in run.stdout
    assert 'failures="1"' in (tmp_path / "out.xml").read_text()
    allowed = compare(*runs, "--allow-unjudged")
    assert allowed.code == 0 and allowed.stdout.endswith("PASS: no regression on 1 of 2 problems\n")
    assert 'failures="0"' in (tmp_path / "out.xml").read_text()


@pytest.mark.parametrize("rows", [unsupported(A), whole("no_memory")])
def test_nothing_passes_if_no_problem_was_judged(compare, tmp_path, rows):
    run = compare(rows, rows, "--allow-unjudged", "--junit", "out.xml")
    assert run.code == 2 and "no problem could be judged" in run.stderr
    assert 'failures="1"' in (tmp_path / "out.xml").read_text()


@pytest.mark.parametrize("command", ["compare old.csv new.csv --junit", "report old.csv -o"])
def test_results_under_any_name_are_not_written_over(compare, tmp_path, command):
    compare(STEADY, STEADY)
    path = saved(tmp_path / "run.csv.old", STEADY)
    run = invoke(*command.split(), path)
    assert run.code == 2 and "would be lost" in run.stderr and path.read_text() == as_csv(STEADY)


def test_a_split_tells_rows_apart_only_where_several_were_run(compare):
    def splits(times):
        return [row for k, t in times.items() for row in contest(A, {"k": t}, split_k=k)]

    assert compare(splits({2: 100}), splits({4: 150}), "--by", "instance").code == 1
    run = compare(splits({1: 100, 2: 200}), splits({2: 250, 1: 100}), "--by", "instance")
    assert re.search(
        r"k split_k=2 .* slower\n.*best time .* same\n.*k split_k=1 .* same", run.stdout
    )


@pytest.mark.parametrize(
    ("new", "options", "cause"),
    [
        (
            contest(A, USUAL, device="Card B"),
            (),
            "Card A in old.csv, Card B in new.csv; --relative",
        ),
        (contest(A, USUAL, cache="hot"), (), "different cache modes: cold in old.csv, hot"),
        (contest(A, USUAL, cache="hot"), ("--relative",), "different cache modes"),
        (contest(A, USUAL, **with_setting("random", "zeros")), (), "different timing data"),
        (contest(A, {"k": "ok"}, **with_setting("time=1", "time=0")), (), "not timed in new.csv"),
        (contest(B, USUAL), (), "no problem in common"),
        ([], (), "new.csv has no rows"),
        (contest(A, USUAL) + contest(A, {"gemm-a": 7}), (), "two different rows for gemm-a"),
        (contest(A, USUAL, vendor_us=None), ("--relative",), "new.csv has none"),
        (contest(A, USUAL, vendor_us=None), ("--relative", "--allow-unjudged"), "has none"),
        (contest(A, USUAL), ("--threshold", "nan"), "--threshold must be a percentage"),
        (contest(A, USUAL), ("--threshold", "-1"), "--threshold must be a percentage"),
        (contest(A, USUAL), ("--old", "tile"), "a slice is COLUMN=VALUE"),
        (contest(A, USUAL), ("--old", "poool=tile"), "unknown column 'poool'"),
        (contest(A, USUAL), ("--new", "pool=classic"), "pool is 'tile'"),
        (contest(A, USUAL), ("--junit", "./old.csv"), "is an input"),
        (contest(A, USUAL), ("--junit", "nowhere/x.xml"), "cannot write nowhere/x.xml"),
        (contest(A, USUAL), ("--junit", "-", "--markdown"), "cannot both have stdout"),
        (contest(A, USUAL), ("old.csv",), "give OLD.csv and NEW.csv"),
    ],
)
def test_a_refusal_names_its_cause(compare, new, options, cause):
    run = compare(contest(A, USUAL), new, *options)
    assert (run.code, run.stdout) == (2, "")
    assert cause in run.stderr


def test_relative_compares_speed_ups_across_devices(compare):
    other = {"device": "Card B", "vendor_us": 240}
    old = contest(A, {"k": 100}) + contest(B, {"k": 100}) + contest(C, {"k": 100})
    new = contest(A, {"k": 200}, **other) + contest(B, {"k": 220}, **other)
    new += contest(C, {"k": 900}, device="Card B", vendor_us=None)
    run = compare(old, new, "--relative")
    assert (run.code, verdicts(run)) == (1, [("second", "slower"), ("first", "same")])
    assert listed(run, "Problems that could not") == [
        "third: the vendor library has no time for it in NEW"
    ]
    assert run.stderr == ""
    new = [replace(row, versions=row.versions.replace("91900", "92000")) for row in new]
    assert "library differs (cudnn 91900 -> 92000)" in compare(old, new, "--relative").stderr


def test_an_unverified_run_gets_a_warning(compare):
    run = compare(contest(A, USUAL), contest(A, USUAL, status="unverified"))
    assert run.code == 0 and "new.csv was not verified" in run.stderr


def test_runs_with_other_waivers_are_not_taken_as_equal(compare):
    def waiving(checks):
        return contest(A, USUAL, waived=checks, **with_setting("seed=0", f"seed=0 waive={checks}"))

    for old in (contest(A, USUAL), waiving("real")):
        run = compare(old, waiving("real,timed"), "--allow-unjudged")
        assert run.code == 2 and "timed and old.csv does not" in run.stderr
    same = compare(waiving("real"), waiving("real"), "--markdown")
    assert same.code == 0 and "new.csv was verified without real" in same.stdout
    stricter = compare(waiving("real"), contest(A, USUAL))
    assert stricter.code == 0 and "old.csv was verified without real" in stricter.stderr
    assert listed(stricter, "Changed settings") == ["waive: real -> none"]


def test_runs_that_were_not_timed_are_judged_by_their_statuses(compare):
    untimed = with_setting("time=1", "time=0")
    old = contest(A, {"k": "ok", "m": "ok"}, **untimed)
    assert compare(old, old).code == 0
    bare = [replace(row, vendor_us=None) for row in old]
    assert compare(bare, bare, "--relative").code == 2
    assert compare(old, contest(A, {"k": "ok", "m": "wrong"}, **untimed)).code == 1


def test_slices_of_one_run_answer_tile_against_classic(tmp_path):
    classic = {"time_us": 200, "pool": "classic", "samples": 3}
    rows = contest(A, USUAL | {"slow": classic | {"time_us": 900}, "plain": classic})
    path = saved(tmp_path / "sweep.csv", rows)
    run = invoke("compare", path, "--old", "Pool=CLASSIC", "--new", "pool!=classic")
    assert run.code == 0 and "geometric mean 2.000; NEW wins 1, OLD wins 0" in run.stdout
    assert "rest on a first look" in run.stderr
    run = invoke("compare", path, "--old", "best=1", "--new", "pool=tile", "--new", "family!=gemm")
    assert listed(run, "Changed winners") == ["first: gemm-a -> wavelet-b"]
    assert invoke("compare", path, "--old", "pool=classic").code == 2


def test_an_instance_of_both_pools_is_in_both_slices():
    shared = "gemm-fwd-2d-NHWGC-bf16-64x64x32-s2"
    rows = contest(A, {shared: 100, "gemm-a": 120}, pool="classic", settings="pool=classic,tile")
    slices = ("--old", "pool=classic", "--new", "pool=tile")
    assert verdicts(invoke("compare", "-", *slices, stdin=as_csv(rows))) == [("first", "same")]


def test_slices_can_compare_two_layouts_of_a_problem():
    rows = contest(A, {"k": 100}) + contest(problem("first", layout="NCHW"), {"k": 200})
    slices = ("--old", "layout=NHWC", "--new", "layout=NCHW")
    assert verdicts(invoke("compare", "-", *slices, stdin=as_csv(rows))) == [("first", "slower")]


def test_a_junit_parser_sees_each_verdict(compare, tmp_path):
    junitparser = pytest.importorskip("junitparser")
    gone, added = problem("gone", C=8), problem("<added>", C=16)
    old = [row for each in (A, B, C, gone) for row in contest(each, USUAL)]
    new = contest(A, {"gemm-a": 150}) + STEADY + contest(C, USUAL | {"wavelet-b": "wrong"})
    run = compare(old, new + contest(added, USUAL), "--junit", "out.xml")
    (suite,) = junitparser.JUnitXml.fromfile(str(tmp_path / "out.xml"))
    outcomes = {
        (case.classname.split(":")[0], case.name): [r.type or "skipped" for r in case.result]
        for case in suite
    }
    assert outcomes == {
        ("first", "best time"): ["slower"],
        ("second", "best time"): [],
        ("third", "best time"): [],
        ("third", "wavelet-b"): ["broken"],
        ("gone", "best time"): ["missing"],
        ("<added>", "best time"): ["unjudged"],
    }
    assert (run.code, suite.tests, suite.failures) == (1, 6, 4)
    piped = compare(old, old, "--junit", "-")
    assert junitparser.JUnitXml.fromstring(piped.stdout.encode()).failures == 0


class Rendered(HTMLParser):
    """The tags of rendered Markdown, and the text of each piece of code."""

    def __init__(self, markdown):
        super().__init__()
        self.tags, self.code, self.inside = [], [], False
        self.feed(MarkdownIt().enable(["table", "strikethrough"]).render(markdown))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.inside = tag == "code"

    def handle_endtag(self, tag):
        self.inside = False

    def handle_data(self, data):
        self.code += [data] * self.inside


@pytest.mark.parametrize(
    "name", ["<script>x</script>", "a|b", "`*x*` \\", "[x](y) ![i](j) @team #1 ~~s~~ &amp;", "卷积"]
)
def test_markdown_keeps_names_as_text(compare, name):
    def rendered(name):
        new = contest(
            problem(name), {"k": 150, "m": {"status": "wrong", "reason": name}}, label=name
        )
        run = compare(contest(problem(name), {"k": 100}), new, "--markdown")
        assert run.code == 1 and run.stdout.startswith("### ckprof: FAIL: 1 slower; 1 newly wrong")
        return Rendered(run.stdout)

    plain, odd = rendered("plain"), rendered(name)
    assert odd.tags == plain.tags and "table" in odd.tags
    assert odd.code == [text.replace("plain", name) for text in plain.code]


def test_markdown_of_a_large_sweep_fits_in_a_comment(compare):
    problems = [problem("layer" * 30 + str(k), K=k) for k in range(1, 401)]
    old = [row for each in problems for row in contest(each, {"was": 100})]
    new = [row for each in problems for row in contest(each, {"now": 100 + each.K / 40})]
    text = compare(old, new, "--markdown").stdout
    assert len(text) < 65_536 and "FAIL: 200 slower" in text and "layer400`" in text
    assert "and 100 more" in text


def test_the_terminal_does_not_obey_a_name(compare):
    rows = contest(problem("\x1b[2J[red]x"), USUAL, label="\x1b[2J")
    run = compare(rows + STEADY, rows + contest(problem("\x1b[2J", K=1), USUAL))
    assert run.stdout.count("\\x1b[2J") == 4 and "[red]x" in run.stdout


def test_a_name_that_the_locale_cannot_spell_is_escaped(tmp_path):
    path = saved(tmp_path / "run.csv", contest(problem("卷"), USUAL))
    run = ckprof("compare", path, path, env={"PYTHONIOENCODING": "ascii"})
    assert run.code == 0 and "\\u5377" in run.stdout


def test_comparing_imports_nothing_heavy(tmp_path):
    path = saved(tmp_path / "run.csv", STEADY)
    run = ckprof("compare", path, path, env={"PYTHONPROFILEIMPORTTIME": 1})
    imported = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert run.code == 0 and "click" in imported
    assert not imported & {"torch", "triton", "pandas", "matplotlib", "jinja2"}
