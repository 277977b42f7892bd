"""Times offloom beside its peers, in turns within one process, and checks every result."""

import argparse
import statistics
import time
from collections.abc import Callable

import offloom
from bench import kernels, memory, peers
from bench.applied import kernels as applied_kernels
from bench.applied import problems as applied
from bench.baseline import problems as baseline
from bench.check import check
from offloom import omp

KERNELS = baseline.KERNELS + applied.KERNELS
PAUSE_S = 0.03  # lets the last contestant's threads stop spinning


def race(
    name: str, contestants: dict[str, Callable[..., object]], rounds: int
) -> tuple[dict[str, float], int]:
    """Each contestant's best time in seconds, and offloom's memory beyond the arrays."""
    arrays, reference = (baseline if name in baseline.KERNELS else applied).problem(name)
    for who, function in contestants.items():
        arrays[-1][...] = 0
        function(*arrays)
        check(who, name, arrays[-1], reference, fused=who == "gcc")
    best = dict.fromkeys(contestants, float("inf"))
    with omp("target data map(to: arrays)"):  # on a GPU, time the kernel and not the bus
        for _ in range(rounds):
            for who, function in contestants.items():
                time.sleep(PAUSE_S)
                for _ in range(2):  # the first call wakes its threads
                    began = time.perf_counter()
                    function(*arrays)
                    best[who] = min(best[who], time.perf_counter() - began)
    return best, memory.overhead_nbytes(name, arrays) if name in baseline.KERNELS else 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help=f"some of: {' '.join(KERNELS)}")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--peers", nargs="+", choices=["gcc", "numba"], default=["numba"])
    options = parser.parse_args()
    if unknown := set(options.kernels) - set(KERNELS):
        parser.error(f"no such kernel: {', '.join(sorted(unknown))}")

    rivals = {}
    for who in options.peers:
        if peer := getattr(peers, who)():
            rivals[who] = peer
        else:
            print(f"{who} is not installed, so it is left out.")
    gpus = offloom.devices()
    where = f"{gpus[omp.get_default_device()].name}, data resident" if gpus else "the host"
    print(f"offloom on {where}; {omp.get_max_threads()} host threads; best of {2 * options.rounds}\n")
    print(
        f"{'':14}{'offloom ms':>11}",
        *(f"{who + ' ms':>10}{'speed-up':>10}" for who in rivals),
        f"{'extra MB':>10}",
    )
    ratios: dict[str, list[float]] = {who: [] for who in rivals}
    for name in options.kernels or KERNELS:
        contestants = {"offloom": getattr(kernels if name in baseline.KERNELS else applied_kernels, name)} | {
            who: peer(name) for who, peer in rivals.items()
        }
        best, overhead = race(name, contestants, options.rounds)
        for who in rivals:
            ratios[who].append(best[who] / best["offloom"])
        columns = (f"{1e3 * best[who]:10.2f}{ratios[who][-1]:9.2f}x" for who in rivals)
        print(f"{name:14}{1e3 * best['offloom']:11.2f}", *columns, f"{overhead / 1e6:10.0f}", flush=True)
    for title, summary in ("geometric mean", statistics.geometric_mean), ("least", min):
        print(f"{title:25}", *(f"{summary(ratios[who]):19.2f}x" for who in rivals))


main()
