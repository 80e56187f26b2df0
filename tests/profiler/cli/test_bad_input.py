"""Bad input gets a short message that names the cause, with no traceback, and loses nothing."""

import shlex

import pytest

from support import NO_GPU, ckprof, without

HEAD = "grouped_conv_fwd 1 1 0 1 2 0 1"
NUMBERS = f"{HEAD} 2 1 2 8 8 3 3 6 6 1 1 1 1 1 1 1 1"
SHAPE = "grouped_conv_fwd --shape 'N=1 C=4 K=4 input=6x6 filter=3x3'"


def refused(arguments, cause, **options):
    run = ckprof(*shlex.split(arguments), **options)
    assert (run.code, run.stdout) == (2, ""), run.stderr
    assert cause in run.stderr
    assert "Traceback" not in run.stderr and len(run.stderr.splitlines()) <= 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("grouped_conv_sideways", "No such command"),
        ("grouped_conv_fwd", "name the shapes"),
        ("grouped_conv_fwd 1 1 0", "too few numbers"),
        (NUMBERS.removesuffix(" 1"), "too few numbers"),
        (f"{NUMBERS} 1", "too many numbers"),
        (NUMBERS.replace("2 8 8", "0 8 8"), "N must be positive, not 0"),
        (NUMBERS.replace("2 8 8", "2 -8 8"), "K must be positive, not -8"),
        (NUMBERS.replace("3 3", "3 x"), "must be a whole number, not 'x'"),
        (NUMBERS.replace("3 3", "3 9"), "the filter is larger than the padded input"),
        (NUMBERS.replace("fwd 1", "fwd 99"), "unknown data type 99"),
        (f"{NUMBERS} --dtype bf16", "--dtype bf16 contradicts"),
        (f"{NUMBERS} --no-verify", "--no-verify contradicts"),
        (f"{NUMBERS} --shapes retinanet", "not both"),
        (f"{NUMBERS} --verbos", "No such option"),
        ("grouped_conv_fwd --shapes absent.csv", "no such file: absent.csv"),
        (SHAPE.replace("C=4", "C=0"), "C must be positive"),
        (f"{SHAPE} --dtype fp17", "unknown data type 'fp17'"),
        (f"{SHAPE} --device gpu", "unknown device 'gpu'"),
        (f"{SHAPE} --timeout 0", "--timeout must be a positive"),
        (f"{SHAPE} --plugin absent.py", "'absent.py' does not exist"),
        (f"{SHAPE} --config kept.txt", "kept.txt:1: unknown family 'precious'"),
        (f"{SHAPE} --csv kept.txt", "--overwrite"),
        (f"{SHAPE} --csv new.csv --best-csv kept.txt", "--overwrite"),
        (f"{SHAPE} --csv absent/out.csv", "cannot write absent/out.csv"),
        (f"{SHAPE} --instance 0 --search quick", "--search quick"),
        (f"{SHAPE} --device interpreter --dtype bf16", "interpreter gets bf16 wrong"),
        (f"{SHAPE} --device interpreter --no-verify", "only verifies"),
        ("device --device interpreter", "times nothing"),
    ],
)
def test_bad_input_is_refused_before_torch_or_pandas_is_imported(tmp_path, arguments, cause):
    folder = tmp_path / "work"
    folder.mkdir()
    (folder / "kept.txt").write_text("precious\n")
    refused(arguments, cause, cwd=folder, env=without(tmp_path, "torch", "triton", "pandas"))
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"kept.txt": "precious\n"}


def test_cuda_without_a_gpu_is_an_error_that_keeps_the_old_results(tmp_path):
    (tmp_path / "old.csv").write_text("precious\n")
    arguments = f"{SHAPE} --device cuda --csv old.csv --overwrite"
    refused(arguments, "sees no GPU", cwd=tmp_path, env=NO_GPU)
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"old.csv.old": "precious\n"}


def test_the_interpreter_without_triton_is_an_error(tmp_path):
    refused(f"{SHAPE} --device interpreter", "needs Triton", env=without(tmp_path, "triton"))


def test_a_plugin_that_does_not_load_is_named_with_its_line(tmp_path):
    (tmp_path / "mine.py").write_text("\n1 / 0\n")
    refused(f"{SHAPE} --device cpu --plugin mine.py", "mine.py:2: ZeroDivisionError", cwd=tmp_path)
