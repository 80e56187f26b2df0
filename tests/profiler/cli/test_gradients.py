"""The backward operations as a user runs them, and the verifier on their long sums."""

import re
import shlex
from dataclasses import dataclass, replace

import pytest
import torch

from ckprof.instances import Instance
from ckprof.ops import Problem
from support import PLUGINS, ckprof, csv_rows
from verifying import failures

SHAPE = "2 2 2 8 4 3 3 9 9 2 2 1 1 1 1 1 1"
TEXT = "G=2 N=2 C=4 K=8 input=9x9 filter=3 stride=2 pad=1"
CPU = ("--device", "cpu", "--no-vendor")
NUMBER = r"[0-9.e+-]+"


def positional(operation, types, split, *options):
    return ckprof(operation, *f"{types} 1 2 0 1 {SHAPE} {split}".split(), *CPU, *options)


def test_the_data_gradient_sweeps_its_factors_on_minus_one():
    run = positional("grouped_conv_bwd_data", "2 1", -1)
    lines = run.stdout.splitlines()
    assert run.code == 0, run.stderr
    assert [line.split(":")[0] for line in lines[:3]] == ["out", "wei", "in"]
    assert lines[3] == "found 4 instances"
    perf = rf"Perf: +{NUMBER} ms, {NUMBER} TFlops, {NUMBER} GB/s, cpu_taps-bwd_data\S+bf16, SplitK"
    assert re.findall(perf + r" (\d+)\n", run.stdout) == ["1", "2", "4", "8"]
    assert re.search(rf"^GB/s: {NUMBER}, SplitK \d$", run.stdout, re.MULTILINE)


def test_the_weight_gradient_has_its_own_numbers_and_chooses_on_minus_one():
    run = positional("grouped_conv_bwd_weight", "2 4", -1)
    assert run.code == 0, run.stderr
    name = "cpu_taps-bwd_weight-2d-NGCHW_GKCYX-bf16_fp32weight"
    assert f"{name}, SplitK 1 (best occupancy)\n" in run.stdout
    assert run.stdout.count("Perf:") == 2


def test_a_tile_operation_prints_its_own_lines():
    run = positional("grouped_conv_bwd_weight_tile", "5 2", 3)
    assert "input_right_pads: 1, 1}\nSplit-K: 3\n" in run.stdout
    assert re.search(rf"\[Valid\] Perf: +{NUMBER} ms, cpu_taps\S+, SplitK 3\n", run.stdout)
    assert re.search(r"\[Not supported\] cpu_pointwise\S+, SplitK 3\n", run.stdout)
    best = rf"\n\nBest configuration parameters:\n\tname: \S+\n\tavg_time: {NUMBER}, SplitK 3\n"
    assert re.search(best, run.stdout)


def test_the_index_counts_each_instance_and_factor():
    listing = positional("grouped_conv_bwd_data", "2 1", "all", "--list-instances").stdout
    (line,) = [line for line in listing.splitlines() if line.startswith("[5]")]
    assert re.fullmatch(r"\[5\] cpu_taps\S+ \(SplitK=2\)", line)
    run = positional("grouped_conv_bwd_data", "2 1", "all", "--instance", 5, "--csv", "-")
    assert [(row["family"], row["split_k"]) for row in csv_rows(run.stdout)] == [("cpu_taps", "2")]


def test_each_factor_is_a_row_that_resumes_and_that_its_command_repeats(tmp_path):
    path = tmp_path / "out.csv"
    sweep = ("sweep", "--shape", TEXT, "--direction", "all", "--split-k", "all", "--csv", path)
    assert ckprof(*sweep, "--family", "cpu_taps", *CPU).code == 0
    whole = [(row["direction"], row["split_k"]) for row in csv_rows(path.read_text())]
    assert whole == [
        ("fwd", "1"),
        *(("bwd_data", str(2**n)) for n in range(4)),
        *(("bwd_weight", str(2**n)) for n in range(6)),
    ]
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    assert ckprof(*sweep, "--family", "cpu_taps", *CPU, "--resume").code == 0
    rows = csv_rows(path.read_text())
    assert [(row["direction"], row["split_k"]) for row in rows] == whole
    assert sum(row["best"] == "1" for row in rows) == 3
    (again,) = csv_rows(ckprof(*shlex.split(rows[-1]["command"])[1:], "--csv", "-").stdout)
    assert (again["instance"], again["split_k"]) == (rows[-1]["instance"], "32")


