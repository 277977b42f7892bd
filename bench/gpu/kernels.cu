// The benchmark's loops in plain CUDA C: a thread for each iteration, int indices, no checks.
// Each takes its arrays, and then the integers that suite.py lists for it.
#define KERNEL extern "C" __global__ void
#define IN(type) const type *__restrict__
#define OUT(type) type *__restrict__
#define X int(blockIdx.x * blockDim.x + threadIdx.x)
#define Y int(blockIdx.y * blockDim.y + threadIdx.y)
#define Z int(blockIdx.z)

KERNEL triad(IN(double) b, IN(double) c, OUT(double) a, int n) {
  int i = X;
  if (i < n) a[i] = b[i] + 3.0 * c[i];
}

KERNEL dot(IN(double) b, IN(double) c, OUT(double) out, int n) {
  __shared__ double warps[8];
  double s = 0;
  for (int i = X; i < n; i += gridDim.x * blockDim.x) s += b[i] * c[i];
  for (int distance = 16; distance; distance /= 2) s += __shfl_down_sync(~0u, s, distance);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = s;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int w = 1; w < 8; w++) s += warps[w];
    atomicAdd(out, s);
  }
}

KERNEL jacobi(IN(double) u, OUT(double) v, int n) {
  int i = Y + 1, j = X + 1, p = i * n + j;
  if (i < n - 1 && j < n - 1) v[p] = 0.25 * (u[p - n] + u[p + n] + u[p - 1] + u[p + 1]);
}

KERNEL matmul(IN(double) a, IN(double) b, OUT(double) c, int n) {
  int i = Y, j = X;
  if (i >= n || j >= n) return;
  double s = 0;
  for (int k = 0; k < n; k++) s += a[i * n + k] * b[k * n + j];
  c[i * n + j] = s;
}

KERNEL nbody(IN(float) x, IN(float) y, IN(float) z, IN(float) m, OUT(float) acc, int n) {
  int i = X;
  if (i >= n) return;
  float ax = 0, ay = 0, az = 0;
  for (int j = 0; j < n; j++) {
    float dx = x[j] - x[i], dy = y[j] - y[i], dz = z[j] - z[i];
    float inv = 1.0f / sqrtf(dx * dx + dy * dy + dz * dz + 0.01f);
    float w = m[j] * inv * inv * inv;
    ax += w * dx, ay += w * dy, az += w * dz;
  }
  acc[i] = ax, acc[n + i] = ay, acc[2 * n + i] = az;
}

KERNEL blackscholes(IN(double) s, IN(double) k, IN(double) t, OUT(double) out, int n) {
  int i = X;
  if (i >= n) return;
  double vt = 0.3 * sqrt(t[i]);
  double d1 = (log(s[i] / k[i]) + 0.065 * t[i]) / vt;
  double n1 = 0.5 + 0.5 * erf(d1 * 0.7071067811865476);
  double n2 = 0.5 + 0.5 * erf((d1 - vt) * 0.7071067811865476);
  out[i] = s[i] * n1 - k[i] * exp(-0.02 * t[i]) * n2;
}

KERNEL mandelbrot(OUT(int) out, int n) {
  int i = Y, j = X, it = 0;
  if (i >= n || j >= n) return;
  double cr = j * (3.0 / n) - 2.0, ci = i * (3.0 / n) - 1.5, zr = 0, zi = 0;
  for (; it < 256 && zr * zr + zi * zi <= 4.0; it++) {
    double next = zr * zr - zi * zi + cr;
    zi = 2.0 * zr * zi + ci, zr = next;
  }
  out[i * n + j] = it;
}

KERNEL spmv(IN(int) ptr, IN(int) col, IN(double) val, IN(double) x, OUT(double) y, int n) {
  int i = X;
  if (i >= n) return;
  double s = 0;
  for (int p = ptr[i]; p < ptr[i + 1]; p++) s += val[p] * x[col[p]];
  y[i] = s;
}

