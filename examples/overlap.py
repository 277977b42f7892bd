"""Filters a long recording, a block at a time, so that copies overlap with compute.

Each block is sent, filtered and fetched on one of a few queues. While one block is in the kernel, the next
is on its way in and the last on its way out, and the device holds only the blocks that are under way.

    python examples/overlap.py
    OFFLOOM_VIRTUAL_DEVICES=1 python examples/overlap.py
"""

import argparse
import time

import numpy as np
from numpy.typing import NDArray

from offloom import acc, jit

Samples = NDArray[np.float64]


@jit
def convolve(signal: Samples, taps: Samples, out: Samples, block: int, queues: int) -> None:
    """`out = np.correlate(signal, taps)`. With no queues, every step waits for the one before."""
    with acc("data copyin(taps)"):
        for number, start in enumerate(range(0, len(out), block)):
            result = out[start : start + block]
            window = signal[start : start + len(result) + len(taps) - 1]
            queue = number % queues if queues else acc.async_sync  # noqa: F841 (the directive reads it)
            with acc("parallel loop copyin(window) copyout(result) async(queue)"):
                for i in range(len(result)):
                    total = 0.0
                    for k in range(len(taps)):
                        total += taps[k] * window[i + k]
                    result[i] = total
        acc("wait")


def low_pass(count: int, cutoff: float) -> Samples:
    taps: Samples = np.sinc(2 * cutoff * (np.arange(count) - (count - 1) / 2)) * np.hamming(count)
    return taps / float(taps.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description="Filters a recording, with and without overlap.")
    parser.add_argument("--samples", type=int, default=1 << 23)
    parser.add_argument("--taps", type=int, default=129)
    parser.add_argument("--blocks", type=int, default=16)
    options = parser.parse_args()

    signal = np.random.default_rng(0).normal(size=options.samples + options.taps - 1)
    taps, block = low_pass(options.taps, 0.05), -(-options.samples // options.blocks)
    expected = np.correlate(signal, taps)
    for queues, label in (0, "one step at a time"), (3, "on three queues"):
        for _ in range(2):  # the first pass compiles, and opens the streams
            out = np.zeros(options.samples)
            began = time.perf_counter()
            convolve(signal, taps, out, block, queues)
            seconds = time.perf_counter() - began
        np.testing.assert_allclose(out, expected, atol=1e-12)
        print(f"{label}: {1000 * seconds:.1f} ms, and agrees with NumPy")


if __name__ == "__main__":
    main()
