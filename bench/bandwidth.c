/* Loops that do nothing but move memory. The arrays are aligned to 64 bytes, and n is a multiple of 64. */
#define PAR _Pragma("omp parallel for")
typedef double vector __attribute__((vector_size(32)));

void read1(long n, vector *b, vector *c, double *out) {
  double total = 0;
#pragma omp parallel reduction(+ : total)
  {
    vector s = {0}, t = {0}, u = {0}, v = {0};
#pragma omp for nowait
    for (long i = 0; i < n / 4; i += 4) { s += b[i]; t += b[i+1]; u += b[i+2]; v += b[i+3]; }
    s += t + u + v;
    total = s[0] + s[1] + s[2] + s[3];
  }
  out[0] = total;
}

void read2(long n, vector *b, vector *c, double *out) {
  double total = 0;
#pragma omp parallel reduction(+ : total)
  {
    vector s = {0}, t = {0}, u = {0}, v = {0};
#pragma omp for nowait
    for (long i = 0; i < n / 4; i += 2) { s += b[i]; t += b[i+1]; u += c[i]; v += c[i+1]; }
    s += t + u + v;
    total = s[0] + s[1] + s[2] + s[3];
  }
  out[0] = total;
}

void copy(long n, vector *b, vector *c, vector *a) {
  PAR for (long i = 0; i < n / 4; i++) a[i] = b[i];
}

void triad(long n, vector *b, vector *c, vector *a) {
  PAR for (long i = 0; i < n / 4; i++) a[i] = b[i] + 3.0 * c[i];
}

#ifdef __AVX__
#include <immintrin.h>

/* Non-temporal stores do not read the line that they overwrite. */
#define STREAM(value) _Pragma("omp parallel") { \
  _Pragma("omp for nowait") for (long i = 0; i < n / 4; i++) _mm256_stream_pd((double *)(a + i), value); \
  _mm_sfence(); \
}
void copy_nt(long n, vector *b, vector *c, vector *a) { STREAM(b[i]) }
void triad_nt(long n, vector *b, vector *c, vector *a) { STREAM(b[i] + 3.0 * c[i]) }
#endif
