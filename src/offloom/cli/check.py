"""`offloom check`"""

import json
import os
import sys

from offloom import environment
from offloom.analysis.findings import Findings
from offloom.cli import supervisor
from offloom.programs.refusal import Refusal
from offloom.progress import Progress


def run(program: str, arguments: list[str], report: str | None) -> bool:
    """Run the program and report. Tell whether all is well."""
    if report is not None:
        report = supervisor.own_path(report)
        if os.path.realpath(report) == os.path.realpath(program):
            raise Refusal(f"the report would overwrite {program!r}. Give --report another file.")
        _write(report, "")  # a long run should not end in finding that this cannot be done
    has_devices = environment.asks_for_virtual_devices()
    outcome = supervisor.supervise(program, arguments, "offloom.analysis.check", None if has_devices else 1)

    findings = Findings()
    with Progress("Gathering the findings"):
        for record in outcome.records:
            findings.replay(record)
    if outcome.failure:
        findings.note(outcome.failure)
    rank = supervisor.rank()
    sys.stderr.write(findings.text("offloom check" if rank is None else f"offloom check, rank {rank}"))
    if report is not None:
        _write(report, json.dumps({**findings.to_json(), "status": outcome.status}, indent=2) + "\n")
    if findings and not outcome.status:
        supervisor.outlast_other_ranks()
    return not findings and not outcome.status


def _write(path: str, text: str) -> None:
    try:
        with open(path, "w") as file:
            file.write(text)
    except OSError as error:
        raise Refusal(f"cannot write the report to {path!r}: {error.strerror}.") from None
