"""Runs a program with a tool in it, and outlives it, so that there is a report however it ends."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from offloom.analysis import journal
from offloom.errors import OffloadError
from offloom.programs import command
from offloom.programs.refusal import Refusal

_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_SENT_BY_TERMINAL = 0x80  # SI_KERNEL: the program has had the signal too
_RANKS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Outcome(NamedTuple):
    status: int  # minus the signal, if one ended the program
    records: list[list[Any]]  # of the journal

    @property
    def failure(self) -> str:
        if self.status < 0:
            return f"The program was ended by signal {-self.status} ({signal.strsignal(-self.status)})."
        return f"The program failed with exit status {self.status}." if self.status else ""


def supervise(
    program: str,
    arguments: list[str],
    tool: str,
    virtual: int | None,
    meanwhile: Callable[[], None] = lambda: None,
) -> Outcome:
    """Raise a Refusal if the program cannot be started. `tool` is as in `programs.process`."""
    awaited = {signal.SIGCHLD, *_PASSED_ON}
    with tempfile.NamedTemporaryFile(prefix="offloom-journal-") as file:
        log = journal.Journal(file.name)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # were it ignored, the status would be lost
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)  # until this process ends, with its report
        if not (child := os.fork()):
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            _become(program, arguments, tool, virtual, log)
        meanwhile()
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            received = signal.sigwaitinfo(awaited)
            if received.si_signo != signal.SIGCHLD and received.si_code != _SENT_BY_TERMINAL:
                os.kill(child, received.si_signo)
        records = list(log)
    for tag, *fields in records:
        if tag == "refusal":
            raise Refusal(*fields)
    return Outcome(os.waitstatus_to_exitcode(ended[1]), records)


def _become(
    program: str, arguments: list[str], tool: str, virtual: int | None, log: journal.Journal
) -> NoReturn:
    try:
        os.environ[journal.VARIABLE] = log.path
        command.run(program, arguments, virtual, tool)
    except OffloadError as error:
        log.append(["refusal", str(error)])
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def rank() -> int | None:
    """Return this process's rank, if a launcher started several."""
    number, size = place_in_job()
    return number if size > 1 else None


def place_in_job() -> tuple[int, int]:
    """Return this process's rank, and how many there are."""
    for rank_name, size_name in _RANKS:
        number, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
        if number.isdecimal() and size.isdecimal():
            return int(number), int(size)
    return 0, 1


def own_path(path: str) -> str:
    """Return the file for this rank: "report.json" for the first, then "report.1.json"."""
    stem, extension = os.path.splitext(path)
    return f"{stem}.{rank()}{extension}" if rank() and not path.startswith("/dev/") else path
