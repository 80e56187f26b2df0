"""click's options, made from the declarations in sweep/options.py."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ckprof.profiler.sweep.options import DECLARATIONS
from ckprof.profiler.sweep.values import OneOf

Command = TypeVar("Command", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]


def stacked(*decorators: Decorator) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def declared(*names: str) -> Callable[[Command], Command]:
    """The options for these fields of Options. Their values arrive as text, for Options to read."""
    return stacked(*map(_option, names))


def _option(name: str) -> Decorator:
    option = DECLARATIONS[name]
    form: dict[str, Any] = {"metavar": option.metavar, "multiple": option.repeats}
    if isinstance(option.default, bool):
        form = {"is_flag": True, "callback": lambda context, _, given: given != option.default}
    elif isinstance(option.read, OneOf):
        form["type"] = choice(*option.read.names)
    return click.option(option.flag(name), name, help=option.help, **form)


shape_option = click.option(
    "--shape",
    "lines",
    multiple=True,
    metavar="TEXT",
    help='One shape, such as "N=8 C=256 K=819 input=100x100 filter=3x3 pad=1". Repeats.',
)
# An operation's name gives the direction, so only `sweep` adds that option.
profiling_options = stacked(
    shape_option,
    declared(*(name for name in DECLARATIONS if name != "direction")),
    click.option(
        "--list-instances",
        is_flag=True,
        help="List the instances that support the problem, and run nothing.",
    ),
)
