/* Does random data directives, of OpenACC or else OpenMP. After each it prints both sides' memory, and then
 * stamps both afresh, so every allocation, copy and attachment shows. It has no region, and so needs no image. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PRAGMA(text) _Pragma(#text)
#ifdef _OPENACC
#include <openacc.h>
#define EITHER(omp_text, acc_text) PRAGMA(acc acc_text)
static void *copy_of(void *p) { return acc_is_present(p, 1) ? acc_deviceptr(p) : NULL; }
static void fetch(void *to, void *from, size_t n) { acc_memcpy_from_device(to, from, n); }
static void store(void *to, void *from, size_t n) { acc_memcpy_to_device(to, from, n); }
#else
#include <omp.h>
#define EITHER(omp_text, acc_text) PRAGMA(omp target omp_text)
static void *copy_of(void *p)
{
    void *copy = NULL;
    if (omp_target_is_present(p, 0)) {
#pragma omp target data use_device_ptr(p)
        copy = p;
    }
    return copy;
}
static void fetch(void *to, void *from, size_t n) { omp_target_memcpy(to, from, n, 0, 0, omp_get_initial_device(), 0); }
static void store(void *to, void *from, size_t n) { omp_target_memcpy(to, from, n, 0, 0, 0, omp_get_initial_device()); }
#endif

/* Gaps keep the objects apart. */
static struct { long gap, a[4], gap2, b[4], gap3; } pool;
static struct { long x, skipped, y, gap; } members;
static struct { long n, *p, gap; } holder = {0, pool.b};
static long stamp, *a = pool.a;

static void show(long *host)
{
    long value, *copy = copy_of(host);
    printf(" %ld", *host);
    *host = ++stamp;
    if (copy) {
        fetch(&value, copy, sizeof value);
        /* What was only allocated differs between devices. */
        value > 0 && value <= stamp ? printf("/%ld", value) : printf("/new");
        value = ++stamp;
        store(copy, &value, sizeof value);
    }
}

static void report(const char *what)
{
    long *cells[] = {a, a + 1, a + 2, a + 3, pool.b, pool.b + 3, &members.x, &members.skipped, &members.y, &holder.n};
    printf("%-10s", what);
    for (size_t k = 0; k < sizeof cells / sizeof *cells; k++)
        show(cells[k]);
    long *pointer, **copy = copy_of(&holder.p);
    if (copy) {
        fetch(&pointer, copy, sizeof pointer);
        printf(pointer == pool.b ? " detached" : pointer == copy_of(pool.b) ? " attached" : " lost");
    }
    puts(holder.p == pool.b ? "" : " clobbered");
}

#define STEP(name, omp_text, acc_text) { EITHER(omp_text, acc_text) report(name); } break
#define NEST(name, omp_text, acc_text) { EITHER(omp_text, acc_text) { report(name); steps(depth + 1); } report("end"); } break

/* OpenMP has one count, and libgomp uses freed memory if `exit data` takes an open construct's share of it. */
static int entered, members_entered;
static int may_exit(int *count, int depth)
{
    if (*count)
        return --*count, 1;
#ifdef _OPENACC
    depth = 0;
#endif
    return !depth;
}

static void steps(int depth)
{
    for (int count = depth ? 3 : 60; count--;) {
        switch (rand() % (depth < 3 ? 15 : 10)) {
        case 0: entered++; STEP("to", enter data map(to: a[0:4]), enter data copyin(a[0:4]));
        case 1: entered++; STEP("alloc", enter data map(alloc: a[0:4]), enter data create(a[0:4]));
        case 2: if (!may_exit(&entered, depth)) break;
            STEP("from", exit data map(from: a[0:4]), exit data copyout(a[0:4]));
        case 3: if (!may_exit(&entered, depth)) break;
            STEP("release", exit data map(release: a[0:4]), exit data delete(a[0:4]));
        case 4: if (depth) break;
            entered = 0; STEP("delete", exit data map(delete: a[0:4]), exit data copyout(a[0:4]) finalize);
        case 5: STEP("update to", update to(a[1:2]), update device(a[1:2]) if_present);
        case 6: STEP("update from", update from(a[2:2]), update self(a[2:2]) if_present);
        case 7: if (!copy_of(a)) break;
            entered++; STEP("part", enter data map(always, to: a[1:2]), enter data copyin(a[1:2]));
        case 8: if (copy_of(&members.x)) break; /* libgomp 12 counts only the first again */
            members_entered++; STEP("members to", enter data map(to: members.x, members.y), enter data copyin(members.x, members.y));
        case 9: if (!may_exit(&members_entered, depth)) break;
            STEP("members from", exit data map(from: members.x, members.y), exit data copyout(members.x, members.y));
        case 10: NEST("tofrom", data map(tofrom: a[0:4]), data copy(a[0:4]));
        case 11: NEST("out", data map(always, from: a[0:4]), data copyout(a[0:4]));
        case 12: NEST("members", data map(to: members.x) map(from: members.y), data copyin(members.x) copyout(members.y));
        case 13: NEST("deep", data map(tofrom: holder, holder.p[0:4]), data copy(holder.n, holder.p[0:4]));
        case 14: NEST("maybe", data map(tofrom: a[0:0]), data no_create(a[0:4]));
        }
    }
}

int main(int count, char **arguments)
{
    report("start");
    srand(atoi(arguments[1]));
    steps(0);
}
