"""What `offloom check` costs a compiled program, beside `offloom run`: `python -m bench.checked_programs`."""

import argparse
import os
import subprocess
import tempfile
import time

from bench import machine
from bench.programs import COMMAND

SOURCE = """
#include <stdlib.h>
int main(int count, char **words) {
    long n = atol(words[1]), launches = atol(words[2]);
    double *x = malloc(8 * n), *y = malloc(8 * n);
    for (long i = 0; i < n; i++) x[i] = y[i] = 1;
    #pragma omp target data map(to: x[:n]) map(y[:n])
    for (long k = 0; k < launches; k++) {
        #pragma omp target map(to: x[:n]) map(y[:n])
        for (long i = 0; i < n; i++) y[i] += x[i];
    }
    return y[n - 1] != launches + 1;
}"""
LARGE = 1 << 23
MOST_SLOWDOWN, MOST_MEMORY, MOST_GROWTH_NBYTES = 3, 4, 4 << 20


def turn(verb: str, program: str, elements: int, launches: int) -> tuple[float, int]:
    """The seconds of a whole run, and its peak resident bytes."""
    began = time.perf_counter()
    command = [*COMMAND[:-1], verb, program, str(elements), str(launches)]
    child = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        raise SystemExit(f"{command[-4:]} failed, or had findings.")
    return time.perf_counter() - began, usage.ru_maxrss << 10


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.checked_programs", description=__doc__)
    parser.add_argument(
        "--launches", type=int, default=1_000_000, help="of the small region (default: 1000000)"
    )
    many = parser.parse_args().launches
    if many < 10:
        parser.error("--launches must be at least 10")
    print(machine.describe()["cpu"])
    with tempfile.TemporaryDirectory() as folder:
        program, peaks = f"{folder}/program", []
        build = ["gcc", "-O2", "-fopenmp", "-foffload=disable", "-xc", "-", "-o", program]
        subprocess.run(build, input=SOURCE, text=True, check=True)
        turn("check", program, 16, 1)  # builds the shim
        for size in (LARGE, 50), (16, many // 10), (16, many):
            (plain, plain_peak), (checked, peak) = (turn(verb, program, *size) for verb in ("run", "check"))
            peaks.append((plain_peak, peak))
            print(
                f"{size[1]} launches on {size[0]} elements: run {plain:.2f} s, check {checked:.2f} s, ",
                end="",
            )
            print(_verdict(checked / plain, MOST_SLOWDOWN, "x"))
    print(
        "Memory added, over the mapped data:",
        _verdict((peaks[0][1] - peaks[0][0]) / (16 * LARGE), MOST_MEMORY, "x"),
    )
    print(
        "Growth with ten times the launches:",
        _verdict((peaks[2][1] - peaks[1][1]) / 2**20, MOST_GROWTH_NBYTES >> 20, " MiB"),
    )


def _verdict(figure: float, most: int, unit: str) -> str:
    return f"{figure:.1f}{unit} ({'within' if figure <= most else 'MISSES'} {most}{unit})"


if __name__ == "__main__":
    main()