KERNEL heat3d(IN(double) u, OUT(double) v, int nx, int ny, int nz) {
  int i = Z + 1, j = Y + 1, k = X + 1, p = (i * ny + j) * nz + k;
  if (i >= nx - 1 || j >= ny - 1 || k >= nz - 1) return;
  double around = u[p - ny * nz] + u[p + ny * nz] + u[p - nz] + u[p + nz];
  around += u[p - 1] + u[p + 1];
  v[p] = u[p] + 0.1 * (around - 6.0 * u[p]);
}

KERNEL wave3d(IN(float) before, IN(float) u, IN(float) courant2, IN(float) c, OUT(float) after, int nx, int ny,
              int nz) {
  int i = Z + 4, j = Y + 4, k = X + 4, p = (i * ny + j) * nz + k;
  if (i >= nx - 4 || j >= ny - 4 || k >= nz - 4) return;
  float laplacian = 3.0f * c[0] * u[p];
  for (int r = 1; r < 5; r++) {
    float x = u[p - r * ny * nz] + u[p + r * ny * nz], y = u[p - r * nz] + u[p + r * nz], z = u[p - r] + u[p + r];
    laplacian += c[r] * (x + y + z);
  }
  after[p] = 2.0f * u[p] - before[p] + courant2[p] * laplacian;
}

KERNEL convolve2d(IN(float) image, IN(float) weights, OUT(float) out, int height, int width, int rows, int columns) {
  int i = Y, j = X, pitch = width + columns - 1;
  if (i >= height || j >= width) return;
  float total = 0;
  for (int a = 0; a < rows; a++)
    for (int b = 0; b < columns; b++) total += weights[a * columns + b] * image[(i + a) * pitch + j + b];
  out[i * width + j] = total;
}

KERNEL fir(IN(double) x, IN(double) taps, OUT(double) y, int n, int m) {
  int i = X + m - 1;
  if (i >= n) return;
  double total = 0;
  for (int k = 0; k < m; k++) total += taps[k] * x[i - k];
  y[i] = total;
}

KERNEL lennard_jones(IN(double) position, IN(double) box, OUT(double) force, int n) {
  int i = X;
  if (i >= n) return;
  double fx = 0, fy = 0, fz = 0;
  for (int j = 0; j < n; j++) {
    double dx = position[3 * i] - position[3 * j];
    double dy = position[3 * i + 1] - position[3 * j + 1];
    double dz = position[3 * i + 2] - position[3 * j + 2];
    dx -= box[0] * rint(dx / box[0]), dy -= box[1] * rint(dy / box[1]), dz -= box[2] * rint(dz / box[2]);
    double r2 = dx * dx + dy * dy + dz * dz;
    if (j != i && r2 < 2.5 * 2.5) {
      double inverse6 = 1.0 / (r2 * r2 * r2), f = 24.0 * inverse6 * (2.0 * inverse6 - 1.0) / r2;
      fx += f * dx, fy += f * dy, fz += f * dz;
    }
  }
  force[3 * i] = fx, force[3 * i + 1] = fy, force[3 * i + 2] = fz;
}

KERNEL kepler(IN(double) mean, IN(double) eccentricity, OUT(double) anomaly, int n) {
  int i = X;
  if (i >= n) return;
  double e = eccentricity[i], x = e < 0.8 ? mean[i] : 3.141592653589793;
  for (int k = 0; k < 50; k++) {
    double step = (x - e * sin(x) - mean[i]) / (1.0 - e * cos(x));
    x -= step;
    if (fabs(step) < 1e-12) break;
  }
  anomaly[i] = x;
}

KERNEL collatz(IN(long long) start, OUT(int) steps, int n) {
  int i = X, count = 0;
  if (i >= n) return;
  for (long long x = start[i]; x != 1; count++) x = x % 2 == 0 ? x / 2 : 3 * x + 1;
  steps[i] = count;
}

