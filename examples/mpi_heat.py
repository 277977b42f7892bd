"""Heat spreads through a plate that is split among MPI ranks, each of which keeps its rows on its own device.

In each step the interior, which needs nothing from other ranks, is started on a queue. While it runs, the ranks
exchange their edge rows and update those. Nothing else leaves the device until the end.

    mpiexec -n 4 python examples/mpi_heat.py
    OFFLOOM_VIRTUAL_DEVICES=2 mpiexec -n 2 offloom check examples/mpi_heat.py --rows 200 --columns 200
"""

import argparse
import json
import time
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI

from offloom import acc, jit, omp

WORLD = MPI.COMM_WORLD
ABOVE = WORLD.rank - 1 if WORLD.rank > 0 else MPI.PROC_NULL
BELOW = WORLD.rank + 1 if WORLD.rank < WORLD.size - 1 else MPI.PROC_NULL
INTERIOR = 1  # a queue


@dataclass
class Timing:
    seconds: float = 0.0
    exchange_seconds: float = 0.0
    hidden: int = 0  # exchanges that were over before the interior was


def plate(rows, columns, first, last):
    """Rows `first` to `last` of a plate with a hot edge and a hot spot, within its fixed border."""
    i, j = np.ogrid[first:last, : columns + 2]
    return 100.0 * ((i == 0) | ((i - rows / 2) ** 2 + (j - columns / 3) ** 2 < min(rows, columns) ** 2 / 16))


@jit
def relax(u, v, queue):
    """Computes the rows of `v` from those of `u`, which has one more above and below."""
    n, m = v.shape
    with acc("parallel loop collapse(2) present(u, v) async(queue)"):
        for i in range(n):
            for j in range(1, m - 1):
                v[i, j] = 0.25 * (u[i, j] + u[i + 2, j] + u[i + 1, j - 1] + u[i + 1, j + 1])


def exchange(u, gpu_aware):
    """Sends this rank's first and last rows to its neighbours, and receives theirs into the halo."""
    sides = [side for side in ((ABOVE, u[1], u[0]), (BELOW, u[-2], u[-1])) if side[0] != MPI.PROC_NULL]
    requests = []
    for rank, edge, halo in sides:
        if gpu_aware:
            with acc("host_data use_device(edge, halo)") as (edge_there, halo_there):
                requests += WORLD.Irecv(halo_there, rank), WORLD.Isend(edge_there, rank)
        else:
            acc.update_self(edge)
            requests += WORLD.Irecv(halo, rank), WORLD.Isend(edge, rank)
    MPI.Request.Waitall(requests)
    for _, _, halo in () if gpu_aware else sides:
        acc.update_device(halo)


def step(u, v, options, timing):
    if len(u) > 4:
        relax(u[1:-1], v[2:-2], INTERIOR if options.overlap else acc.async_sync)
    began = time.perf_counter()
    exchange(u, options.gpu_aware)
    timing.exchange_seconds += time.perf_counter() - began
    timing.hidden += not acc.async_test(INTERIOR)
    relax(u[:3], v[1:2], acc.async_sync)
    if len(u) > 3:
        relax(u[-3:], v[-2:-1], acc.async_sync)
    acc.wait(INTERIOR)


def solve(u, steps, options):
    """Returns this rank's rows after so many steps."""
    v, timing = u.copy(), Timing()
    with acc("data copyin(u, v)"):
        WORLD.Barrier()
        began = time.perf_counter()
        for _ in range(steps):
            step(u, v, options, timing)
            u, v = v, u
        timing.seconds = time.perf_counter() - began
        acc("update self(u[1:-1])")
    return u[1:-1], timing


def solve_with_numpy(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u[1:-1]


def parse():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--columns", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=100)
    switch = {"action": argparse.BooleanOptionalAction, "default": True}
    parser.add_argument("--overlap", **switch, help="exchange while the interior is computed")
    parser.add_argument("--verify", **switch, help="solve the whole plate with NumPy too, on rank 0")
    parser.add_argument("--gpu-aware", action="store_true", help="give MPI the device's addresses")
    parser.add_argument("--json", action="store_true", help="print each rank's figures as JSON")
    options = parser.parse_args()
    if options.rows < WORLD.size or min(options.columns, options.steps) < 1:
        parser.error("give at least one row for each rank, one column and one step")
    return options


def main():
    options = parse()
    rows, columns, steps = options.rows, options.columns, options.steps
    first, last = (rows * rank // WORLD.size for rank in (WORLD.rank, WORLD.rank + 1))
    solve(plate(rows, columns, first, last + 2), min(steps, 4), options)  # compiles
    own, timing = solve(plate(rows, columns, first, last + 2), steps, options)

    kind = acc.get_device_type()
    device = "the host" if kind == acc.device_host else f"device {acc.get_device_num(kind)}"
    figures = WORLD.gather(
        {"rows": len(own), "device": device, "threads": omp.get_max_threads(), **vars(timing)}
    )
    parts = WORLD.gather(own) if options.verify else None
    if WORLD.rank > 0:
        return
    if parts and not np.array_equal(
        np.vstack(parts), solve_with_numpy(plate(rows, columns, 0, rows + 2), steps)
    ):
        raise SystemExit("The result differs from NumPy's on the whole plate.")
    if options.json:
        print(json.dumps(figures))
        return
    print(f"Heat flow on a {rows} x {columns} grid, {steps} steps")
    print("rank   rows  on         threads  step (ms)  exchange (ms)  hidden behind the interior")
    for rank, each in enumerate(figures):
        step_ms, exchange_ms = (1000 * each[name] / steps for name in ("seconds", "exchange_seconds"))
        print(
            f"{rank:4} {each['rows']:6}  {each['device']:10} {each['threads']:7} {step_ms:10.3f} "
            f"{exchange_ms:14.3f}  {each['hidden']} of {steps} exchanges"
        )
    if parts:
        print("The same as NumPy on the whole plate, bit for bit.")


if __name__ == "__main__":
    main()
