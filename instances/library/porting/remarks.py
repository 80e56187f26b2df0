"""What became of each part of a CK instance."""

from dataclasses import dataclass, field


class NoCounterpart(Exception):
    """The string is well formed, but nothing in ckprof does its job. The message says why."""


@dataclass
class Remarks:
    carried: list[str] = field(default_factory=list)
    adapted: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        return [
            *([f"carried over: {'; '.join(self.carried)}"] if self.carried else []),
            *(f"adapted: {text}" for text in self.adapted),
            *(f"no counterpart: {text}" for text in self.dropped),
        ]
