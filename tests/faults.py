"""The deliberately faulty instances of plugins/faulty.py, and how to put them to the verifier."""

from support import PLUGINS, ckprof, csv_rows

# Each instance, and what the reason in its row must say.
FAULTS = {
    "drops_a_border_tap": "elements differ",
    "drops_one_channel_of_one_tap": "exact pass",
    "skips_one_element": "exact pass: 1 of",
    "writes_nan": "y[0, 0, 0, 0, 0] is nan",
    "writes_past_the_output": "wrote past the end of the output y",
    "writes_before_the_output": "wrote before the start of the output y",
    "modifies_x": "modified the input x",
    "modifies_w": "modified the input w",
    "accumulates": "is nan",
    "multiplies_in_tf32": "real pass",
    "sums_in_bf16": "real pass",
    "works_only_once": "is nan",
    "keeps_its_weights": "elements differ",
    "keeps_weights_by_version": "elements differ",
    "stops_once_timed": "after timing",
    "writes_past_the_workspace": "wrote past the end of the workspace",
    "varies_in_the_last_bit": "claims to be deterministic",
}
DTYPES = ("fp32", "fp16", "bf16")
FP32_ONLY = ("multiplies_in_tf32", "varies_in_the_last_bit")
CASES = [(n, t) for n in FAULTS for t in DTYPES if n not in FP32_ONLY or t == "fp32"]


def profile_faults(device):
    """The run, and its rows by instance and type."""
    run = ckprof(
        *("grouped_conv_fwd", "--shape", "G=2 N=2 C=64 K=32 input=12x10 filter=3x3 pad=1"),
        *("--dtype", ",".join(DTYPES), "--device", device, "--no-vendor", "--cache", "hot"),
        *("--plugin", PLUGINS / "faulty.py", "--family", "plugin", "--csv", "-"),
    )
    rows = {(row["instance"], row["dtype"]): row for row in csv_rows(run.stdout)}
    assert rows, run.stderr
    return run, rows
