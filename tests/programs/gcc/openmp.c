/* Prints one line for each behaviour. It needs two devices with memory of their own. */
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#pragma omp declare target
int counter = 5, table[3] = {1, 2, 3}, *into_table = &table[1];
static int bump(void) { return ++counter + *into_table; }
#pragma omp end declare target
int linked[2] = {1, 2};
#pragma omp declare target link(linked)
#pragma omp declare target
static void double_linked(void) { linked[1] *= 2; }
#pragma omp end declare target

static void separate(void)
{
    int in[1] = {1}, out[1] = {1};
#pragma omp target map(to: in) map(from: out)
    out[0] = ++in[0];
    printf("separate %d %d\n", in[0], out[0]);
}

static void globals(void)
{
    int seen[3];
    counter = 100, table[1] = 50;
    for (int k = 0; k < 3; k++) {
#pragma omp target device(k / 2) map(from: seen[k:1])
        seen[k] = bump();
    }
    int before = counter;
#pragma omp target update from(counter)
#pragma omp target map(tofrom: linked)
    double_linked();
    printf("globals %d %d %d, %d %d, %d\n", seen[0], seen[1], seen[2], before, counter, linked[1]);
}

static void structs(void)
{
    int data[4] = {1, 2, 3, 4};
    struct { int first; char unmapped[1000]; int *p, last; } s = {1, "", data, 2};
#pragma omp target map(tofrom: s.first, s.last, s.p, s.p[1:2])
    s.p[2] = s.first++ + s.p[1] + s.last++;
    printf("structs %d %d %d %d\n", s.first, s.last, data[2], s.p == data);
}

static void inner_threads(void)
{
    int away = 0, after = 0, limit;
#pragma omp parallel num_threads(2)
#pragma omp master
#pragma omp target device(1) map(tofrom: away, limit)
    {
        away = -omp_get_level(), limit = omp_get_thread_limit();
#pragma omp parallel num_threads(3) reduction(+: away)
        away += !omp_is_initial_device() && omp_get_device_num() == 1;
    }
#pragma omp parallel num_threads(3) reduction(+: after)
    after += omp_is_initial_device();
    printf("threads %d %d %d\n", away, after, limit);
}

static void teams(void)
{
    int count = 0, limit = 0, here = 0;
#pragma omp target teams num_teams(3) thread_limit(5000) reduction(+: count) map(limit)
#pragma omp parallel num_threads(1)
    count++, limit = omp_get_thread_limit();
#pragma omp target if(0) map(to: here)
    here = omp_is_initial_device();
    printf("teams %d %d %d\n", count, limit, here);
}

static void firstprivate(void)
{
    double scale = 2, row[2] = {1, 2}, sum = 0;
    _Alignas(256) char aligned[3] = {0};
    uintptr_t address;
#pragma omp target firstprivate(row) map(sum, address)
    row[0] *= scale++, sum = row[0] + row[1], address = (uintptr_t)aligned;
    printf("firstprivate %g %g %g %d\n", scale, row[0], sum, (int)(address % 256));
}

/* Nothing can run until the event is fulfilled, by when `step` has changed. */
static void tasks(void)
{
    int x[1] = {1};
    double step = 10;
    omp_event_handle_t event;
#pragma omp parallel num_threads(2)
#pragma omp single
    {
#pragma omp task depend(out: x) detach(event)
        x[0] = 2;
#pragma omp target enter data map(to: x) depend(inout: x) nowait
#pragma omp target depend(inout: x) nowait
        x[0] *= step;
#pragma omp target exit data map(from: x) depend(inout: x) nowait
        step = 0;
        omp_fulfill_event(event);
#pragma omp taskwait
    }
    printf("tasks %d\n", x[0]);
}

static void add(int *p, int amount)
{
#pragma omp target map(tofrom: p[0:1])
    p[0] += amount;
}

/* One construct runs again and again while its data comes, goes and moves. */
static void repeats(void)
{
    int a[1] = {0}, b[1] = {0}, filler[1];
    for (int round = 0; round < 3; round++) {
#pragma omp target data map(alloc: filler[0:round % 2])
#pragma omp target data map(tofrom: a, b)
        for (int k = 1; k <= 4; k++)
            add(a, k), add(b, 1);
        add(a, 100);
    }
    printf("repeats %d %d\n", a[0], b[0]);
}

static void repointing(void)
{
    int a[1] = {0}, b[1] = {0};
    struct { int *p; } s = {a};
#pragma omp target data map(a, b) map(to: s)
    for (int k = 0; k < 8; k++) {
        s.p = k < 5 ? a : b;
#pragma omp target enter data map(to: s.p[0:1])
        for (int again = 0; again < 3; again++) {
#pragma omp target map(s.p[0:1])
            s.p[0]++;
        }
#pragma omp target exit data map(release: s.p[0:1])
    }
    printf("repointing %d %d\n", a[0], b[0]);
}

static void device_pointers(void)
{
    int a[8] = {0}, *p = a + 2, differs;
#pragma omp target data map(a[2:2])
    {
#pragma omp target
        a[2] = 1, p[1] = 2;
#pragma omp target data use_device_ptr(p)
        {
            differs = p != a + 2;
#pragma omp target is_device_ptr(p)
            p[0] += 10;
        }
    }
    printf("pointers %d %d %d\n", a[2], a[3], differs);
}

int main(void)
{
    printf("present %d\n", omp_target_is_present(&counter, 1));
    separate(), globals(), structs(), inner_threads(), teams(), firstprivate(), tasks();
    repeats(), repointing(), device_pointers();
}
