"""Times contestants in turns, so that a slow spell of the machine falls on all of them."""

import math
import time
from collections.abc import Callable
from pathlib import Path

Turn = Callable[[], float]
TURN_S = 0.04  # beside this, waking the threads costs little


def settle() -> None:
    """Waits until this process's other threads stop spinning, as they would take the next contestant's cores."""
    deadline = time.monotonic() + 0.3
    while _running_threads() > 1 and time.monotonic() < deadline:
        time.sleep(0.002)


def _running_threads() -> int:
    try:
        stats = [path.read_text() for path in Path("/proc/self/task").glob("*/stat")]
    except OSError:  # one has just ended
        return 2
    return sum(stat.rpartition(")")[2].split()[0] == "R" for stat in stats)


def turn(call: Callable[[], object]) -> float:
    """The best of three calls in seconds, or of fewer long ones. The first wakes the threads."""
    best, deadline = math.inf, time.perf_counter() + TURN_S
    for _ in range(3):
        began = time.perf_counter()
        call()
        best = min(best, time.perf_counter() - began)
        if time.perf_counter() > deadline:
            break
    settle()
    return best


def race(turns: dict[str, Turn], rounds: int, challengers: frozenset[str] = frozenset()) -> dict[str, float]:
    """Each contestant's best time in seconds.

    Only the fastest of the `challengers` matters, so after two rounds those far behind it retire.
    """
    best = dict.fromkeys(turns, math.inf)
    settle()
    for done in range(rounds):
        leader = min((best[who] for who in challengers), default=math.inf)
        for who, take_turn in turns.items():
            if done < 2 or who not in challengers or best[who] < 1.5 * leader:
                best[who] = min(best[who], take_turn())
    return best