KERNEL softmax(IN(float) x, OUT(float) out, int rows, int columns) {
  int i = X, row = i * columns;
  if (i >= rows) return;
  float largest = x[row], total = 0;
  for (int j = 1; j < columns; j++) largest = fmaxf(largest, x[row + j]);
  for (int j = 0; j < columns; j++) total += out[row + j] = expf(x[row + j] - largest);
  for (int j = 0; j < columns; j++) out[row + j] /= total;
}

KERNEL row_variance(IN(double) x, OUT(double) variance, int rows, int columns) {
  int i = X, row = i * columns;
  if (i >= rows) return;
  double total = 0, squares = 0;
  for (int j = 0; j < columns; j++) total += x[row + j];
  double mean = total / columns;
  for (int j = 0; j < columns; j++) squares += (x[row + j] - mean) * (x[row + j] - mean);
  variance[i] = squares / (columns - 1);
}

KERNEL nearest_centroid(IN(float) points, IN(float) centroids, OUT(int) label, int n, int dimensions, int count) {
  int i = X, nearest = 0;
  if (i >= n) return;
  float least = INFINITY;
  for (int c = 0; c < count; c++) {
    float distance = 0;
    for (int d = 0; d < dimensions; d++) {
      float difference = points[i * dimensions + d] - centroids[c * dimensions + d];
      distance += difference * difference;
    }
    if (distance < least) nearest = c, least = distance;
  }
  label[i] = nearest;
}

KERNEL interpolate(IN(double) x, IN(double) table, OUT(double) y, int n, int length) {
  int i = X, last = length - 1;
  if (i >= n) return;
  double t = (x[i] + 4.0) * (last / 8.0);
  int k = min(max(int(t), 0), last - 1);
  y[i] = table[k] + (t - k) * (table[k + 1] - table[k]);
}

struct State { double x, y, z, vx, vy, vz; };
struct Particle { double x, y, z, vx, vy, vz, charge, mass; };

KERNEL push(IN(Particle) particles, IN(double) e, IN(double) b, OUT(State) moved, int n) {
  int i = X;
  if (i >= n) return;
  Particle p = particles[i];
  double dt = 0.01, kick = dt * p.charge / p.mass;
  double vx = p.vx + kick * (e[0] + p.vy * b[2] - p.vz * b[1]);
  double vy = p.vy + kick * (e[1] + p.vz * b[0] - p.vx * b[2]);
  double vz = p.vz + kick * (e[2] + p.vx * b[1] - p.vy * b[0]);
  moved[i] = {p.x + dt * vx, p.y + dt * vy, p.z + dt * vz, vx, vy, vz};
}

KERNEL histogram(IN(double) x, OUT(unsigned long long) counts, int n, int bins) {
  int i = X;
  if (i < n && -4.0 <= x[i] && x[i] < 4.0) atomicAdd(&counts[int((x[i] + 4.0) * (bins / 8.0))], 1ull);
}

KERNEL transpose(IN(double) a, OUT(double) b, int rows, int columns) {
  int i = Y, j = X;
  if (i < rows && j < columns) b[j * rows + i] = a[i * columns + j];
}

KERNEL luminance(IN(float) red, IN(float) green, IN(float) blue, OUT(float) grey, int height, int width, int pitch,
                 int step) {
  int i = Y, j = X, p = i * pitch + j * step;
  if (i < height && j < width) grey[i * width + j] = 0.2126f * red[p] + 0.7152f * green[p] + 0.0722f * blue[p];
}

KERNEL matmul3x3(IN(double) a, IN(double) b, OUT(double) c, int count) {
  int n = X;
  if (n >= count) return;
  for (int i = 0; i < 3; i++)
    for (int j = 0; j < 3; j++) {
      double total = 0;
      for (int k = 0; k < 3; k++) total += a[9 * n + 3 * i + k] * b[9 * n + 3 * k + j];
      c[9 * n + 3 * i + j] = total;
    }
}