def test_a_plugin_splits_within_the_workspace_or_its_row_says_what_it_got_wrong():
    run = ckprof(
        *("grouped_conv_bwd_weight", "--shape", "N=8 C=2 K=2 input=5 filter=1", *CPU),
        *("--plugin", PLUGINS / "splitting.py", "--family", "plugin", "--search", "full"),
        *("--split-k", "all", "--max-workspace", 300, "--csv", "-"),
    )
    *sound, forgets, zero = csv_rows(run.stdout)
    found = [(row["status"], row["split_k"], row["workspace_bytes"]) for row in sound]
    assert found == [("ok", "3", "300"), ("ok", "1", "100"), ("ok", "2", "200")]
    assert forgets["status"] == "crashed" and "does not split" in forgets["reason"]
    assert zero["status"] == "crashed" and "positive Splitting" in zero["reason"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("grouped_conv_fwd", "--shape", TEXT, "--split-k", 2), "every problem here is forward"),
        (("grouped_conv_bwd_data", "--shape", TEXT, "--split-k", 0), "auto or all"),
        (("grouped_conv_bwd_data", "--shape", TEXT, "--fuse", "clamp"), "cannot fuse clamp"),
        (f"grouped_conv_bwd_weight 5 2 1 2 0 1 {SHAPE}".split(), "too few numbers"),
        (f"grouped_conv_bwd_weight 5 0 1 2 0 1 {SHAPE} 1".split(), "unknown layout 0"),
        (f"grouped_conv_bwd_weight 5 2 1 2 0 1 {SHAPE} 2 --split-k 4".split(), "contradicts"),
    ],
)
def test_bad_input_names_its_cause(words, cause):
    run = ckprof(*words)
    assert run.code == 2 and cause in run.stderr and "Traceback" not in run.stderr


@dataclass(frozen=True)
class Summing(Instance):
    """The weight gradient of one image in one dimension, added up in 64 parts."""

    name: str = "sound"

    def why_not(self, problem, target):
        return None

    def prepare(self, problem, x, w, y, *, extras=(), workspace=None):
        def launch():
            total = torch.zeros(w.shape[1:], device=w.device)
            for part, outputs in enumerate(y[0, 0].tensor_split(64, dim=1)):
                size, longer = divmod(problem.pixels, 64)
                start, outputs = part * size + min(part, longer), outputs.float()
                if self.name == "drops_1_percent":
                    outputs[:, -start % 100 :: 100] = 0
                if self.name == "drops_the_last_term" and part == 63:
                    outputs[:, -1] = 0
                inputs = x[0, 0, :, start : start + outputs.shape[1] + problem.taps - 1].float()
                taps = inputs.unfold(1, outputs.shape[1], 1).unbind(1)
                total += torch.stack([outputs @ tap.T for tap in taps], -1)
                if self.name == "adds_in_bf16":
                    total = total.bfloat16().float()
            w.copy_(total * (self.name != "returns_zeros"))

        return launch


@pytest.mark.parametrize(
    ("terms", "channels", "device"),
    [(10**3, 4, "cpu"), (10**5, 4, "cpu"), pytest.param(10**8, 1, "cuda", marks=pytest.mark.gpu)],
)
def test_the_verifier_sees_lost_terms_and_precision_at_any_length(terms, channels, device):
    problem = Problem(N=1, C=channels, K=channels, input=(terms + 7,), filter=8)
    faults = {"returns_zeros", "drops_1_percent", "adds_in_bf16"}
    instances = [Summing(), *map(Summing, faults)]
    assert set(failures(replace(problem, direction="bwd_weight"), device, instances)) == faults


def test_the_verifier_sees_the_last_term_of_a_sum_too_long_to_cover():
    problem = Problem(N=1, C=1, K=1, input=(10**6,), filter=2, direction="bwd_weight")
    instances = [Summing(), Summing("drops_the_last_term")]
    assert set(failures(problem, "cpu", instances)) == {"drops_the_last_term"}


class Unsteady(Summing):
    """Its sums are within the bound, but a last bit depends on the launch."""

    deterministic = True

    def prepare(self, problem, x, w, y, *, extras=(), workspace=None):
        sound, launches = super().prepare(problem, x, w, y), []

        def launch():
            sound()
            launches.append(None)
            w.copy_(w.where(w == w.round(), w * (1 + 2e-7 * len(launches))))

        return launch


def test_a_false_claim_to_be_deterministic_is_wrong():
    problem = Problem(N=1, C=2, K=2, input=(200,), filter=2, dtype="fp32", direction="bwd_weight")
    assert "claims to be deterministic" in failures(problem, "cpu", [Unsteady("u")])["u"]
