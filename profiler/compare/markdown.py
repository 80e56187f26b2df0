"""A comparison as a comment on a pull request."""

import re
import string
from collections.abc import Sequence

from ckprof.profiler.compare.change import Change
from ckprof.profiler.compare.summary import Summary

# GitHub refuses a comment of more than 65,536 characters.
_MOST_CHARACTERS = 60_000


def markdown(summary: Summary) -> str:
    """Long lists are cut, from the end that matters least, until the whole fits in a comment."""
    most = 200
    while len(text := _page(summary, most)) > _MOST_CHARACTERS and most:
        most //= 2
    return text


def _page(summary: Summary, most: int) -> str:
    found = summary.found
    blocks = [
        f"### ckprof: {summary.verdict}",
        "\n".join(
            [
                f"- OLD: {_code(summary.origin(found.old))}",
                f"- NEW: {_code(summary.origin(found.new))}",
                *(f"- {line}" for line in summary.totals),
                *(f"- warning: {_code(warning)}" for warning in found.warnings),
            ]
        ),
    ]
    if moved := [change for change in found.changes if change.verdict != "same"]:
        blocks.append(_table(summary, moved, most))
    for kind, findings in summary.lists.items():
        lines = (
            f"- {_code(summary.subject(finding))}: {_code(finding.detail)}"
            for finding in findings[:most]
        )
        title, body = f"{kind.value} ({len(findings)})", "\n".join(lines) + _rest(findings, most)
        blocks.append(f"**{title}**\n\n{body}" if kind.fails else _folded(title, body))
    if same := [change for change in found.changes if change.verdict == "same"]:
        blocks.append(_folded(f"The same ({len(same)})", _table(summary, same, most)))
    return "\n\n".join(blocks) + "\n"


def _table(summary: Summary, changes: Sequence[Change], most: int) -> str:
    lines = [
        summary.subject_headers + summary.figure_headers,
        ["---"] * len(summary.subject_headers) + ["--:"] * len(summary.figure_headers),
        *([*map(_code, summary.subjects(c)), *summary.figures(c)] for c in changes[:most]),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) + _rest(changes, most)


def _rest(items: Sequence[object], most: int) -> str:
    return f"\n\nand {len(items) - most} more" if len(items) > most else ""


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _code(text: str) -> str:
    """As code, text makes no link and mentions nobody. Backticks cannot hold every character."""
    text = "".join(c if c.isprintable() else " " for c in text)
    if text and not re.search(r"[`|<\\]", text):
        return f"`{text}`"
    escaped = "".join(f"&#{ord(c)};" if c in string.punctuation else c for c in text)
    return f"<code>{escaped}</code>"
