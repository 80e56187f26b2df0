"""Hold the transposing cast to a plain sum of the parts. Run with TRITON_INTERPRET=1."""

import torch

from ckprof.instances.core.arguments import Operands, Pointer
from ckprof.instances.core.target import INTERPRETER
from ckprof.instances.device import transposing
from ckprof.instances.runtime.launchers import launcher_of
from ckprof.ops import Problem


def check(taps, parts):
    G, K, C, tap_pitch = 2, 7, 21, 24
    sizes = {"G": G, "N": 1, "K": K, "C": C, "input": (taps,), "filter": taps}
    problem = Problem(**sizes, direction="bwd_weight", dtype="fp16", layout="NCHW")
    sums = torch.randint(-50, 50, (parts, G, K, taps, tap_pitch)).float()
    sums[..., C:] = torch.nan
    w = torch.full((G * K * C * taps + 64,), torch.inf, dtype=torch.float16)
    pointers = [Pointer(0, sums.dtype), Pointer(1, w.dtype)]
    operands = Operands(*pointers, *pointers, split_k=parts)
    call = transposing.transposing_call(problem, INTERPRETER, pointers[0], operands, tap_pitch)
    launcher_of([call], INTERPRETER, w.device)([sums, w])
    assert torch.equal(w[:-64], sums.sum(0)[..., :C].transpose(2, 3).flatten().half())
    assert w[-64:].isinf().all()


if __name__ == "__main__":
    transposing._FEWEST_FILTERS = 1
    for taps, parts in ((9, 1), (9, 7), (2, 3), (27, 2)):
        check(taps, parts)
