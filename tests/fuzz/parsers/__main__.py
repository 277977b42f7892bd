"""Fuzzes offloom's parsers with atheris. Any input must give a result or offloom's own error, in time and memory."""

import argparse
import sys

from tests.fuzz.parsers import runner

parser = argparse.ArgumentParser("python -m tests.fuzz.parsers", description=__doc__)
parser.add_argument(
    "targets", nargs="*", metavar="TARGET", help=f"any of {', '.join(runner.TARGETS)}; or all"
)
parser.add_argument("--seconds", type=int, default=60, help="for each target")
parser.add_argument("--seed", type=int, default=0, help="0 draws one")
parser.add_argument("--replay", metavar="FILE", help="give the target this input alone")
arguments = parser.parse_args()
if unknown := set(arguments.targets) - set(runner.TARGETS):
    parser.error(f"there is no target {unknown.pop()!r}")
if arguments.replay and len(arguments.targets) != 1:
    parser.error("--replay takes one target")

failed = False
for name in arguments.targets or runner.TARGETS:
    folder = runner.ROOT / "build/fuzz-parsers" / name
    if arguments.replay:
        result = runner.replay(name, folder, arguments.replay)
    else:
        result = runner.fuzz(name, folder, f"-max_total_time={arguments.seconds}", f"-seed={arguments.seed}")
    print(f"{name}: {result}", flush=True)
    failed |= bool(result.status)
sys.exit(failed)
