"""Merging groups: neighbouring small groups are seen as one wide group.

Its filters are block-diagonal, so zeros are multiplied too, but every load is a whole run.
"""

from dataclasses import replace

from ckprof.ops import Problem


def groups_to_merge(
    problem: Problem, room: tuple[int, int], vectors: tuple[int, int], ragged: bool = False
) -> int:
    """The most whose C and K fit in `room` and are whole `vectors`, or 1.

    They divide G, unless the kernel takes a `ragged` last wide group.
    """
    most = min(room[0] // problem.C, room[1] // problem.K, problem.G)
    fitting = (
        n
        for n in range(most, 1, -1)
        if (ragged or problem.G % n == 0)
        and n * problem.C % vectors[0] == n * problem.K % vectors[1] == 0
    )
    return next(fitting, 1)


def as_wide_groups(problem: Problem, merged: int) -> Problem:
    return replace(problem, G=problem.G // merged, C=merged * problem.C, K=merged * problem.K)
