"""The `port` command."""

import click

from ckprof.instances.library.config import Statement, statements_of
from ckprof.profiler.cli.terminal import comment, print_lines
from ckprof.profiler.core.csvtext import read_text
from ckprof.profiler.core.notes import note


@click.command(short_help="Turn CK's instance strings into config lines.")
@click.argument("files", nargs=-1, required=True, metavar="FILE.conf...")
def port(files: tuple[str, ...]) -> None:
    """Turn Composable Kernel's instance strings into config lines. A FILE may be - for stdin.

    A line is one of CK's config lines, or a name as ckProfiler prints it. The output is a config
    file, whose comments say what was carried over, was adapted or has no counterpart.
    """
    statements = [
        statement
        for path in files
        for statement in statements_of(read_text(path), "stdin" if path == "-" else path)
    ]
    firsts: dict[str, Statement] = {}
    for statement in statements:
        first = firsts.setdefault(str(statement.line), statement)
        print_lines([*_comments(statement, first), *map(str, filter(None, [statement.line])), ""])
    lines = [str(statement.line) for statement in statements if statement.line]
    note(
        f"ported {len(lines)} of {len(statements)}; distinct: {len(set(lines))};"
        f" with no counterpart: {len(statements) - len(lines)}"
    )


def _comments(statement: Statement, first: Statement) -> list[str]:
    ported = statement.port
    remarks = ported.remarks.lines() if ported else []
    if statement.line and first is not statement:
        remarks.append(f"the same as {first.place}")
    heading = f"{statement.place}: {ported.name if ported else 'already a config line'}"
    texts = (heading, *(f"  {remark}" for remark in remarks))
    return list(map(comment, texts))
