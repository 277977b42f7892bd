"""Weak scaling of examples/mpi_heat.py: every rank has the same rows, so a step should take the same time.

python -m bench.weak_scaling --ranks 1 2 4 8 --launcher "srun -n"
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

SOLVER = Path(__file__).parents[1] / "examples/mpi_heat.py"


def step_seconds(launcher: list[str], ranks: int, options: argparse.Namespace, *flags: str) -> float:
    """The slowest rank's time for a step."""
    sizes = [f"--rows={ranks * options.rows}", f"--columns={options.columns}", f"--steps={options.steps}"]
    command = [*launcher, str(ranks), sys.executable, str(SOLVER), *sizes, "--json", *flags]
    environment = {**os.environ, "OMP_NUM_THREADS": str(options.threads)}  # or one rank would take the node
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"This failed with status {done.returncode}: {shlex.join(command)}")
    figures = json.loads(done.stdout.splitlines()[-1])
    if len(figures) != ranks:
        sys.exit(f"mpi4py saw {len(figures)} of {ranks} ranks. Use the launcher of the MPI that it loads.")
    return float(max(each["seconds"] for each in figures) / options.steps)


def main() -> None:
    cpus = len(os.sched_getaffinity(0))
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1 << k for k in range(cpus.bit_length())])
    parser.add_argument(
        "--launcher", default=f"{shlex.quote(mpiexec)} -n", help="the count of ranks follows it"
    )
    parser.add_argument("--rows", type=int, default=4000, help="for each rank")
    parser.add_argument("--columns", type=int, default=4000)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--threads", type=int, default=1, help="for each rank")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gpu-aware", action="store_true")
    options = parser.parse_args()
    launcher, extra = shlex.split(options.launcher), ["--gpu-aware"] * options.gpu_aware
    if not launcher or not shutil.which(launcher[0]):
        parser.error("the launcher was not found: pip install mpi4py mpich, or give --launcher")
    if min(*options.ranks, options.rounds, options.threads) < 1:
        parser.error("ranks, rounds and threads must be at least 1")

    small = argparse.Namespace(**vars(options) | {"rows": 8, "columns": 64})
    step_seconds(launcher, max(options.ranks), small, "--verify", *extra)  # a wrong answer has no speed
    cases = [(ranks, mode) for ranks in options.ranks for mode in ("--overlap", "--no-overlap")]
    rounds = [
        [step_seconds(launcher, ranks, options, mode, "--no-verify", *extra) for ranks, mode in cases]
        for _ in range(options.rounds)
    ]
    best = dict(zip(cases, map(min, zip(*rounds, strict=True)), strict=True))
    print("| Ranks | Grid | Step, overlapped | Efficiency | Step, in turn | Efficiency |\n|" + "---|" * 6)
    for ranks in options.ranks:
        cells = [
            f"{1000 * best[ranks, mode]:.2f} ms | {best[options.ranks[0], mode] / best[ranks, mode]:.0%}"
            for mode in ("--overlap", "--no-overlap")
        ]
        print(f"| {ranks} | {ranks * options.rows} x {options.columns} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
