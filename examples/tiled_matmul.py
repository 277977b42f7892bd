"""A matrix product in tiles. Each team keeps a tile of both operands in its scratch, a GPU's shared memory."""

import numpy as np

from offloom import jit, omp

TILE = 16


@jit
def matmul(a, b, c):
    (n, depth), m = a.shape, b.shape[1]
    with omp("target teams distribute collapse(2) thread_limit(TILE * TILE) map(to: a, b) map(from: c)"):
        for top in range(0, n, TILE):
            for left in range(0, m, TILE):
                tile_a = np.empty((TILE, TILE), a.dtype)
                tile_b = np.empty((TILE, TILE), b.dtype)
                total = np.zeros((TILE, TILE), c.dtype)
                with omp("parallel"):
                    for start in range(0, depth, TILE):
                        with omp("for collapse(2)"):  # it ends with a barrier
                            for y in range(TILE):
                                for x in range(TILE):
                                    in_a = top + y < n and start + x < depth
                                    in_b = start + y < depth and left + x < m
                                    tile_a[y, x] = a[top + y, start + x] if in_a else 0.0
                                    tile_b[y, x] = b[start + y, left + x] if in_b else 0.0
                        with omp("for collapse(2)"):
                            for y in range(TILE):
                                for x in range(TILE):
                                    part = total[y, x]
                                    for k in range(TILE):
                                        part += tile_a[y, k] * tile_b[k, x]
                                    total[y, x] = part
                    with omp("for collapse(2)"):
                        for y in range(min(TILE, n - top)):
                            for x in range(min(TILE, m - left)):
                                c[top + y, left + x] = total[y, x]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b, c = rng.random((200, 150)), rng.random((150, 90)), np.empty((200, 90))
    matmul(a, b, c)
    print(f"largest difference from NumPy: {np.abs(c - a @ b).max():.1e}")
