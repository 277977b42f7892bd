/* Prints one line for each behaviour. It needs two devices with memory of their own. */
#include <openacc.h>
#include <stdio.h>

int scale = 3;
#pragma acc declare copyin(scale)
#pragma acc routine seq
static int scaled(int x) { return x * scale; }

static void devices(void)
{
    int away, home;
#pragma acc serial copyout(away)
    away = acc_on_device(acc_device_not_host);
#pragma acc serial copyout(home) if(0)
    home = acc_on_device(acc_device_host);
    printf("devices %d %d %d %s\n", acc_get_num_devices(acc_device_not_host), away, home,
           acc_get_property_string(0, acc_device_current, acc_property_name));
}

static void declared(void)
{
    int out[2], local[1] = {7};
    scale = 10;
    {
        int scoped[1] = {1};
#pragma acc declare copy(scoped)
#pragma acc serial present(scoped) copyout(out[0:1])
        out[0] = scaled(++scoped[0]);
        local[0] = scoped[0];
    }
    acc_update_device(&scale, sizeof scale); /* GCC 12 drops such a variable from `update` */
#pragma acc serial copyout(out[1:1])
    out[1] = scaled(2);
    printf("declared %d %d %d\n", out[0], out[1], local[0]);
}

static void queues(void)
{
    int a[2] = {1, 2}, queue = 70000;
    acc_copyin_async(a, sizeof a, 1);
#pragma acc parallel loop present(a) async(queue) wait(1, 2)
    for (int k = 0; k < 2; k++)
        a[k] *= 2;
#pragma acc kernels present(a) async wait
    a[1]++;
#pragma acc wait async(3)
#pragma acc exit data copyout(a) async(3)
    acc_wait(3);
    printf("queues %d %d %d\n", a[0], a[1], acc_async_test_all() != 0);
}

static void members(void)
{
    int data[1] = {1};
    struct { int x, y, *p; } s = {1, 2, data}, t = s;
#pragma acc enter data copyin(s.x, s.y, t, data)
    acc_attach((void **)&t.p);
#pragma acc serial present(s.x, s.y, t)
    s.x = 10, s.y = 20, t.p[0] = 30;
    acc_detach((void **)&t.p);
#pragma acc exit data copyout(s.x)
#pragma acc exit data copyout(s.y, t, data)
    printf("members %d %d %d %d\n", s.x, s.y, data[0], t.p == data);
}

static void whole_after_members(void)
{
    struct { int x, y; } s = {1, 2};
#pragma acc enter data copyin(s.x, s.y)
#pragma acc enter data copyin(s)
#pragma acc serial present(s)
    s.y += s.x++;
#pragma acc exit data delete(s.x, s.y)
#pragma acc exit data copyout(s)
    printf("whole %d %d %d\n", s.x, s.y, acc_is_present(&s.y, sizeof s.y));
}

static void memory(void)
{
    int a[2] = {1, 2}, *copy = acc_malloc(sizeof a), *seen;
    acc_map_data(a, copy, sizeof a);
    acc_update_device(a, sizeof a);
#pragma acc serial deviceptr(copy)
    copy[1] += copy[0];
#pragma acc host_data use_device(a)
    seen = a;
    int agree = seen == copy && acc_hostptr(copy + 1) == a + 1 && acc_deviceptr(a) == copy;
    acc_unmap_data(a);
    acc_memcpy_from_device(a, copy, sizeof a);
    acc_free(copy);
    printf("memory %d %d %d %d\n", a[1], agree, acc_is_present(a, sizeof a), acc_malloc(-1) == NULL);
}

static void switching(void)
{
    int a[1] = {0}, totals[2];
    for (int device = 0; device < 2; device++)
        acc_set_device_num(device, acc_device_not_host), acc_copyin(a, sizeof a);
    for (int k = 0; k < 8; k++) {
        acc_set_device_num(k >= 5, acc_device_not_host);
#pragma acc serial present(a)
        a[0]++;
    }
    for (int device = 0; device < 2; device++)
        acc_set_device_num(device, acc_device_not_host), acc_copyout(a, sizeof a), totals[device] = a[0];
    printf("switching %d %d\n", totals[0], totals[1]);
}

int main(void) { devices(), declared(), queues(), members(), whole_after_members(), memory(), switching(); }
