"""No registered instance spills registers, unless its config line says `# spills`.

Nor does one overwrite those of a running multiply.
"""

import re
import subprocess

import pytest
from hazards import overwrites

from ckprof.instances.library.config import SIGNATURES, statements_of
from ckprof.instances.library.registry import GPU_POOLS
from ckprof.instances.runtime.binaries import resources_of
from ckprof.ops import Problem
from support import ROOT
from targets import H100

knobs = pytest.importorskip("triton.knobs")

TEXTS = [
    text
    for pool in GPU_POOLS
    for text in (ROOT / "instances" / "configs" / f"{pool}.conf").read_text().splitlines()
    if text and not text.startswith("#")
]
BASE = {"N": 8, "C": 128, "K": 128, "filter": 3, "left_pad": 1}
# A line is tried on the first of these that it takes.
SIZES = [
    {},
    {"filter": 1, "left_pad": 0, "right_pad": 0},
    {"C": 58},
    {"C": 60},
    {"C": 3},
    {"K": 3},
    {"G": 32, "C": 4, "K": 4},
    *({"filter": size} for size in (2, 4, 5, 7)),
    *(
        {"G": 256, "C": 1, "K": 1, "filter": size, "stride": stride}
        for size in (3, 5, 7, 9, 11)
        for stride in (1, 2)
    ),
]


def stack_bytes(binary, folder):
    (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    assert resources_of(binary)[:2] == (int(usage[1]), int(usage[2]))
    return int(usage[2])


@pytest.mark.parametrize("text", dict.fromkeys(TEXTS))
def test_a_line_spills_only_if_it_says_so(text, tmp_path):
    (statement,) = statements_of(text, "pool")
    built = filter(None, map(statement.line.instance_for, SIGNATURES))
    instance = min(built, key=lambda i: (i.signature.rank != 2, i.signature.dtype != "bf16"))
    signature = {key: getattr(instance.signature, key) for key in ("direction", "dtype", "layout")}
    base = BASE | signature | {"input": (56,) * instance.signature.rank}
    problems = (Problem(**base | sizes) for sizes in SIZES)
    problem = next(problem for problem in problems if not instance.why_not(problem, H100))
    binaries = [call.compile(H100) for call in instance.calls(problem, H100)]
    assert not any(map(overwrites, binaries))
    spilt = max(stack_bytes(binary, tmp_path) for binary in binaries)
    assert not spilt or text.endswith("# spills"), f"{instance.name} spills {spilt} bytes"
