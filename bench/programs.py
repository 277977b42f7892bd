"""What `offloom run` costs a compiled program, beside libomptarget's CPU plugin: `python -m bench.programs`."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import machine

SOURCE = Path(__file__).with_name("regions.c")
COMMAND = [sys.executable, "-c", "from offloom.cli.entry import main; main()", "run"]  # as pip's script does
MOST_ADDED_SECONDS, MOST_REGION_SECONDS = 0.08, 10e-6


def contestants(folder: str, source: Path = SOURCE) -> dict[str, list[str]]:
    """The command for each, of those whose compiler is installed."""
    found = {}
    if clang := shutil.which("clang-22") or shutil.which("clang"):
        libraries, program = Path(clang).resolve().parents[1] / "lib", f"{folder}/clang"
        flags = ["-fopenmp-targets=x86_64-pc-linux-gnu", f"-Wl,-rpath,{libraries}"]
        subprocess.run([clang, "-O2", "-fopenmp", *flags, source, "-o", program], check=True)
        found |= {"libomptarget": [program], "offloom, Clang": [*COMMAND, program]}
    if shutil.which("gcc"):
        program = f"{folder}/gcc"
        subprocess.run(["gcc", "-O2", "-fopenmp", "-foffload=disable", source, "-o", program], check=True)
        found["offloom, GCC"] = [*COMMAND, program]
    return found


def turn(command: list[str], repeats: int) -> tuple[float, float, float]:
    """Seconds for a whole run of two regions, for a region on present arrays, and for one that maps them."""
    began = time.perf_counter()
    _output(command)
    whole = time.perf_counter() - began
    present, absent = map(float, _output([*command, str(repeats)]).split())
    return whole, present, absent


def _output(command: list[str]) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(f"{command[-2:]} failed. {done.stdout}")
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.programs", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contestant (default: 7)")
    parser.add_argument("--repeats", type=int, default=10_000, help="regions in a turn (default: 10000)")
    options = parser.parse_args()
    if min(options.rounds, options.repeats) < 1:
        parser.error("--rounds and --repeats must be at least 1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder:
        commands = contestants(folder)
        for command in commands.values():  # builds the shim
            _output(command)
        rounds = [
            {who: turn(each, options.repeats) for who, each in commands.items()}
            for _ in range(options.rounds)
        ]
    best = {who: [min(turns[who][k] for turns in rounds) for k in range(3)] for who in commands}

    print(f"{machine.describe()['cpu']}; best of {options.rounds} rounds")
    print(f"{'':16}{'Whole run':>12}{'3 present arrays':>20}{'3 arrays to map':>20}")
    for who, (whole, present, absent) in best.items():
        print(f"{who:16}{1e3 * whole:9.0f} ms{1e6 * present:17.1f} µs{1e6 * absent:17.1f} µs")
    for who, (whole, present, _) in best.items():
        if who != "libomptarget":
            # Clang's program would have loaded libomptarget. GCC's starts in no time on its own.
            added = whole - (best["libomptarget"][0] if "Clang" in who else 0)
            print(
                f"{who}: adds {1e3 * added:.0f} ms at start ({verdict(added, MOST_ADDED_SECONDS)} 80 ms), ",
                end="",
            )
            print(f"{1e6 * present:.1f} µs a region ({verdict(present, MOST_REGION_SECONDS)} 10 µs)")


def verdict(figure: float, most: float) -> str:
    return "within" if figure <= most else "MISSES"


if __name__ == "__main__":
    main()
