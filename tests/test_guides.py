"""The code in the guides, run as a reader would run it.

A block that starts with `# name.ext` is a file to save. The other Python blocks make one script,
and a `text` block must be in the output.
"""

import re
import shlex
import shutil
import sys

import pytest

from support import COMMAND, NO_GPU, ROOT, run

NEEDS_GPU = ("--device cuda", "torch.cuda.graph")
# The times do not matter here, so they are taken the quickest way and a slowdown is no failure.
CKPROF = f"""ckprof() {{
    case $1 in sweep | grouped_conv_*) set -- "$@" --cache hot --no-vendor ;; esac
    {shlex.join(COMMAND)} "$@" || [ "$1 $?" = "compare 1" ]
}}
"""


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("guide", ["python", "models", "instances", "plugins", "porting"])
def test_the_code_runs_and_prints_what_the_guide_shows(tmp_path, guide, gpu):
    # A file takes the place of the suite that has its name.
    (tmp_path / "retinanet").write_text("N,C,K,input,filter\n2,64,32,6x6,1\n")
    blocks = {"python": [], "sh": [], "text": []}
    page = (ROOT / "docs" / f"{guide}.md").read_text(encoding="utf-8")
    for kind, code in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if saved := re.match(r"(?:#|//) (\w+\.\w+)\n", code):
            (tmp_path / saved[1]).write_text(code)
        elif gpu or not any(words in code for words in NEEDS_GPU):
            blocks[kind].append(code)
    (tmp_path / "guide.py").write_text("\n".join(blocks["python"]))
    script = "".join([f"{shlex.quote(sys.executable)} guide.py\n", CKPROF, *blocks["sh"]])
    variables = {} if gpu else NO_GPU | {"OMP_NUM_THREADS": 1}
    done = run("bash", "-eo", "pipefail", "-c", script, cwd=tmp_path, env=variables)
    assert done.code == 0, done.stdout + done.stderr
    assert done.stdout
    assert [text for text in blocks["text"] if text not in done.stdout] == []


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_guide_builds_and_verifies(tmp_path):
    test_the_code_runs_and_prints_what_the_guide_shows(tmp_path, "cuda", gpu=True)
