"""`offloom doctor`, as the targets for programs and for machine files run it."""

import contextlib
import functools
import io
import json
import os
import zlib

from offloom.cli import doctor
from offloom.programs import binary, libraries
from tests.fuzz.parsers import oracles

_LIBRARIES = os.path.abspath("libraries")
_machine_of = functools.cache(binary.machine_of)

# Whatever an input names, only the stand-ins that `seeds` made are found.
os.environ["LD_LIBRARY_PATH"] = _LIBRARIES
binary.machine_of = lambda path: _machine_of(path) if os.path.dirname(path) == _LIBRARIES else None
libraries._cached = lambda name: ()


def in_file(data):
    """Return the path of a file that holds the data until the next call."""
    os.ftruncate(_descriptor(), len(data))
    os.pwrite(_descriptor(), data, 0)
    return f"/proc/self/fd/{_descriptor()}"


@functools.cache
def _descriptor():
    return os.memfd_create("input")


def judge(program, machine, data):
    """Return the checks, if the input is not refused. One input in four is shown as JSON."""
    as_json = zlib.crc32(data) >> 30 == 0
    with oracles.may_refuse(), contextlib.redirect_stdout(_terminal()) as output:
        checks = doctor.show(program, machine, as_json)
        output.seek(0)
        assert oracles.is_text(text := output.read()), ascii(text)
        assert not as_json or json.loads(text)["checks"]
        return checks
    return []


def _terminal():
    """Typer keeps every stream that it has seen, so there is one. It passes escape codes only to a terminal."""
    _output.seek(0)
    _output.truncate()
    return _output


class _Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


os.environ["NO_COLOR"] = "1"
_output = _Terminal(io.BytesIO(), "utf-8", newline="")
