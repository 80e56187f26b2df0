"""Options that contradict each other are refused before anything starts."""

import pytest

from ckprof.ops import InputError
from ckprof.profiler.results.files import OutputFile
from support import csv_rows
from sweeping import in_process

POSITIONAL = "grouped_conv_fwd 0 1 0 1 2 0 1 1 1 1 4 4 1 6 1 1 0 0"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("sweep retinanet --resume", "name a file"),
        ("sweep retinanet --resume --csv -", "name a file"),
        ("sweep retinanet --resume --overwrite --csv a", "give one of them"),
        ("sweep retinanet --csv a --junit a", "--csv and --junit must be different"),
        ("sweep retinanet --junit a --list-instances", "runs nothing"),
        ("sweep retinanet --devices 0,x", "GPU numbers"),
        ("sweep retinanet --devices 0,0", "twice"),
        ("sweep retinanet --devices all --device cpu", "--device cpu contradicts"),
        ("sweep retinanet --devices all --ray local", "give one of them"),
        ("sweep retinanet --devices all --list-instances", "--devices has no work"),
        ("sweep retinanet --ray local --device cuda:1", "Ray assigns the GPUs"),
        ("sweep retinanet --ray nonsense", "HOST:PORT, auto or local"),
        ("sweep retinanet --fuse nonsense", "unknown fused operation"),
        ("sweep retinanet --budget 5", "--budget needs --search tune"),
        ("sweep retinanet --save-config a", "--save-config needs --search tune"),
        ("sweep retinanet --search tune --device interpreter", "goes by times"),
        ("sweep retinanet --search tune --list-instances", "no times to go by"),
        (f"{POSITIONAL} --devices all", "the positional form has one"),
        (f"{POSITIONAL.replace('fwd', 'fwd_clamp')} --fuse relu", "fuses clamp, not relu"),
    ],
)
def test_a_contradiction_is_named(tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    run = in_process(command.split())
    assert run.code == 2 and cause in run.stderr
    assert not list(tmp_path.iterdir())


def test_fuse_overrides_the_source():
    shape = "N=1 C=2 K=2 input=4x4 filter=1 fused=relu"
    run = in_process(["shapes", "--shape", shape, "--fuse", "leaky_relu:alpha=0.1"])
    assert [row["fused"] for row in csv_rows(run.stdout)] == ["leaky_relu:alpha=0.1"]


@pytest.mark.parametrize("by_renaming", [False, True])
def test_a_file_saved_over_during_a_run_stops_it_and_is_left_alone(tmp_path, by_renaming):
    path = tmp_path / "all.csv"
    file = OutputFile(str(path))
    file.write("first\n")
    saved = tmp_path / "saved" if by_renaming else path
    saved.write_text("saved again\n")
    saved.rename(path)
    with pytest.raises(InputError, match="another program changed"):
        file.write("second\n")
    file.close()
    assert path.read_text() == "saved again\n"
