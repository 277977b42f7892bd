/* The loops of kernels.py in plain C: no restrict, no simd pragmas. Inputs: problems.py. */
#include <math.h>
#define PAR _Pragma("omp parallel for")

/* Strides count elements. Only luminance reads them: the others know that their arrays are contiguous. */
typedef struct { void *data; long shape[3], strides[3]; } array;

void heat3d(array U, array V) {
  long nx = U.shape[0], ny = U.shape[1], nz = U.shape[2];
  double (*u)[ny][nz] = U.data, (*v)[ny][nz] = V.data;
  PAR for (long i = 1; i < nx - 1; i++)
    for (long j = 1; j < ny - 1; j++)
      for (long k = 1; k < nz - 1; k++) {
        double around = u[i-1][j][k] + u[i+1][j][k] + u[i][j-1][k] + u[i][j+1][k];
        around += u[i][j][k-1] + u[i][j][k+1];
        v[i][j][k] = u[i][j][k] + 0.1 * (around - 6.0 * u[i][j][k]);
      }
}

void wave3d(array Before, array U, array Courant2, array C, array After) {
  long nx = U.shape[0], ny = U.shape[1], nz = U.shape[2];
  float (*before)[ny][nz] = Before.data, (*u)[ny][nz] = U.data, (*courant2)[ny][nz] = Courant2.data;
  float *c = C.data, (*after)[ny][nz] = After.data;
  PAR for (long i = 4; i < nx - 4; i++)
    for (long j = 4; j < ny - 4; j++)
      for (long k = 4; k < nz - 4; k++) {
        float laplacian = 3.0f * c[0] * u[i][j][k];
        for (long r = 1; r < 5; r++) {
          float x = u[i-r][j][k] + u[i+r][j][k];
          float y = u[i][j-r][k] + u[i][j+r][k];
          float z = u[i][j][k-r] + u[i][j][k+r];
          laplacian += c[r] * (x + y + z);
        }
        after[i][j][k] = 2.0f * u[i][j][k] - before[i][j][k] + courant2[i][j][k] * laplacian;
      }
}

void convolve2d(array Image, array Weights, array Out) {
  long height = Out.shape[0], width = Out.shape[1], rows = Weights.shape[0], columns = Weights.shape[1];
  float (*image)[Image.shape[1]] = Image.data, (*weights)[columns] = Weights.data, (*out)[width] = Out.data;
  PAR for (long i = 0; i < height; i++)
    for (long j = 0; j < width; j++) {
      float total = 0;
      for (long a = 0; a < rows; a++)
        for (long b = 0; b < columns; b++) total += weights[a][b] * image[i+a][j+b];
      out[i][j] = total;
    }
}

void fir(array X, array Taps, array Y) {
  long n = X.shape[0], m = Taps.shape[0];
  double *x = X.data, *taps = Taps.data, *y = Y.data;
  PAR for (long i = m - 1; i < n; i++) {
    double total = 0;
    for (long k = 0; k < m; k++) total += taps[k] * x[i-k];
    y[i] = total;
  }
}

void lennard_jones(array Position, array Box, array Force) {
  long n = Position.shape[0];
  double (*position)[3] = Position.data, *box = Box.data, (*force)[3] = Force.data;
  const double cutoff = 2.5;
  PAR for (long i = 0; i < n; i++) {
    double fx = 0, fy = 0, fz = 0;
    for (long j = 0; j < n; j++) {
      double dx = position[i][0] - position[j][0];
      double dy = position[i][1] - position[j][1];
      double dz = position[i][2] - position[j][2];
      dx -= box[0] * rint(dx / box[0]);
      dy -= box[1] * rint(dy / box[1]);
      dz -= box[2] * rint(dz / box[2]);
      double r2 = dx*dx + dy*dy + dz*dz;
      if (j != i && r2 < cutoff * cutoff) {
        double inverse6 = 1.0 / (r2 * r2 * r2);
        double f = 24.0 * inverse6 * (2.0 * inverse6 - 1.0) / r2;
        fx += f * dx; fy += f * dy; fz += f * dz;
      }
    }
    force[i][0] = fx; force[i][1] = fy; force[i][2] = fz;
  }
}

void kepler(array Mean, array Eccentricity, array Anomaly) {
  long n = Mean.shape[0];
  double *mean = Mean.data, *eccentricity = Eccentricity.data, *anomaly = Anomaly.data;
  PAR for (long i = 0; i < n; i++) {
    double e = eccentricity[i], x = e < 0.8 ? mean[i] : M_PI;
    for (int k = 0; k < 50; k++) {
      double step = (x - e * sin(x) - mean[i]) / (1.0 - e * cos(x));
      x -= step;
      if (fabs(step) < 1e-12) break;
    }
    anomaly[i] = x;
  }
}

void collatz(array Start, array Steps) {
  long n = Start.shape[0], *start = Start.data;
  int *steps = Steps.data;
  PAR for (long i = 0; i < n; i++) {
    int count = 0;
    for (long x = start[i]; x != 1; count++) x = x % 2 == 0 ? x / 2 : 3 * x + 1;
    steps[i] = count;
  }
}

