"""The events of a Chrome trace, one at a time, in bounded memory."""

import re
from collections.abc import Iterator
from typing import IO, Any

from ckprof.ops import InputError
from ckprof.profiler.shapes import limits

_TRACE = re.compile(
    rb'(?:\xef\xbb\xbf)?\s*\{\s*(?:"[^\0]*?)??"(?:traceEvents|schemaVersion|deviceProperties)"\s*:'
)
# ijson's memory grows with the square of the depth, which one block can add to unchecked.
_BLOCK = 2**14
# ijson refuses a number past 63 bits, as ids and hashes are. No size is that long.
_LONG_NUMBER = re.compile(rb"[0-9]{19,}")
_DIGITS = b"0123456789"
_DIGITS_AS_ZEROS = bytes.maketrans(_DIGITS, b"0" * 10)


def recognises(start: bytes) -> bool:
    return bool(_TRACE.match(start))


def events_in(text: IO[str], source: str) -> Iterator[Any]:
    try:
        import ijson
    except ImportError:
        raise InputError(f"{source} is a trace, which needs ijson: pip install ijson") from None
    events = ijson.sendable_list()
    parser = ijson.items_coro(events, "traceEvents.item", use_float=True)
    # Both are since the last block in which an event ended.
    size = depth = done = 0
    try:
        for block in _blocks(text):
            size += len(block)
            depth += sum(map(block.count, b"[{")) - sum(map(block.count, b"]}"))
            if size > limits.EVENT_BYTES or depth > limits.EVENT_DEPTH:
                raise InputError(
                    f"{source}: event {done + 1:,} passes the limit of {limits.EVENT_BYTES:,} bytes"
                    f" or of {limits.EVENT_DEPTH:,} levels of nesting"
                )
            parser.send(block)
            if events:
                size, depth, done = 0, 0, done + len(events)
                yield from events
                events.clear()
        parser.close()
    except (ijson.JSONError, UnicodeDecodeError) as error:
        cause = str(error).strip().partition("\n")[0][:100]
        place = f"after event {done + len(events):,}"
        raise InputError(f"{source} is cut short or is not valid JSON {place}: {cause}") from None


def _blocks(text: IO[str]) -> Iterator[bytes]:
    """None is empty, and none ends inside a number that goes on."""
    digits = b""
    while read := text.read(_BLOCK):
        block = digits + read.encode(errors="replace")
        # The pattern is ten times as slow as this test.
        if b"0" * 19 in block.translate(_DIGITS_AS_ZEROS):
            block = _LONG_NUMBER.sub(lambda number: number[0][:18], block)
        whole = block.rstrip(_DIGITS)
        digits = block[len(whole) :]
        yield from filter(None, [whole])
    yield from filter(None, [digits])
