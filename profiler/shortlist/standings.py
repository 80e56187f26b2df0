"""The times of every entry on every problem, for one direction and type, and who wins."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckprof.instances import by_name
from ckprof.instances.library.config import ConfigLine
from ckprof.instances.library.families import FAMILIES
from ckprof.ops import InputError, Problem
from ckprof.profiler.core.row import PASSING, Result

_BROKEN = ("wrong", "crashed")


class Entry(NamedTuple):
    """One config line stands for its instances of every rank, layout and fused operation."""

    text: str
    is_config_line: bool


class Case(NamedTuple):
    """Times compete only if they were taken under the same conditions."""

    problem: Problem
    device: str
    cache: str


@dataclass
class Record:
    """`leads_pct` has each win's lead over the next best entry, or None if there was no other."""

    entry: Entry
    leads_pct: list[float | None] = field(default_factory=list)


@dataclass(frozen=True)
class Standings:
    direction: str
    dtype: str
    times_us: Mapping[Case, Mapping[Entry, float]]

    @property
    def entries(self) -> list[Entry]:
        return sorted({entry for times in self.times_us.values() for entry in times})

    def records(self) -> list[Record]:
        """Every entry's, the most wins first."""
        records = {entry: Record(entry) for entry in self.entries}
        for times in self.times_us.values():
            first, *others = sorted(times, key=lambda entry: (times[entry], entry))
            lead = 100 * (times[others[0]] / times[first] - 1) if others else None
            records[first].leads_pct.append(lead)
        return sorted(records.values(), key=lambda record: -len(record.leads_pct))


def broken_entries(rows: Iterable[Result]) -> dict[Entry, Result]:
    """Those that must not be registered however fast they are elsewhere, each with a bad row."""
    return {entry_of(row): row for row in rows if row.instance and row.status in _BROKEN}


def standings_of(runs: Sequence[Sequence[Result]]) -> list[Standings]:
    """In one run an entry has the time of its best split, and over several runs their median."""
    broken = broken_entries(row for rows in runs for row in rows)
    samples: dict[Case, dict[Entry, dict[tuple[int, str], float]]] = defaultdict(dict)
    for number, rows in enumerate(runs):
        for row in rows:
            if row.status in PASSING and row.time_us and (entry := entry_of(row)) not in broken:
                times = samples[Case(row.problem, row.device, row.cache)].setdefault(entry, {})
                # Runs that were joined into one file differ in their timestamps.
                run = (number, row.timestamp)
                times[run] = min(row.time_us, times.get(run, row.time_us))
    groups: dict[tuple[str, str], dict[Case, dict[Entry, float]]] = defaultdict(dict)
    for case, entries in samples.items():
        groups[case.problem.direction, case.problem.dtype][case] = {
            entry: statistics.median(times.values()) for entry, times in entries.items()
        }
    return [Standings(*key, times_us) for key, times_us in groups.items()]


def entry_of(row: Result) -> Entry:
    return _entry(row.instance) if row.family in FAMILIES else Entry(row.instance, False)


@functools.cache
def _entry(name: str) -> Entry:
    try:
        instance = by_name(name)
    except InputError:
        # A plugin may claim a built-in family, and another version may have had other fields.
        return Entry(name, False)
    limits = {key: (getattr(instance.signature, key),) for key in ("direction", "dtype")}
    return Entry(str(ConfigLine(instance.algorithm, limits)), True)
