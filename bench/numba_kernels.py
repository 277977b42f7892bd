"""The baseline's eight loops for parallel Numba, with its default options."""

import math

import numpy as np
from numba import njit, prange

parallel = njit(parallel=True)


@parallel
def triad(b, c, a):
    for i in prange(len(a)):
        a[i] = b[i] + 3.0 * c[i]


@parallel
def dot(b, c, out):
    s = 0.0
    for i in prange(len(b)):
        s += b[i] * c[i]
    out[0] = s


@parallel
def jacobi(u, v):
    n = len(u)
    for i in prange(1, n - 1):
        for j in range(1, n - 1):
            v[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


@parallel
def matmul(a, b, c):
    n = len(a)
    for i in prange(n):
        for j in range(n):
            s = 0.0
            for k in range(n):
                s += a[i, k] * b[k, j]
            c[i, j] = s


@parallel
def nbody(x, y, z, m, acc):
    n = len(x)
    for i in prange(n):
        ax = ay = az = np.float32(0)  # Numba would widen a bare literal to float64
        for j in range(n):
            dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
            inv = np.float32(1) / math.sqrt(dx * dx + dy * dy + dz * dz + np.float32(0.01))
            w = m[j] * inv * inv * inv
            ax += w * dx
            ay += w * dy
            az += w * dz
        acc[0, i], acc[1, i], acc[2, i] = ax, ay, az


@parallel
def blackscholes(s, k, t, out):
    for i in prange(len(s)):
        vt = 0.3 * math.sqrt(t[i])
        d1 = (math.log(s[i] / k[i]) + 0.065 * t[i]) / vt
        n1 = 0.5 + 0.5 * math.erf(d1 * 0.7071067811865476)
        n2 = 0.5 + 0.5 * math.erf((d1 - vt) * 0.7071067811865476)
        out[i] = s[i] * n1 - k[i] * math.exp(-0.02 * t[i]) * n2


@parallel
def mandelbrot(out):
    n = len(out)
    for i in prange(n):
        for j in range(n):
            cr, ci, zr, zi = j * (3.0 / n) - 2.0, i * (3.0 / n) - 1.5, 0.0, 0.0
            it = 0
            while it < 256 and zr * zr + zi * zi <= 4.0:
                zr, zi = zr * zr - zi * zi + cr, 2.0 * zr * zi + ci
                it += 1
            out[i, j] = it


@parallel
def spmv(ptr, col, val, x, y):
    for i in prange(len(y)):
        s = 0.0
        for p in range(ptr[i], ptr[i + 1]):
            s += val[p] * x[col[p]]
        y[i] = s
