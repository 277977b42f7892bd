"""Loops from applied work, as a scientist would write them, with offloom's default options.

The peers' Python versions are derived from this text (see bench/translate.py).
"""

import math

import numpy as np

from offloom import jit, omp


@jit
def heat3d(u, v):
    """A step of the heat equation: the 7-point stencil."""
    nx, ny, nz = u.shape
    with omp("target teams distribute parallel for collapse(3)"):
        for i in range(1, nx - 1):
            for j in range(1, ny - 1):
                for k in range(1, nz - 1):
                    around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
                    around += u[i, j, k - 1] + u[i, j, k + 1]
                    v[i, j, k] = u[i, j, k] + 0.1 * (around - 6.0 * u[i, j, k])


@jit
def wave3d(before, u, courant2, c, after):
    """A step of the acoustic wave equation, of eighth order in space."""
    nx, ny, nz = u.shape
    with omp("target teams distribute parallel for collapse(3)"):
        for i in range(4, nx - 4):
            for j in range(4, ny - 4):
                for k in range(4, nz - 4):
                    laplacian = 3.0 * c[0] * u[i, j, k]
                    for r in range(1, 5):
                        x = u[i - r, j, k] + u[i + r, j, k]
                        y = u[i, j - r, k] + u[i, j + r, k]
                        z = u[i, j, k - r] + u[i, j, k + r]
                        laplacian += c[r] * (x + y + z)
                    after[i, j, k] = 2.0 * u[i, j, k] - before[i, j, k] + courant2[i, j, k] * laplacian


@jit
def convolve2d(image, weights, out):
    height, width = out.shape
    rows, columns = weights.shape
    with omp("target teams distribute parallel for collapse(2)"):
        for i in range(height):
            for j in range(width):
                total = 0.0
                for a in range(rows):
                    for b in range(columns):
                        total += weights[a, b] * image[i + a, j + b]
                out[i, j] = total


@jit
def fir(x, taps, y):
    m = len(taps)
    with omp("target teams distribute parallel for"):
        for i in range(m - 1, len(x)):
            total = 0.0
            for k in range(m):
                total += taps[k] * x[i - k]
            y[i] = total


@jit
def lennard_jones(position, box, force):
    """Forces between all pairs within a cut-off, in a periodic box."""
    n = len(position)
    cutoff = 2.5
    with omp("target teams distribute parallel for"):
        for i in range(n):
            fx = fy = fz = 0.0
            for j in range(n):
                dx = position[i, 0] - position[j, 0]
                dy = position[i, 1] - position[j, 1]
                dz = position[i, 2] - position[j, 2]
                dx -= box[0] * np.rint(dx / box[0])
                dy -= box[1] * np.rint(dy / box[1])
                dz -= box[2] * np.rint(dz / box[2])
                r2 = dx * dx + dy * dy + dz * dz
                if j != i and r2 < cutoff * cutoff:
                    inverse6 = 1.0 / (r2 * r2 * r2)
                    f = 24.0 * inverse6 * (2.0 * inverse6 - 1.0) / r2
                    fx += f * dx
                    fy += f * dy
                    fz += f * dz
            force[i, 0], force[i, 1], force[i, 2] = fx, fy, fz


@jit
def kepler(mean, eccentricity, anomaly):
    """Solves Kepler's equation by Newton's method."""
    with omp("target teams distribute parallel for"):
        for i in range(len(mean)):
            e = eccentricity[i]
            x = mean[i] if e < 0.8 else math.pi
            for _ in range(50):
                step = (x - e * math.sin(x) - mean[i]) / (1.0 - e * math.cos(x))
                x -= step
                if abs(step) < 1e-12:
                    break
            anomaly[i] = x


@jit
def collatz(start, steps):
    with omp("target teams distribute parallel for"):
        for i in range(len(start)):
            x = start[i]
            count = 0
            while x != 1:
                x = x // 2 if x % 2 == 0 else 3 * x + 1
                count += 1
            steps[i] = count


