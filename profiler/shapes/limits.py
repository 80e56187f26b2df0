"""How much a source may hold. docs/shapes.md states each of these."""

SOURCE_BYTES = 2_000_000_000
LINE_CHARACTERS = 1_000_000
PROBLEMS = 100_000
INCLUDE_DEPTH = 16
INCLUDES = 10_000
# Of one event of a trace, or of what stands before or after the events.
EVENT_BYTES = 10_000_000
EVENT_DEPTH = 1_000
# Of one call in cuDNN's log.
RECORD_LINES = 50_000
# Values in a benchdnn option's list of types or tags.
LISTED = 100
# A table's header is looked for in this many lines.
HEADER_LINES = 200
# How many parsed lines are kept: a source repeats a few hundred of them a million times.
REMEMBERED = PROBLEMS
