"""Maps where a pendulum comes to rest over three magnets, with one loop split among all the machine's devices.

Each pixel is a starting point, and its colour is the magnet that wins. Some take far longer than others, so
the rows are dealt out in thin bands. `nowait` lets every device work on its bands at the same time.

    python examples/all_devices.py --picture basins.png
    OFFLOOM_VIRTUAL_DEVICES=4 python examples/all_devices.py
"""

import argparse
import math
import struct
import time
import zlib
from pathlib import Path

import numpy as np

import offloom
from offloom import jit, omp

MAGNETS = np.array([[0.0, 1.0], [-(0.75**0.5), -0.5], [0.75**0.5, -0.5]])
COLOURS = np.array([[230, 159, 0], [86, 180, 233], [0, 158, 115]])
FRICTION, GRAVITY, HEIGHT, TIME_STEP, MOST_STEPS = 0.25, 0.4, 0.3, 0.04, 2000
SHADES = 16
BANDS = 4  # for each device


def swing(x, y, magnets):
    """Returns the nearest magnet once the pendulum has nearly stopped, and the steps until then."""
    vx = vy = 0.0
    for step in range(MOST_STEPS):
        ax, ay = -GRAVITY * x - FRICTION * vx, -GRAVITY * y - FRICTION * vy
        nearest, least = 0, math.inf
        for k in range(len(magnets)):
            dx, dy = magnets[k, 0] - x, magnets[k, 1] - y
            square = dx * dx + dy * dy + HEIGHT * HEIGHT
            pull = 1 / (square * math.sqrt(square))
            ax, ay = ax + pull * dx, ay + pull * dy
            if square < least:
                nearest, least = k, square
        vx, vy = vx + TIME_STEP * ax, vy + TIME_STEP * ay
        x, y = x + TIME_STEP * vx, y + TIME_STEP * vy
        if least < 0.15 and vx * vx + vy * vy < 0.5:
            return nearest, step
    return nearest, MOST_STEPS


@jit
def basins(xs, ys, magnets, picture, numbers):
    """Fills the picture, on the devices that have those numbers."""
    height = -(-len(ys) // (BANDS * len(numbers)))
    for turn, top in enumerate(range(0, len(ys), height)):
        band, heights = picture[top : top + height], ys[top : top + height]
        number = numbers[turn % len(numbers)]  # noqa: F841 (the directive reads it)
        with omp(
            "target teams loop collapse(2) device(number) nowait map(to: xs, heights, magnets) map(from: band)"
        ):
            for i in range(len(heights)):
                for j in range(len(xs)):
                    magnet, steps = swing(xs[j], heights[i], magnets)
                    band[i, j] = SHADES * magnet + min(steps // 40, SHADES - 1)
    omp("taskwait")


def write_png(path, picture):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    palette = COLOURS[:, None] * np.linspace(1, 0.25, SHADES)[:, None]
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", *picture.shape[::-1], 8, 3, 0, 0, 0),
        b"PLTE" + palette.astype(np.uint8).tobytes(),
        b"IDAT" + zlib.compress(np.pad(picture, ((0, 0), (1, 0))).tobytes(), 9),
        b"IEND",
    )
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))


def timed(size, numbers):
    xs = np.linspace(-3, 3, size)
    for _ in range(2):  # the first pass compiles
        picture = np.zeros((size, size), np.uint8)
        with offloom.record() as events:
            began = time.perf_counter()
            basins(xs, -xs, MAGNETS, picture, numbers)
            seconds = time.perf_counter() - began
    return picture, seconds, events


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", type=int, default=400)
    parser.add_argument("--picture", metavar="FILE", help="write it as a PNG")
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be at least 1")

    host = omp.get_initial_device()
    names = {device.number: device.name for device in offloom.devices()} or {host: "the host"}
    picture, seconds, events = timed(options.size, list(names))
    for number, name in names.items():
        bands = sum(event.kind == "launch" and event.device == number for event in events)
        print(f"device {number} ({name}): {bands} bands")
    expected, host_seconds, _ = timed(options.size, [host])
    if not np.array_equal(picture, expected):
        raise SystemExit(f"{np.sum(picture != expected)} pixels differ from the host's.")
    print(f"{seconds:.3f} s, against {host_seconds:.3f} s on the host. The pictures are the same.")
    if options.picture:
        write_png(options.picture, picture)


if __name__ == "__main__":
    main()
