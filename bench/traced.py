"""What bench.tracing runs, as it does traced.c: present|mapped REGIONS PASSES."""

import resource
import sys
import time

import numpy as np

import offloom
from offloom import omp


@offloom.jit
def repeat(a, b, regions, passes):
    for _ in range(regions):
        with omp("target map(to: b) map(tofrom: a)"):
            for _k in range(passes):
                for i in range(len(a)):
                    a[i] += b[i]


def timed(a, b, regions, passes):
    repeat(a, b, 10, passes)
    began = time.perf_counter()
    repeat(a, b, regions, passes)
    return (time.perf_counter() - began) / regions


@offloom.jit
def present(a, b, regions, passes):
    with omp("target data map(to: b) map(tofrom: a)"):
        seconds = timed(a, b, regions, passes)
    return seconds


if __name__ == "__main__":
    regions, passes = map(int, sys.argv[2:])
    a, b = np.zeros(1 << 16), np.ones(1 << 16)
    seconds = (present if sys.argv[1] == "present" else timed)(a, b, regions, passes)
    if not (a == (10 + regions) * passes).all():
        raise SystemExit("The result is wrong.")
    print(seconds, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
