"""What must hold of whatever is said about an input."""

import contextlib
import re

from offloom.errors import OffloadError

LONGEST_MESSAGE = 1500
SHELL_CODE = "$(x)"  # which inputs hold, and which must never be active in a suggested command


def is_text(output):
    """A terminal would act on none of it."""
    return output.replace("\n", "").isprintable()


def check_message(message):
    assert 0 < len(message) <= LONGEST_MESSAGE and is_text(message), ascii(message)


def check_command(command):
    assert SHELL_CODE not in re.sub(r"""'[^']*'|"'\"""", "", command), ascii(command)


@contextlib.contextmanager
def may_refuse(kind=OffloadError):
    try:
        yield
    except kind as error:
        check_message(str(error))
