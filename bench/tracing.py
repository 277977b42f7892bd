"""What `offloom trace` costs in time and memory: `python -m bench.tracing`."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

from bench import machine, programs

SCRIPT, SOURCE = Path(__file__).with_name("traced.py"), Path(__file__).with_name("traced.c")
PLAIN, TRACE = [*programs.COMMAND, "--virtual", "1"], [*programs.COMMAND[:-1], "trace"]
MOST_ADDED, MOST_GROWTH_NBYTES = 0.05, 1e6
CASES = {"present": "Data stays on the device", "mapped": "Each region maps 2 x 512 KiB"}


def contestants(folder: str) -> dict[str, str]:
    built = programs.contestants(folder, SOURCE)
    return {"Python": str(SCRIPT)} | {
        who[9:]: each[-1] for who, each in built.items() if who != "libomptarget"
    }


def measure(command: list[str], *arguments: object) -> list[float]:
    """The program's own figures: the mean seconds of a region, and its peak resident bytes."""
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[-1]} failed.\n{done.stderr}")
    return list(map(float, done.stdout.split()))


def calibrate(program: str, case: str) -> int:
    """The passes over the array with which a region takes a millisecond."""
    short, long = (min(measure([*PLAIN, program], case, 30, n)[0] for _ in range(2)) for n in (10, 50))
    return max(1, round(10 + 40 * (1e-3 - short) / (long - short)))


def time_added(found: dict[str, str], timeline: str, rounds: int, regions: int) -> None:
    print(f"{'':38}{'run':>10}{'trace -o':>10}{'Added':>8}")
    for who, program in found.items():
        for case, title in CASES.items():
            passes = calibrate(program, case)
            commands = [*PLAIN, program], [*TRACE, "-o", timeline, program]
            turns = [[measure(each, case, regions, passes)[0] for each in commands] for _ in range(rounds)]
            plain, traced = map(min, zip(*turns, strict=True))
            added = traced / plain - 1
            verdict = programs.verdict(added, MOST_ADDED)
            print(
                f"{who:8}{title:30}{1e3 * plain:7.3f} ms{1e3 * traced:7.3f} ms{added:+8.1%}  {verdict} 5%",
                flush=True,
            )


def cost_of_a_region(found: dict[str, str], timeline: str, rounds: int) -> None:
    """With an empty kernel, a busy machine's noise is small beside what is measured."""
    print(f"{'Regions that do no work':38}{'run':>10}{'trace -o':>10}{'Added':>10}")
    for who, program in found.items():
        for case, title in CASES.items():
            commands = [*PLAIN, program], [*TRACE, "-o", timeline, program]
            turns = [[measure(each, case, 1000, 0)[0] for each in commands] for _ in range(rounds)]
            plain, traced = (1e6 * min(each) for each in zip(*turns, strict=True))
            print(f"{who:8}{title:30}{plain:7.0f} µs{traced:7.0f} µs{traced - plain:7.0f} µs", flush=True)


def memory(found: dict[str, str], timeline: str, launches: int) -> None:
    print(f"Peak resident memory of the program after {launches // 4:,} launches, and after {launches:,}")
    for who, program in found.items():
        few, many = (
            measure([*TRACE, "-o", timeline, program], "present", n, 0)[1] for n in (launches // 4, launches)
        )
        verdict = "flat" if many - few <= MOST_GROWTH_NBYTES else "GROWS"
        print(f"{who:8}{few / 1e6:7.1f} MB{many / 1e6:7.1f} MB  {verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tracing", description=__doc__)
    add = parser.add_argument
    add("--only", choices=["Python", "GCC", "Clang"], help="one kind of program")
    add("--rounds", type=int, default=7, help="turns for each; 0 leaves time out (default: 7)")
    add("--regions", type=int, default=1000, help="of 1 ms; 0 leaves them out (default: 1000)")
    add("--launches", type=int, default=1_000_000, help="for memory; 0 leaves it out (default: 1000000)")
    options = parser.parse_args()
    if min(options.rounds, options.regions, options.launches) < 0:
        parser.error("no number can be negative")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ |= {"OFFLOOM_VIRTUAL_DEVICES": "1", "OMP_NUM_THREADS": "1"}
    print(f"{machine.describe()['cpu']}; one thread of a virtual device; best of {options.rounds} rounds")
    with tempfile.TemporaryDirectory() as folder:
        found = {who: each for who, each in contestants(folder).items() if options.only in (None, who)}
        if options.rounds:
            cost_of_a_region(found, f"{folder}/trace.json", options.rounds)
        if options.rounds and options.regions:
            time_added(found, f"{folder}/trace.json", options.rounds, options.regions)
        if options.launches:
            memory(found, f"{folder}/trace.json", options.launches)


if __name__ == "__main__":
    main()
