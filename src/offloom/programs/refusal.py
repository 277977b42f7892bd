"""The error for what `offloom run` cannot run correctly."""

from offloom.errors import OffloadError


class Refusal(OffloadError):
    """The program may be right, but would not run correctly here. The exit status is 2."""
