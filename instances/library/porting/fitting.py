"""The valid algorithm that is nearest to what a CK instance asks for.

No family's rules are stated again here: the builder refuses, and its words are the reason given.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckprof.instances.core.algorithm import Algorithm
from ckprof.instances.core.target import Target
from ckprof.instances.kernels.gemm.algorithm import MatrixTiles
from ckprof.instances.library.naming import text_of
from ckprof.instances.library.porting.remarks import NoCounterpart, Remarks
from ckprof.ops import InputError, Problem, Signature

# A port must not depend on the machine that reads it. A smaller device declines, and says why.
_HOPPER = Target("cuda", "Hopper", "sm_90", 132, 227 * 1024)
# These limit each other, so they are searched together. Any other field is safest at its last.
_SHAPE = ("tile", "warps")


class Wish(NamedTuple):
    """`source` is CK's side, in words, and the first of `values` is what it means here.

    `caveat` says why even that one is not the same thing.
    """

    source: str
    values: Sequence[Any]
    caveat: str = ""


def fitted(
    kind: type[Algorithm], signature: Signature, wishes: Mapping[str, Wish], remarks: Remarks
) -> Algorithm:
    """Where two wishes conflict, the earlier one is granted."""

    def refusal(values: Mapping[str, Any]) -> str | None:
        try:
            return _why_not(kind(**values), signature)
        except InputError as error:
            return str(error)

    chosen = _first_valid(kind, signature, wishes)
    for name, wish in wishes.items():
        chosen[name] = next(v for v in wish.values if not refusal(chosen | {name: v}))
    for name, (source, (wanted, *_), caveat) in wishes.items():
        setting = f"{name}={text_of(chosen[name])}"
        if reasons := "; ".join(filter(None, (caveat, refusal(chosen | {name: wanted})))):
            remarks.adapted.append(f"{source} to {setting}: {reasons}")
        else:
            remarks.carried.append(f"{source} as {setting}" if source else setting)
    return kind(**chosen)


def _first_valid(
    kind: type[Algorithm], signature: Signature, wishes: Mapping[str, Wish]
) -> dict[str, Any]:
    options = (wish.values if name in _SHAPE else wish.values[-1:] for name, wish in wishes.items())
    refusals: Counter[str] = Counter()
    for values in itertools.product(*options):
        chosen = dict(zip(wishes, values, strict=True))
        try:
            algorithm = kind(**chosen)
        except InputError as error:
            # Most sizes that are tried are invalid. What a valid one lacks is the better reason.
            refusals[str(error)] += 0
            continue
        if not (reason := _why_not(algorithm, signature)):
            return chosen
        refusals[reason] += 1
    raise NoCounterpart(refusals.most_common(1)[0][0])


def _why_not(algorithm: Algorithm, signature: Signature) -> str | None:
    try:
        algorithm.check(signature)
    except InputError as error:
        return str(error)
    if isinstance(algorithm, MatrixTiles):
        sizes: dict[str, Any] = {"N": 1, "K": 1, "C": 1, "filter": 1, "input": 1}
        problem = Problem(**sizes, direction=signature.direction, dtype=signature.dtype)
        if algorithm.shared_bytes(problem, _HOPPER) > _HOPPER.shared_bytes:
            return f"{algorithm.family}: stages of this tile do not fit in Hopper's shared memory"
    return None
