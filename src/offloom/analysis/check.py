"""The tool of `offloom check`, which starts in each process of the program. See `programs.process`."""

import sys
from collections.abc import Callable

from offloom.analysis import journal
from offloom.analysis.findings import Findings
from offloom.programs import native


def start() -> Callable[[], None]:
    findings = Findings(journal.inherited().append)
    is_python = not (sys.flags.isolated and sys.flags.no_site)  # as the shim's own interpreter is
    # Each checker's `start(findings)` returns what to call at exit. A script may load compiled code too.
    endings: list[Callable[[], None]] = []
    if is_python:
        from offloom.analysis.python import checker

        endings.append(checker.start(findings))
    elif hasattr(native.program, "offloom_watch_arm"):
        from offloom.analysis.native_check import checker as native_checker

        endings.append(native_checker.start(findings))

    def finish() -> None:
        for ending in endings:
            ending()

    return finish
