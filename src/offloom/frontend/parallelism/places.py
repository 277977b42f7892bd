"""Who runs the code that is being translated: a team as one, or each of its threads."""

from typing import NamedTuple

from offloom.ir import nodes as ir


class Place(NamedTuple):
    has_teams: bool = False  # there may be several teams, and no loop is shared among them yet
    can_fork: bool = False  # the team acts as one here
    in_threads: bool = False  # each thread acts for itself, and can ask for its number
    together: bool = False  # and all of the team are here, so they can share a loop or meet
    size: ir.Value | None = None  # how many threads take part, if not all
    within: str = ""  # the construct around it that forbids meeting or sharing
    around: "Place | None" = None  # of a `parallel` that has one thread because of where it stands


class NeedsTeams(Exception):
    """The region is more than one loop over independent iterations, so it must be translated afresh."""


class Widened(Exception):
    """A shared scalar has been given a wider type, so the region must be translated afresh."""
