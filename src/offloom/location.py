"""A line of the user's source, and how errors show it."""

import sys
from types import FrameType
from typing import NamedTuple

_LONGEST_EXCERPT = 160


def printable(text: str) -> str:
    """The user's text, shortened, with nothing that a terminal would act on."""
    if len(text) > _LONGEST_EXCERPT:
        text = text[:_LONGEST_EXCERPT] + "..."
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def callers_frame() -> FrameType:
    """That of the nearest caller outside offloom."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == "offloom":
        frame = frame.f_back
    return frame


def callers_line() -> str:
    """Its "file:line"."""
    frame = callers_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Location(NamedTuple):
    file: str
    line: int
    text: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def describe(self, message: str) -> str:
        """The message, after the file and line number and above the line itself."""
        excerpt = printable(self.text.strip())
        return f"{self}: {message}" + (f"\n    {excerpt}" if excerpt else "")