void softmax(array X, array Out) {
  long rows = X.shape[0], columns = X.shape[1];
  float (*x)[columns] = X.data, (*out)[columns] = Out.data;
  PAR for (long i = 0; i < rows; i++) {
    float largest = x[i][0], total = 0;
    for (long j = 1; j < columns; j++) largest = x[i][j] > largest ? x[i][j] : largest;
    for (long j = 0; j < columns; j++) {
      out[i][j] = expf(x[i][j] - largest);
      total += out[i][j];
    }
    for (long j = 0; j < columns; j++) out[i][j] /= total;
  }
}

void row_variance(array X, array Variance) {
  long rows = X.shape[0], columns = X.shape[1];
  double (*x)[columns] = X.data, *variance = Variance.data;
  PAR for (long i = 0; i < rows; i++) {
    double total = 0, squares = 0;
    for (long j = 0; j < columns; j++) total += x[i][j];
    double mean = total / columns;
    for (long j = 0; j < columns; j++) squares += (x[i][j] - mean) * (x[i][j] - mean);
    variance[i] = squares / (columns - 1);
  }
}

void nearest_centroid(array Points, array Centroids, array Label) {
  long n = Points.shape[0], dimensions = Points.shape[1], k = Centroids.shape[0];
  float (*points)[dimensions] = Points.data, (*centroids)[dimensions] = Centroids.data;
  int *label = Label.data;
  PAR for (long i = 0; i < n; i++) {
    long nearest = 0;
    float least = __FLT_MAX__; /* fast-math has no infinity */
    for (long c = 0; c < k; c++) {
      float distance = 0;
      for (long d = 0; d < dimensions; d++) {
        float difference = points[i][d] - centroids[c][d];
        distance += difference * difference;
      }
      if (distance < least) { nearest = c; least = distance; }
    }
    label[i] = nearest;
  }
}

void interpolate(array X, array Table, array Y) {
  long n = X.shape[0], last = Table.shape[0] - 1;
  double *x = X.data, *table = Table.data, *y = Y.data;
  const double low = -4, high = 4, scale = last / (high - low);
  PAR for (long i = 0; i < n; i++) {
    double t = (x[i] - low) * scale;
    long k = t;
    if (k < 0) k = 0;
    if (k > last - 1) k = last - 1;
    y[i] = table[k] + (t - k) * (table[k+1] - table[k]);
  }
}

typedef struct { double x, y, z, vx, vy, vz, charge, mass; } particle;
typedef struct { double x, y, z, vx, vy, vz; } state;

void push(array Particles, array E, array B, array Moved) {
  long n = Particles.shape[0];
  particle *particles = Particles.data;
  state *moved = Moved.data;
  const double *e = E.data, *b = B.data, dt = 0.01;
  PAR for (long i = 0; i < n; i++) {
    particle p = particles[i];
    double kick = dt * p.charge / p.mass;
    double vx = p.vx + kick * (e[0] + p.vy * b[2] - p.vz * b[1]);
    double vy = p.vy + kick * (e[1] + p.vz * b[0] - p.vx * b[2]);
    double vz = p.vz + kick * (e[2] + p.vx * b[1] - p.vy * b[0]);
    moved[i] = (state){p.x + dt * vx, p.y + dt * vy, p.z + dt * vz, vx, vy, vz};
  }
}

void histogram(array X, array Counts) {
  long n = X.shape[0], bins = Counts.shape[0], *counts = Counts.data;
  const double *x = X.data, low = -4, high = 4, scale = bins / (high - low);
#pragma omp parallel for reduction(+ : counts[:bins])
  for (long i = 0; i < n; i++)
    if (low <= x[i] && x[i] < high) counts[(long)((x[i] - low) * scale)]++;
}

void transpose(array A, array B) {
  long rows = A.shape[0], columns = A.shape[1];
  double (*a)[columns] = A.data, (*b)[rows] = B.data;
  PAR for (long i = 0; i < rows; i++)
    for (long j = 0; j < columns; j++) b[j][i] = a[i][j];
}

static float pixel(array view, long i, long j) {
  return ((float *)view.data)[i * view.strides[0] + j * view.strides[1]];
}

void luminance(array red, array green, array blue, array Grey) {
  long height = Grey.shape[0], width = Grey.shape[1];
  float (*grey)[width] = Grey.data;
  PAR for (long i = 0; i < height; i++)
    for (long j = 0; j < width; j++)
      grey[i][j] = 0.2126f * pixel(red, i, j) + 0.7152f * pixel(green, i, j) + 0.0722f * pixel(blue, i, j);
}

void matmul3x3(array A, array B, array C) {
  long count = A.shape[0];
  double (*a)[3][3] = A.data, (*b)[3][3] = B.data, (*c)[3][3] = C.data;
  PAR for (long n = 0; n < count; n++)
    for (int i = 0; i < 3; i++)
      for (int j = 0; j < 3; j++) {
        double total = 0;
        for (int k = 0; k < 3; k++) total += a[n][i][k] * b[n][k][j];
        c[n][i][j] = total;
      }
}
