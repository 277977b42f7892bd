/* Prints the seconds that each kind of region takes, given a number of repeats. With none, runs one region. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

enum { N = 16 };

static void triad(const double *b, const double *c, double *a, double scale) {
    #pragma omp target map(to: b[:N], c[:N]) map(tofrom: a[:N])
    for (int i = 0; i < N; i++) a[i] += b[i] + scale * c[i];
}

static double repeat(const double *b, const double *c, double *a, int count) {
    double began = omp_get_wtime();
    for (int k = 0; k < count; k++) triad(b, c, a, k);
    return (omp_get_wtime() - began) / count;
}

int main(int count, char **words) {
    int repeats = count > 1 ? atoi(words[1]) : 1;
    double a[N] = {0}, b[N] = {1}, c[N] = {2}, present, absent;
    #pragma omp target data map(a, b, c)
    {
        present = repeat(b, c, a, repeats);
        if (a[0] != 0) puts("The region used the host's memory."), exit(1);
    }
    int fewer = (repeats + 9) / 10;
    absent = repeat(b, c, a, fewer);
    if (a[0] != (double)repeats * repeats + (double)fewer * fewer) return puts("The result is wrong."), 1;
    printf("%g %g\n", present, absent);
}
