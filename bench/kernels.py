"""The baseline's eight C loops, line for line, with offloom's default options."""

import math

import numpy as np

from offloom import jit, omp


@jit
def triad(b, c, a):
    with omp("target teams distribute parallel for"):
        for i in range(len(a)):
            a[i] = b[i] + 3.0 * c[i]


@jit
def dot(b, c, out):
    s = 0.0
    with omp("target teams distribute parallel for reduction(+: s)"):
        for i in range(len(b)):
            s += b[i] * c[i]
    out[0] = s


@jit
def jacobi(u, v):
    n = len(u)
    with omp("target teams distribute parallel for collapse(2)"):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                v[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


@jit
def matmul(a, b, c):
    n = len(a)
    with omp("target teams distribute parallel for collapse(2)"):
        for i in range(n):
            for j in range(n):
                s = 0.0
                for k in range(n):
                    s += a[i, k] * b[k, j]
                c[i, j] = s


@jit
def nbody(x, y, z, m, acc):
    n = len(x)
    with omp("target teams distribute parallel for"):
        for i in range(n):
            ax = ay = az = 0.0
            for j in range(n):
                dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
                inv = 1.0 / np.sqrt(dx * dx + dy * dy + dz * dz + 0.01)  # sqrtf; math.sqrt is a double
                w = m[j] * inv * inv * inv
                ax += w * dx
                ay += w * dy
                az += w * dz
            acc[0, i], acc[1, i], acc[2, i] = ax, ay, az


@jit
def blackscholes(s, k, t, out):
    with omp("target teams distribute parallel for"):
        for i in range(len(s)):
            vt = 0.3 * math.sqrt(t[i])
            d1 = (math.log(s[i] / k[i]) + 0.065 * t[i]) / vt
            n1 = 0.5 + 0.5 * math.erf(d1 * 0.7071067811865476)
            n2 = 0.5 + 0.5 * math.erf((d1 - vt) * 0.7071067811865476)
            out[i] = s[i] * n1 - k[i] * math.exp(-0.02 * t[i]) * n2


@jit
def mandelbrot(out):
    n = len(out)
    with omp("target teams distribute parallel for collapse(2)"):
        for i in range(n):
            for j in range(n):
                cr, ci, zr, zi = j * (3.0 / n) - 2.0, i * (3.0 / n) - 1.5, 0.0, 0.0
                it = 0
                while it < 256 and zr * zr + zi * zi <= 4.0:
                    zr, zi = zr * zr - zi * zi + cr, 2.0 * zr * zi + ci
                    it += 1
                out[i, j] = it


@jit
def spmv(ptr, col, val, x, y):
    with omp("target teams distribute parallel for"):
        for i in range(len(y)):
            s = 0.0
            for p in range(ptr[i], ptr[i + 1]):
                s += val[p] * x[col[p]]
            y[i] = s
