"""From lines to statements, less what a terminal, Markdown or `uniq -c` put around them."""

import re
from collections.abc import Iterator, Sequence

from ckprof.profiler.shapes import limits
from ckprof.profiler.shapes.entries import too_long

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_MARKED = re.compile(r"(?<![^\s|(:])(\*{1,3}|__|`{1,3})(?![\s*])(.+?)(?<=\S)\1(?![\w*`])")
_LONGEST_MARKED = 2000
_NUMBER = re.compile(r"([ \xa0]*)([1-9][0-9]{0,17})(?:[ \xa0]|$)")
# `uniq -c` right-aligns its count: in 7 columns on Linux, and in 4 on BSD and macOS.
_COUNT_WIDTHS = (7, 4)
_BARE_ARGUMENTS = re.compile(r"\s*(?:\d+\s+){17,}\d+")

# A line's number, its text, and how often it occurred.
Statement = tuple[int, str, int]


def statements(lines: Iterator[str], source: str, counted: bool = False) -> Iterator[Statement]:
    """Lines that are neither empty nor comments. A final backslash joins the next.

    In a source that is `counted`, a number that fills its columns is a count too.
    """
    for first, line in (numbered := enumerate(lines, 1)):
        line, repeats = _COLOUR.sub("", line) if "\x1b" in line else line, 1
        if (counted or line[:1].isspace()) and (count := _count(line, counted)):
            repeats, line = int(count[2]), line[count.end() :]
        text = line.strip()
        if not text or text[0] == "#":
            continue
        if text[-1] == "\\":
            parts, length = [text], len(text)
            while parts[-1].endswith("\\") and " #" not in parts[-1]:
                part, following = parts[-1][:-1], next(numbered, (0, ""))[1].strip()
                # benchdnn's lists go on after `, \`, and comments may stand between their lines.
                if part.rstrip().endswith((",", "+", "=")):
                    part = part.rstrip()
                    while following.startswith("#"):
                        following = next(numbered, (0, ""))[1].strip()
                parts[-1:] = part, following
                if (length := length + len(following)) > limits.LINE_CHARACTERS:
                    raise too_long(source, first)
            text = "".join(parts)
        if "*" in text or "`" in text or "__" in text:
            text = unmarked(text)
        yield first, text, repeats


def is_counted(head: Sequence[str]) -> bool:
    """Whether these first lines are the output of `uniq -c`."""
    return 2 * sum(bool(_count(line, False)) for line in head) >= len(head)


def _count(line: str, counted: bool) -> re.Match[str] | None:
    """A number with no spaces before it is as likely to be a process id."""
    number = _NUMBER.match(line)
    if not number or not (number.end(2) in _COUNT_WIDTHS if number[1] else counted):
        return None
    # ckProfiler's bare arguments come in sixes, so a count makes one too many.
    bare = _BARE_ARGUMENTS.match(line)
    return None if bare and len(bare[0].split()) % 6 != 1 else number


def unmarked(text: str) -> str:
    """Without Markdown's emphasis and code marks. A command ends where its marks do."""

    def inside(span: re.Match[str]) -> str:
        ends_early = " " in span[2] and text[span.end() :].strip(" .")
        return unmarked(span[2]) + (" ;" if ends_early else "")

    plain = _MARKED.sub(inside, text) if len(text) <= _LONGEST_MARKED else text
    return text if plain == text else plain.rstrip(" .")
