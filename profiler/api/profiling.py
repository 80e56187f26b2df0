"""`profile`: a sweep that returns its rows as a table."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import click

from ckprof.instances import Instance
from ckprof.ops import Fused, InputError, Problem
from ckprof.profiler.api.handover import registered_as_plugins
from ckprof.profiler.cli import options
from ckprof.profiler.cli.profiling import measure
from ckprof.profiler.cli.reading import read_problems
from ckprof.profiler.results.reading import table_of
from ckprof.profiler.session import check_problems

if TYPE_CHECKING:
    import pandas
    import torch

T = TypeVar("T")
File = str | os.PathLike[str]
Several: TypeAlias = T | Iterable[T]

# The keywords go through the command's own parser, so both accept and refuse the same values.
_PARSER = click.command("profile")(options.direction_option(options.profiling_options(lambda: 0)))


def profile(
    problems: Several[Problem | File],
    *,
    device: "str | torch.device" = "auto",
    dtype: "Several[str | torch.dtype]" = (),
    layout: str | None = None,
    batch: int | None = None,
    direction: Several[str] = (),
    fuse: str | Fused | None = None,
    pool: str = "all",
    instance: Several[str | int | Instance] = (),
    family: Several[str] = (),
    exclude: Several[str] = (),
    plugin: Several[File] = (),
    config: Several[File] = (),
    deterministic: bool = False,
    max_workspace: int | None = None,
    split_k: int | str | None = None,
    search: str | None = None,
    verify: bool = True,
    waive: Several[str] = (),
    vendor: bool = True,
    cache: str = "cold",
    data: str = "random",
    seed: int = 0,
    timeout: float | None = None,
    devices: Several[int | str] = (),
    ray: str | None = None,
    label: str = "",
    csv: File | None = None,
    best_csv: File | None = None,
    junit: File | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> "pandas.DataFrame":
    """Verify and time every instance on each problem, and return the results file's columns.

    `problems` are Problems, shape files, suites or `--shape` lines. Each keyword is the option of
    `ckprof sweep` that has its name. An instance that fails gets a row that says so; a bad
    argument raises InputError. The kernels run in a worker process, never in the caller's.
    """
    words = _words(
        listed={"dtype": dtype, "direction": direction, "devices": devices, "waive": waive},
        repeated={"instance": instance, "family": family, "exclude": exclude}
        | {"plugin": plugin, "config": config},
        single={"device": device, "layout": layout, "batch": batch, "fuse": fuse, "pool": pool}
        | {"max-workspace": max_workspace, "search": search, "cache": cache, "data": data}
        | {"split-k": split_k, "seed": seed, "timeout": timeout, "ray": ray, "label": label}
        | {"csv": csv, "best-csv": best_csv, "junit": junit},
        flags={"no-verify": not verify, "no-vendor": not vendor, "deterministic": deterministic}
        | {"resume": resume, "overwrite": overwrite},
    )
    try:
        given = _PARSER.make_context("profile", list(words)).params
    except click.UsageError as error:
        raise InputError(error.format_message()) from None
    directions = given.pop("directions")
    chosen = options.Options(**given)
    sources, lines, stated = _sorted_by_kind(problems)
    distinct = read_problems(sources, lines, chosen.overrides(None, directions), stated)
    chosen.check_split(problem.direction for problem in distinct)
    chosen = replace(chosen, plugins=(*chosen.plugins, *registered_as_plugins()))
    settings = chosen.settings("all")
    check_problems(distinct, settings)
    recorder, _ = measure(distinct, settings, chosen, sources)
    return table_of(row for report in recorder.in_order_of(distinct) for row in report.rows)


def each(values: object) -> list[Any]:
    """One value, or None, may stand where several can."""
    if isinstance(values, Iterable) and not isinstance(values, str | bytes):
        return list(values)
    return [] if values is None else [values]


def _words(
    listed: Mapping[str, Any],
    repeated: Mapping[str, Any],
    single: Mapping[str, Any],
    flags: Mapping[str, bool],
) -> Iterator[str]:
    for name, values in listed.items():
        # torch.float16 prints as that, and ckprof knows it as float16.
        if texts := [str(value).removeprefix("torch.") for value in each(values)]:
            yield f"--{name}={','.join(texts)}"
    for name, values in repeated.items():
        for value in each(values):
            yield f"--{name}={value.name if isinstance(value, Instance) else value}"
    yield from (f"--{name}={value}" for name, value in single.items() if value is not None)
    yield from (f"--{name}" for name, wanted in flags.items() if wanted)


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
