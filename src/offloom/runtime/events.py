"""A record of what the runtime does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

EventKind = Literal["compile", "alloc", "free", "to_device", "from_device", "launch"]


@dataclass(frozen=True, slots=True)
class Event:
    """One thing done on the device with that number, for the directive at `location` ("file:line")."""

    kind: EventKind
    device: int
    nbytes: int = 0
    name: str = ""
    location: str = ""
    seconds: float = 0.0
    teams: int | None = None  # of a launch
    threads: int | None = None


# One listener for each open recording. Hot paths test this before they read a clock.
recordings: list[Callable[[Event], None]] = []


def emit(event: Event) -> None:
    """Add an event to every open recording."""
    for listener in recordings.copy():  # another thread may be closing one
        listener(event)


@contextmanager
def record() -> Iterator[list[Event]]:
    """Give a live list of what the runtime does, in any thread, until the block ends."""
    events: list[Event] = []
    recordings.append(events.append)
    try:
        yield events
    finally:
        recordings.remove(events.append)
