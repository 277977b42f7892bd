/* What bench.tracing runs: present|mapped REGIONS PASSES. Prints a region's seconds, and the peak resident bytes. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum { N = 1 << 16 };

static void repeat(double *a, const double *b, int regions, int passes) {
    for (int region = 0; region < regions; region++) {
        #pragma omp target map(to: b[:N]) map(tofrom: a[:N])
        for (int k = 0; k < passes; k++)
            for (int i = 0; i < N; i++) a[i] += b[i];
    }
}

int main(int count, char **words) {
    if (count != 4) return 2;
    int regions = atoi(words[2]), passes = atoi(words[3]);
    double *a = calloc(N, sizeof *a), *b = malloc(N * sizeof *b), seconds;
    for (int i = 0; i < N; i++) b[i] = 1;
    #pragma omp target data map(to: b[:N]) map(tofrom: a[:N]) if (!strcmp(words[1], "present"))
    {
        repeat(a, b, 10, passes);
        double began = omp_get_wtime();
        repeat(a, b, regions, passes);
        seconds = (omp_get_wtime() - began) / regions;
    }
    if (a[N - 1] != (10.0 + regions) * passes) return fputs("The result is wrong.\n", stderr), 1;
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    printf("%g %ld\n", seconds, 1024 * usage.ru_maxrss);
}
