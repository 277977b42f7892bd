"""What a user waits for besides the loop: a call, a region on a device, and a fresh process."""

import functools
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from bench import catalog, peers, race, translate
from bench.check import WrongResult, check

CALLS = 2000
SIXTEEN = 16 / 2**24  # the scale at which triad has 16 elements
FIRST_CALL = "a = np.zeros(16)\ntriad(np.ones(16), np.ones(16), a)\nprint(a.sum(), flush=True)\n"


def repeated(call: functools.partial[object]) -> race.Turn:
    """A turn that gives the seconds of one call of triad, written out as a user would."""
    names = dict(zip("bca", call.args, strict=True), triad=call.func)
    timer = timeit.Timer("triad(b, c, a)", globals=names)
    return lambda: race.turn(lambda: timer.timeit(CALLS)) / CALLS


def call(entrants: list[str], rounds: int) -> dict[str, float]:
    """Seconds for a call with 16 elements."""
    arrays, reference = catalog.problem("triad", SIXTEEN)
    return race.race(
        {who: repeated(peers.checked(who, "triad", arrays, reference)) for who in entrants}, rounds
    )


def virtual(rounds: int) -> float:
    """Seconds for a region on a virtual device. Devices are found once, so this takes a process of its own."""
    environment = {**os.environ, "OMP_TARGET_OFFLOAD": "mandatory", "OFFLOOM_VIRTUAL_DEVICES": "1"}
    command = [sys.executable, "-m", __name__, str(rounds)]
    return float(subprocess.check_output(command, env=environment, cwd=peers.HERE.parent))


def _on_present_arrays(rounds: int) -> float:
    from offloom import omp

    (b, c, a), reference = catalog.problem("triad", SIXTEEN)
    turn = repeated(peers.load("offloom").bind("triad", [b, c, a]))
    with omp("target data map(to: b, c) map(from: a)"):
        best = race.race({"offloom": turn}, rounds)["offloom"]
        if a.any():
            raise WrongResult("the region wrote the host's array, so it did not use the present one")
    check("the virtual device", "triad", a, reference)
    return best


def first_result(script: Path, cache: str | None = None) -> float:
    """Seconds from the start of a process until it prints. Without `cache`, it finds an empty one."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | dict.fromkeys(["OFFLOOM_CACHE_DIR", "NUMBA_CACHE_DIR"], cache or empty)
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # a checkout gets the bytecode that pip gave Numba
        began = time.perf_counter()
        with subprocess.Popen([sys.executable, script], env=environment, stdout=subprocess.PIPE) as process:
            printed = process.stdout.readline()
            elapsed = time.perf_counter() - began
    if printed != b"64.0\n":
        raise WrongResult(f"{script.stem} printed {printed!r} for its first result")
    return elapsed


def startup(entrants: list[str], rounds: int) -> dict[str, float]:
    """Seconds from process start to first result, for each entrant cold and warm."""
    translations = {
        "offloom": {"cold": translate.Offloom(), "warm": translate.Offloom()},
        "numba": {"cold": translate.Numba(), "warm": translate.Numba("cache=True")},
    }
    turns = {}
    with tempfile.TemporaryDirectory() as folder:
        for who in entrants:
            for state, translation in translations[who].items():
                script = Path(folder, f"{who}_{state}.py")
                script.write_text(translation.source("triad") + FIRST_CALL)
                if state == "warm":
                    first_result(script, folder)
                turns[f"{who} {state}"] = functools.partial(
                    first_result, script, folder if state == "warm" else None
                )
        return race.race(turns, min(rounds, 3))


if __name__ == "__main__":
    print(_on_present_arrays(int(sys.argv[1])))
