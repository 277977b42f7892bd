"""Times contestants in turns."""

import statistics
import time
from collections.abc import Callable

WARM_UP_S = 0.02  # for each round, before any timing: an idle GPU lowers its clocks


def medians(contestants: dict[str, Callable[[], object]], rounds: int, batch: int) -> dict[str, float]:
    """Seconds for a call: the median over the rounds of a batch's mean. Each call must wait for its own work."""
    for run in contestants.values():  # which may compile
        run()
    began = time.perf_counter()
    while time.perf_counter() - began < WARM_UP_S * rounds:
        for run in contestants.values():
            run()
    samples: dict[str, list[float]] = {who: [] for who in contestants}
    for _ in range(rounds):
        for who, run in contestants.items():
            began = time.perf_counter()
            for _ in range(batch):
                run()
            samples[who].append((time.perf_counter() - began) / batch)
    return {who: statistics.median(seconds) for who, seconds in samples.items()}