@jit
def softmax(x, out):
    rows, columns = x.shape
    with omp("target teams distribute parallel for"):
        for i in range(rows):
            largest = x[i, 0]
            for j in range(1, columns):
                largest = max(largest, x[i, j])
            total = 0.0
            for j in range(columns):
                out[i, j] = math.exp(x[i, j] - largest)
                total += out[i, j]
            for j in range(columns):
                out[i, j] /= total


@jit
def row_variance(x, variance):
    rows, columns = x.shape
    with omp("target teams distribute parallel for"):
        for i in range(rows):
            total = 0.0
            for j in range(columns):
                total += x[i, j]
            mean = total / columns
            squares = 0.0
            for j in range(columns):
                squares += (x[i, j] - mean) ** 2
            variance[i] = squares / (columns - 1)


@jit
def nearest_centroid(points, centroids, label):
    """The assignment step of k-means."""
    n, dimensions = points.shape
    with omp("target teams distribute parallel for"):
        for i in range(n):
            nearest, least = 0, math.inf
            for c in range(len(centroids)):
                distance = 0.0
                for d in range(dimensions):
                    distance += (points[i, d] - centroids[c, d]) ** 2
                if distance < least:
                    nearest, least = c, distance
            label[i] = nearest


@jit
def interpolate(x, table, y):
    """Linear interpolation in an evenly spaced table, which is extrapolated at its ends."""
    low, high = -4.0, 4.0
    last = len(table) - 1
    scale = last / (high - low)
    with omp("target teams distribute parallel for"):
        for i in range(len(x)):
            t = (x[i] - low) * scale
            k = min(max(int(t), 0), last - 1)
            y[i] = table[k] + (t - k) * (table[k + 1] - table[k])


@jit
def push(particles, e, b, moved):
    """A step of charged particles, an array of structures, in uniform electric and magnetic fields."""
    dt = 0.01
    with omp("target teams distribute parallel for"):
        for i in range(len(particles)):
            p = particles[i]
            kick = dt * p["charge"] / p["mass"]
            vx = p["vx"] + kick * (e[0] + p["vy"] * b[2] - p["vz"] * b[1])
            vy = p["vy"] + kick * (e[1] + p["vz"] * b[0] - p["vx"] * b[2])
            vz = p["vz"] + kick * (e[2] + p["vx"] * b[1] - p["vy"] * b[0])
            moved[i]["x"] = p["x"] + dt * vx
            moved[i]["y"] = p["y"] + dt * vy
            moved[i]["z"] = p["z"] + dt * vz
            moved[i]["vx"] = vx
            moved[i]["vy"] = vy
            moved[i]["vz"] = vz


@jit
def histogram(x, counts):
    low, high = -4.0, 4.0
    scale = len(counts) / (high - low)
    with omp("target teams distribute parallel for reduction(+: counts)"):
        for i in range(len(x)):
            if low <= x[i] < high:
                counts[int((x[i] - low) * scale)] += 1


@jit
def transpose(a, b):
    rows, columns = a.shape
    with omp("target teams distribute parallel for collapse(2)"):
        for i in range(rows):
            for j in range(columns):
                b[j, i] = a[i, j]


@jit
def luminance(red, green, blue, grey):
    """The inputs are non-contiguous: the channels of a cropped image."""
    height, width = grey.shape
    with omp("target teams distribute parallel for collapse(2)"):
        for i in range(height):
            for j in range(width):
                grey[i, j] = 0.2126 * red[i, j] + 0.7152 * green[i, j] + 0.0722 * blue[i, j]


@jit
def matmul3x3(a, b, c):
    with omp("target teams distribute parallel for"):
        for n in range(len(a)):
            for i in range(3):
                for j in range(3):
                    total = 0.0
                    for k in range(3):
                        total += a[n, i, k] * b[n, k, j]
                    c[n, i, j] = total
