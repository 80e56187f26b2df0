"""The formats of a list of shapes, told apart by content.

JSON is a profiler's trace, and a header makes a source a table. In any other, each line stands
for itself, so formats may mix.
"""

import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator

from ckprof.ops import InputError
from ckprof.ops.errors import located
from ckprof.profiler.shapes import (
    benchdnn,
    ckprofiler,
    cudnn,
    events,
    keyed,
    limits,
    miopen,
    tabular,
    torcherror,
    torchtrace,
)
from ckprof.profiler.shapes.entries import OTHER_OPERATION, OTHER_TEXT, Entry, Reading, Shape
from ckprof.profiler.shapes.statements import Statement, is_counted, statements, unmarked

Parser = Callable[[str], Shape | None]

# Where a command's arguments start: after its program's name, or with none, at its operation.
_PROGRAM = re.compile(
    r"""(?P<miopen>MIOpenDriver)(?:\.exe)?["']?\s+(?=\w)
      | (?P<ckprofiler>ckprof(?:iler)?)(?:\.exe)?["']?\s+(?=grouped_conv|(?!found\b)\w+\s+\d)
      | (?P<benchdnn>benchdnn(?:\.exe)?["']?|__REPRO:
          | \b(?:create|run):(?=\s+(?:--\S+\s+){0,9}--conv\s))
        \s+(?=-[-v]|(?:g|mb|ic)\d)""",
    re.IGNORECASE | re.VERBOSE,
)
_OPERATION = re.compile(
    r"""(?<![^\s"])(?=(?P<miopen>(?:conv|CBAInfer)\w*\s+-[^\s>])
      | (?P<ckprofiler>grouped_conv\w*\s+[-\d$] | conv_(?:fwd|bwd)\w*(?:\s+[\d$]\S*){4}))""",
    re.IGNORECASE | re.VERBOSE,
)
_OPERATION_IN_LOG = re.compile(
    r"""(?=(?P<miopen>conv(?:b?fp16|b?fp8|int8)?\s+--?[A-Za-z])
      | (?P<ckprofiler>grouped_conv\w*\s+\d | conv_(?:fwd|bwd)\w*(?:\s+\d+){4}))""",
    re.VERBOSE,
)
# benchdnn prints a problem at each of these stages that its verbosity asks for.
_STAGES = ("create:", "run:", "__repro:")
_NUMBERED = re.compile(r"\d+ ")
_LEADING_NUMBER = "the numbers that start lines (a count is right-aligned, as uniq -c writes it)"
# Where they end: at a shell's operator or comment, or the quote around them all.
# It starts with one set of characters, for which a search is several times as fast.
_ENDING = r"""[;#|&>{0}](?:(?<=[;{0}])|(?<=\s.)|(?<=\s(?P<stream>\d)>))"""
_END, _END_OF_QUOTED = (re.compile(_ENDING.format(quote)) for quote in ("", '"'))
_COMMENT = re.compile(r"\s#\D")
_WHOLE_LINES: tuple[tuple[Callable[[str], bool], Parser], ...] = (
    (tabular.recognises_ck_row, tabular.shape_of_ck_row),
    (ckprofiler.recognises_bare, ckprofiler.shape_of_bare),
    (keyed.recognises, keyed.shape_of_line),
)
_OTHER_OPERATION = re.compile(r'\w+\s+--?[A-Za-z]|(?P<aten>aten::\w+)\s+"')
# How a shape with no "conv" or "input" in it starts.
_PROMISING = re.compile(r'[-"\d]|\w+\s+-|aten::|[A-Za-z_]+-?\d|[NKCGnkcg]\s*=')
_NEAR_HEADER = 3
_LOGGED, _CALL, _SEARCH = "[LogCmd", "[LogCmdConvolution]", "[LogCmdFindConvolution]"


def entries_in(path: str, source: str, reading: Reading) -> Iterator[Entry]:
    with reading.opened(path, source) as stream:
        if events.recognises(stream.start):
            yield from torchtrace.entries_in(events.events_in(stream.text, source), source, reading)
        else:
            yield from _entries_of_text(reading.lines(stream.text, source), source, reading)


def _entries_of_text(rest: Iterator[str], source: str, reading: Reading) -> Iterator[Entry]:
    head = list(itertools.islice(rest, limits.HEADER_LINES))
    lines = itertools.chain(head, rest)
    header = tabular.nearest_header(head)
    if not header.missing:
        yield from tabular.entries_in(lines, source, header, reading.remarks)
        return
    entries = _Lines(source, reading).entries(statements(lines, source, is_counted(head)))
    first = None
    try:
        first = next(entries, None)
    finally:
        # With no shape to be read from the lines, half a header says more than any other fault.
        if first is None and len(header.missing) <= _NEAR_HEADER:
            header.check(source)
    if first:
        yield first
        yield from entries


def entries_of_option(text: str, number: int, reading: Reading) -> list[Entry]:
    """Of one `--shape`, in which text that is no other format is a mistyped one of ckprof's own."""
    text = unmarked(text.strip())
    entries = list(_Lines("--shape", reading).entries([(number, text, 1)]))
    with located(f"--shape:{number}"):
        if not entries and (_program(text) or benchdnn.recognises(text)):
            raise InputError(f"{text[:40]!r} names no convolution")
        if not entries:
            shape = tabular.shape_of_own_row(text) or keyed.shape_of_line(text)
            entries = [Entry("--shape", number, shape)]
            reading.remarks.skipped[OTHER_TEXT] -= 1
    return entries


