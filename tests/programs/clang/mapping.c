/* Each line of output depends on the device's memory being its own.
 * libomptarget leaves some structs and pointers mapped, so those are static, and each is used once. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#define SHOW(a, n) do { printf("%s:", __func__); for (int k = 0; k < n; k++) printf(" %d", (a)[k]); puts(""); } while (0)

static void directions(void) {
    int in = 1, out = 2, both = 3, copied = 4, table[2] = {5, 6};
    #pragma omp target map(to: in) map(from: out) map(tofrom: both) firstprivate(table)
    { out = in + copied + table[1]; both *= 2; in = copied = table[1] = 0; }
    SHOW(((int[]){in, out, both, copied, table[1]}), 5);
}

static void counts(void) {
    int a[2] = {1, 2}, seen[4];
    #pragma omp target enter data map(to: a)
    #pragma omp target enter data map(to: a)
    a[0] = 10;
    #pragma omp target map(a) map(from: seen[0:1])
    seen[0] = a[0]++;
    #pragma omp target map(always, to: a) map(from: seen[1:1])
    seen[1] = a[0]++;
    #pragma omp target exit data map(from: a)
    seen[2] = a[0];
    #pragma omp target exit data map(from: a)
    seen[3] = a[0];
    SHOW(seen, 4);
}

static void sections(void) {
    int a[6] = {0}, *p = a + 2;
    #pragma omp target data map(a[2:3])
    {
        #pragma omp target
        p[0] = 1;
        #pragma omp target
        a[3] = 2;
        a[0] = a[4] = 9;
    }
    SHOW(a, 6);
}

struct inner { int *values; };
struct outer { char tag; int n; int *values; struct inner *inner; int unmapped[4]; };

static void members(void) {
    static int a[2] = {1, 2}, b[2] = {3, 4};
    static struct inner inner = {b};
    static struct outer s = {'s', 2, a, &inner}, *p = &s;
    #pragma omp target data map(p->n, p->values, p->values[:2], p->inner, p->inner[:1], p->inner->values[:2])
    {
        #pragma omp target update to(s.values)
        a[0] = b[0] = 100;
        #pragma omp target map(p->n)
        p->values[1] = p->values[0] + p->inner->values[0] + p->n++;
    }
    SHOW(((int[]){a[0], a[1], b[0], s.n, s.values == a, inner.values == b}), 6);
}

typedef struct { int n; int *values; } vector;
#pragma omp declare mapper(vector v) map(v, v.values[:v.n])
#pragma omp declare mapper(input: vector v) map(to: v, v.values[:v.n])

static void mappers(void) {
    static int a[3] = {1, 2, 3}, b[1] = {4};
    static vector rows[2] = {{3, a}, {1, b}}, input = {3, a}, one = {3, a};
    #pragma omp target map(rows[0:2])
    rows[1].values[0] += rows[0].values[2];
    #pragma omp target map(mapper(input), tofrom: input)
    input.values[0] = 50;
    #pragma omp target enter data map(to: one)
    #pragma omp target
    a[1] = 20;
    int before = a[1];
    #pragma omp target update from(one)
    #pragma omp target exit data map(release: one)
    SHOW(((int[]){a[0], before, a[1], b[0], rows[1].values == b, omp_target_is_present(a, 0)}), 6);
}

static void strides(void) {
    int m[3][5] = {0};
    #pragma omp target data map(to: m)
    {
        #pragma omp target
        for (int k = 0; k < 15; k++) m[k / 5][k % 5] = k + 1;
        #pragma omp target update from(m[1:2][0:2:2])
    }
    SHOW(&m[0][0], 15);
}

int counter = 5, linked[2] = {1, 2}, *pointer;
#pragma omp declare target to(counter, pointer) link(linked)
static int bump(void) { return counter++ + linked[1] + pointer[0]; }

static void globals(void) {
    int seen[4], value = 100;
    counter = 50, pointer = &value;
    for (int k = 0; k < 3; k++) {
        #pragma omp target map(from: seen[k:1]) map(to: linked, pointer[:1]) device(k / 2)
        seen[k] = bump();
    }
    #pragma omp target update from(counter)
    seen[3] = counter;
    SHOW(seen, 4);
}

static void addresses(void) {
    int a[2] = {1, 2}, *p = a, differs;
    #pragma omp target data map(a)
    #pragma omp target data use_device_ptr(p)
    {
        differs = p != a && p == omp_get_mapped_ptr(a, 0);
        #pragma omp target is_device_ptr(p)
        p[1] = 7;
    }
    SHOW(((int[]){differs, a[1]}), 2);
}

static void tasks(void) {
    int a[2] = {1, 1};
    #pragma omp target enter data map(to: a) nowait depend(out: a)
    for (int k = 2; k < 5; k++) {
        #pragma omp target nowait depend(inout: a)
        a[0] = a[0] * 10 + k;
    }
    #pragma omp target exit data map(from: a) nowait depend(inout: a)
    #pragma omp taskwait
    SHOW(a, 2);
}

static void repeats(void) {
    int a[1] = {0}, seen[2];
    for (int round = 0; round < 2; round++) {
        #pragma omp target data map(a)
        for (int k = 1; k <= 4; k++) {
            #pragma omp target
            a[0] += k;
        }
        seen[round] = a[0], a[0] = 100;
    }
    SHOW(seen, 2);
}

static void teams(void) {
    int sum = 0, a = 1, b = 2, c = 3, d = 4, e = 5, f = 6, g = 7, on_host = 0;
    #pragma omp target teams distribute parallel for reduction(+: sum)
    for (int k = 0; k < 100; k++) sum += a + b + c + d + e + f + g;
    #pragma omp target if(0) map(to: on_host)
    on_host = 1;
    SHOW(((int[]){sum, on_host}), 2);
}

int main(void) {
    directions(), counts(), sections(), members(), mappers(), strides(), globals(), addresses(), tasks(), repeats();
    teams();
}
