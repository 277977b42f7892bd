"""`offloom trace`"""

import os
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from offloom.analysis.trace import ledger
from offloom.cli import supervisor
from offloom.programs.refusal import Refusal
from offloom.progress import Progress
from offloom.runtime.settings import place_in_job


def run(program: str, arguments: list[str], output: str | None, report: str | None) -> NoReturn:
    """Run the program, report, and end as it did."""
    report = report and supervisor.own_path(report)
    _check_files(program, {"-o": output, "--report": report})
    rank = supervisor.rank()
    with tempfile.TemporaryDirectory(prefix="offloom-trace-", ignore_cleanup_errors=True) as folder:
        os.environ.update({ledger.FOLDER: folder, ledger.TIMELINE: "1" if output else ""})
        began = time.time()
        outcome = supervisor.supervise(program, arguments, "offloom.analysis.trace.tool", None, _prepare)
        import json

        from offloom.analysis.trace import timeline
        from offloom.analysis.trace.report import Report

        devices = {fields[0]: (fields[1], fields[2]) for tag, *fields in outcome.records if tag == "Device"}
        notes = [fields[0] for tag, *fields in outcome.records if tag == "note"]
        with Progress("Finding the trace's source lines and totals"):
            processes = ledger.read(outcome.records, _lines(outcome.records, notes))
            found = Report(processes, devices, filter(None, [*notes, outcome.failure]))
        sys.stderr.write(found.text("offloom trace" if rank is None else f"offloom trace, rank {rank}"))
        if report:
            with _writing(report), open(report, "w") as file:
                print(json.dumps({**found.to_json(), "status": outcome.status}, indent=2), file=file)
        if output:
            with _writing(output), Progress(f"Writing {output}"):
                timeline.write(output, processes, devices, program, began, *place_in_job())
    _end(outcome.status)


def _check_files(program: str, files: dict[str, str | None]) -> None:
    """A long run should not end in finding that its results cannot be written."""
    taken = {os.path.realpath(program): repr(program)}
    for option, path in files.items():
        if path is not None:
            if other := taken.get(os.path.realpath(path)):
                raise Refusal(f"{option} would overwrite {other}. Give it another file.")
            taken[os.path.realpath(path)] = f"the file of {option}"
            with _writing(path), open(path, "a"):  # another rank may have written already
                pass


@contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(f"cannot write to {path!r}: {error.strerror}.") from None


def _prepare() -> None:
    import offloom.analysis.trace.timeline  # noqa: F401  # with the report, while the program starts


def _lines(records: list[list[Any]], notes: list[str]) -> dict[str, str]:
    """Return "file:line" for the addresses of a compiled program's directives."""
    origins = {fields[0]: fields[1:] for tag, *fields in records if tag == "Origin"}
    if not origins:
        return {}
    from offloom.programs import sources

    try:
        return {location: sources.line_in(*origin) or location for location, origin in origins.items()}
    except Exception as error:  # the rest of the report is still of use
        notes.append(f"The program's debugging information cannot be read: {error!r}.")
        return {}


def _end(status: int) -> NoReturn:
    if status < 0:
        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the program's own is the one to keep
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)