def _program(line: str) -> re.Match[str] | None:
    """The pattern is slow to search with, so plain text search leads it to the place."""
    if (at := line.find("MIOpenDriver")) >= 0 and _LOGGED in line:
        return _PROGRAM.search(line, at)
    lower = line.lower()
    if any(word in lower for word in ("miopend", "ckprof", "benchdnn", "__repro", "--conv ")):
        return _PROGRAM.search(_COMMENT.split(line, 1)[0])
    return None


def _names_operation(line: str) -> bool:
    return "conv" in line.lower() or "CBAInfer" in line


def _is_promising(line: str) -> bool:
    """A quick test that spares most lines of other text the slower ones."""
    return _names_operation(line) or "input" in line.lower() or bool(_PROMISING.match(line))


def _repeated(entries: Iterator[Entry], repeats: int) -> Iterator[Entry]:
    return entries if repeats == 1 else (entry._replace(repeats=repeats) for entry in entries)


class _Lines:
    def __init__(self, source: str, reading: Reading) -> None:
        self._source = source
        self._reading = reading
        self._skipped = reading.remarks.skipped
        self._batch = benchdnn.Batch(reading, source)
        self._shape = functools.lru_cache(limits.REMEMBERED)(operator.call)
        self._snippets = torcherror.Snippets(reading.replaced)
        self._last_stage = (0, "")

    def entries(self, lines: Iterable[Statement]) -> Iterator[Entry]:
        """A program's own output can look like a broken shape: `N=8 C=3`, or a row of numbers.

        So a fault in a line that names no program is held back, and dropped if this is a log.
        """
        is_log, doubt = False, None
        for number, line, repeats in (rest := iter(lines)):
            if cudnn.HEADING in line:
                log = itertools.chain([(number, line, repeats)], rest)
                yield from cudnn.entries_in(log, self._source, self._reading)
                return
            if "torch." in line and (found := self._of_snippets(line, number)):
                is_log, doubt = True, None
                yield from found
                continue
            # Most of a log is traces, and each further test of them costs seconds.
            if is_log and "onv" not in line and "Driver" not in line:
                self._skipped[OTHER_TEXT] += 1
                continue
            if _LOGGED in line:
                is_log, doubt = True, None
            named = _program(line) or (is_log and _OPERATION_IN_LOG.match(line))
            try:
                if named:
                    yield from _repeated(self._commands(named, number), repeats)
                elif is_log and (_CALL in line or _SEARCH in line):
                    raise InputError("MIOpen's command is missing from this line")
                elif is_log or doubt or not _is_promising(line):
                    self._skipped[OTHER_TEXT] += 1
                else:
                    yield from _repeated(self._unnamed(line, number), repeats)
            except InputError as error:
                doubt = doubt or InputError(f"{self._source}:{number}: {error}")
                if named or is_log:
                    raise doubt from None
                self._skipped[OTHER_TEXT] += 1
        if doubt:
            raise doubt

    def _of_snippets(self, line: str, number: int) -> list[Entry]:
        with located(f"{self._source}:{number}"):
            return [Entry(self._source, number, shape) for shape in self._snippets.shapes(line)]

    def _commands(self, first: re.Match[str], number: int) -> Iterator[Entry]:
        line, at = first.string, 0
        start: re.Match[str] | None = first
        while start:
            quoted = line.count('"', at, start.end()) % 2
            end = (_END_OF_QUOTED if quoted else _END).search(line, start.end())
            arguments = line[
                start.end() : end.start("stream" if end["stream"] else 0) if end else None
            ]
            prefix = line[at : start.start()]
            if start.lastgroup == "benchdnn":
                if not self._is_echo(start["benchdnn"].lower(), arguments.strip()):
                    run = benchdnn.Batch(self._reading, self._source)
                    yield from run.entries(arguments, self._source, number)
            elif shape := self._command(start.lastgroup, arguments, _LOGGED in prefix):
                if prefix[:1].isdecimal() and _NUMBERED.match(prefix):
                    self._reading.remarks.ignored[_LEADING_NUMBER] = None
                # MIOpen logs -F near the end, and the driver's defaults would hide its loss.
                unended = self._reading.unended == (self._source, number)
                if unended and _LOGGED in prefix and " -F " not in arguments:
                    raise InputError("MIOpen's command is cut short: it has no -F")
                yield Entry(self._source, number, shape, search=_SEARCH in prefix)
            else:
                self._skipped[OTHER_OPERATION] += 1
            if not end or "#" in end[0]:
                return
            at = end.end()
            start = first.re.search(line, at)

    def _command(self, program: str | None, arguments: str, logged: bool) -> Shape | None:
        if program == "miopen":
            return self._shape(miopen.shape_of, arguments, self._reading.replaced, logged)
        return self._shape(ckprofiler.shape_of, arguments)

    def _is_echo(self, word: str, arguments: str) -> bool:
        """Whether benchdnn has printed this run of the problem before."""
        stage = _STAGES.index(word) if word in _STAGES else len(_STAGES)
        earlier, same = self._last_stage[0] < stage, self._last_stage[1] == arguments
        self._last_stage = stage, arguments
        return earlier and same and word in _STAGES

    def _unnamed(self, line: str, number: int) -> Iterator[Entry]:
        if benchdnn.recognises(line):
            yield from self._batch.entries(line, self._source, number)
        elif _names_operation(line) and (operation := _OPERATION.search(line)):
            yield from self._commands(operation, number)
        elif parser := next((parser for fits, parser in _WHOLE_LINES if fits(line)), None):
            if shape := self._shape(parser, line):
                yield Entry(self._source, number, shape)
        elif (other := _OTHER_OPERATION.match(line)) and "conv" in (other["aten"] or ""):
            raise InputError(f"{other['aten'][:40]} is not read; give its MIOpenDriver command")
        else:
            self._skipped[OTHER_OPERATION if other else OTHER_TEXT] += 1
