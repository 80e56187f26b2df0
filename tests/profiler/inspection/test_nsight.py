"""How Nsight Compute is called and read, with a script in its place."""

import sys

import pytest

from ckprof.ops import Problem
from ckprof.profiler.core.offers import Candidates
from ckprof.profiler.core.settings import Selection, Settings
from ckprof.profiler.inspection.nsight import find_ncu, profiled
from ckprof.profiler.measure.outcomes import Failure

# Its report is its command line, and its details page is that report.
STAND_IN = """
import pathlib, sys
words = sys.argv[1:]
if "--help" in words:
    print({help!r})
elif "--csv" in words:
    print('"ID","Kernel Name","Block Size","launch__shared_mem_per_block_dynamic"')
    print('"","","","byte/block"')
    print('"0","repack","(128, 1, 1)","0"')
    print('"1","gemm","(384, 1, 1)","213,060"')
elif "--import" in words:
    print(pathlib.Path(words[1]).read_text())
elif {says!r}:
    print({says!r})
    sys.exit({says!r}.startswith("==ERROR"))
else:
    pathlib.Path(words[words.index("--export") + 1]).write_text(" ".join(words))
"""


@pytest.fixture
def report(tmp_path, monkeypatch):
    def made(help="", says="", cache="cold"):
        (ncu := tmp_path / "bin" / "ncu").parent.mkdir()
        ncu.write_text(f"#!{sys.executable}{STAND_IN.format(help=help, says=says)}")
        ncu.chmod(0o755)
        monkeypatch.setenv("PATH", "")
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        candidates = Candidates(Problem(N=1, C=8, K=8, input=(4, 4), filter=3), [], {})
        return profiled(find_ncu(), candidates, "key", Settings(Selection(()), cache=cache))

    return made


def test_it_watches_one_launch_and_leaves_the_clocks(report):
    made = report(help="  --pipeline-boost-state arg (=stable)")
    assert "--clock-control none" in made.text and "--pipeline-boost-state dynamic" in made.text
    assert "--profile-from-start off" in made.text and "--cache-control all" in made.text
    assert made.files["launch.ncu-rep"].decode() == made.text.strip()
    assert [list(kernel.values()) for kernel in made.kernels] == [
        [0, "repack", "(128, 1, 1)", 0],
        [1, "gemm", "(384, 1, 1)", 213_060],
    ]


def test_an_older_release_is_not_given_an_option_that_it_lacks(report):
    text = report(cache="hot").text
    assert "boost" not in text and "--clock-control none" in text and "--cache-control none" in text


@pytest.mark.parametrize(
    "says", ["==ERROR== ERR_NVGPUCTRPERM - no permission", "==WARNING== No kernels were profiled."]
)
def test_its_refusal_is_passed_on(report, says):
    with pytest.raises(Failure, match=says.split("== ")[1]):
        report(says=says)
