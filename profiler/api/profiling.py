"""`profile`: a sweep that returns its rows as a table."""

import inspect
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from ckprof.ops import InputError, Problem
from ckprof.profiler.api.handover import registered_as_plugins
from ckprof.profiler.results.reading import table_of
from ckprof.profiler.sweep.options import DECLARATIONS, Options
from ckprof.profiler.sweep.reading import read_problems
from ckprof.profiler.sweep.sweep import sweep
from ckprof.profiler.sweep.values import each

if TYPE_CHECKING:
    import pandas

T = TypeVar("T")
File = str | os.PathLike[str]
Several: TypeAlias = T | Iterable[T]


def profile(problems: Several[Problem | File], **options: Any) -> "pandas.DataFrame":
    """Verify and time every instance on each problem, and return the results file's columns.

    `problems` are Problems, shape files, suites or `--shape` lines. Each keyword is the option of
    `ckprof sweep` that has its name. An instance that fails gets a row that says so; a bad
    argument raises InputError. The kernels run in a worker process, never in the caller's.
    """
    chosen = Options(**options)
    sources, lines, stated = _sorted_by_kind(problems)
    distinct = read_problems(sources, lines, chosen.overrides(), stated)
    chosen = replace(chosen, plugin=(*chosen.plugin, *registered_as_plugins()))
    reports = sweep(distinct, chosen, sources).reports
    return table_of(row for report in reports for row in report.rows)


# With this, `help` lists the keywords and a notebook completes them.
profile.__signature__ = inspect.signature(profile).replace(  # type: ignore[attr-defined]
    parameters=[
        inspect.signature(profile).parameters["problems"],
        *(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=declared.default)
            for name, declared in DECLARATIONS.items()
        ),
    ]
)


def _sorted_by_kind(
    problems: Several[Problem | File],
) -> tuple[list[str], list[str], list[Problem]]:
    sources, lines, stated = [], [], []
    if hasattr(problems, "columns"):
        raise InputError("profile takes no table; save it with to_csv, and give the file")
    for item in each(problems):
        if isinstance(item, Problem):
            stated.append(item)
        elif not isinstance(item, str | os.PathLike):
            raise InputError(
                f"profile takes Problems, files, suites and shape lines, not {type(item).__name__};"
                " trace gives a model's Problems"
            )
        elif isinstance(item, str) and _is_shape_line(item):
            lines.append(item)
        else:
            sources.append(os.fspath(item))
    if not (sources or lines or stated):
        raise InputError("there are no problems to profile")
    return sources, lines, stated


def _is_shape_line(text: str) -> bool:
    """Any other text is a file or a suite, and a misspelt one is then reported as that."""
    return not os.path.lexists(text) and ("=" in text or len(text.split()) > 3)
