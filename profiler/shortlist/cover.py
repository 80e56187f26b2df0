"""The fewest entries that come within a tolerance of having them all.

This is facility location. A greedy choice is often too large, so an integer program solves it.
"""

import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass

from ckprof.profiler.shortlist.standings import Case, Entry, Standings

_LONGEST_SOLVE_S = 60
# The share of the tolerance that is kept back for the solver's rounding.
_RESERVE = 1e-5


@dataclass(frozen=True)
class Cover:
    """Unless it is `proven`, the solver ran out of time, and a smaller set may exist."""

    standings: Standings
    entries: Collection[Entry]
    proven: bool

    def time_us(self, case: Case) -> float:
        return min(t for entry, t in self.standings.times_us[case].items() if entry in self.entries)

    def losses_pct(self) -> dict[str, float]:
        """How much slower these are than all the entries, by each measure."""
        cases = self.standings.times_us
        pairs = [(self.time_us(c), min(cases[c].values()), c.problem.count) for c in cases]
        ratios = {
            "mean": statistics.geometric_mean(own / best for own, best, _ in pairs),
            "total": sum(own * n for own, _, n in pairs) / sum(best * n for _, best, n in pairs),
            "worst": max(own / best for own, best, _ in pairs),
        }
        return {measure: 100 * (ratio - 1) for measure, ratio in ratios.items()}


def smallest_cover(standings: Standings, within_pct: float, by: str) -> Cover:
    """Among the smallest sets, the fastest. Every problem keeps an entry that runs it."""
    import numpy
    from scipy import optimize, sparse

    entries, cases = standings.entries, list(standings.times_us)
    choices = _choices(standings, within_pct / 100, by)
    # The unknowns: whether each entry is kept, and then whether each choice is made.
    kept, made = len(entries), len(choices)
    case_of, entry_of, shares = map(numpy.array, zip(*choices, strict=True))
    columns, ones = kept + numpy.arange(made), numpy.ones(made)

    def matrix(rows: numpy.ndarray, columns: numpy.ndarray, height: int) -> sparse.csr_array:
        return sparse.csr_array((ones, (rows, columns)), shape=(height, kept + made))

    each = numpy.arange(made)
    spent = numpy.concatenate([numpy.zeros(kept), shares])
    is_entry = numpy.concatenate([numpy.ones(kept), numpy.zeros(made)])
    solution = optimize.milp(
        # All of the tolerance weighs less than one entry, so it only breaks ties.
        is_entry + spent / 2,
        integrality=is_entry,
        bounds=optimize.Bounds(0, 1),
        constraints=[
            (matrix(case_of, columns, len(cases)), 1, 1),
            (matrix(each, columns, made) - matrix(each, entry_of, made), -numpy.inf, 0),
            (spent[None], 0, 1 - _RESERVE),
        ],
        options={"time_limit": _LONGEST_SOLVE_S},
    )
    if solution.x is None:
        return Cover(standings, {r.entry for r in standings.records() if r.leads_pct}, False)
    chosen = {entry for entry, value in zip(entries, solution.x, strict=False) if value > 0.5}
    return Cover(standings, chosen, solution.success)


def _choices(standings: Standings, tolerance: float, by: str) -> list[tuple[int, int, float]]:
    """Each case and entry that could go together, by number, with its share of the tolerance."""
    numbers = {entry: number for number, entry in enumerate(standings.entries)}
    bests = {case: min(times.values()) for case, times in standings.times_us.items()}
    total_us = sum(case.problem.count * best for case, best in bests.items())
    choices = []
    for number, (case, times) in enumerate(standings.times_us.items()):
        for entry, time_us in times.items():
            best = bests[case]
            if time_us == best:
                share = 0.0
            elif not tolerance or (by == "worst" and time_us > best * (1 + tolerance)):
                continue
            elif by == "total":
                share = case.problem.count * (time_us - best) / (total_us * tolerance)
            else:
                share = math.log(time_us / best) / (len(bests) * math.log1p(tolerance))
            if share <= 1:
                choices.append((number, numbers[entry], share))
    return choices
