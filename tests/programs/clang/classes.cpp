#include <cstdio>

#pragma omp declare target
struct Seeded { int value; Seeded() : value(42) {} } seeded;
#pragma omp end declare target

struct Array {
    int n = 2, *data = new int[2]{1, 2};
    Array() {
        #pragma omp target enter data map(to: this[:1], data[:n])
    }
    void scale(int by) {
        #pragma omp target
        for (int k = 0; k < n; k++) data[k] *= by;
    }
    ~Array() {
        scale(10);
        #pragma omp target exit data map(from: data[:n]) map(release: this[:1])
        std::printf("destructor: %d %d\n", data[0], data[1]);
    }
} global;

int main() {
    global.scale(3);
    seeded.value = 0;
    int x = 1, y = 0, *p = &y;
    auto body = [&x, p] { *p = x++ + seeded.value; };
    #pragma omp target data map(to: x) map(from: y)
    {
        x = 1000;
        #pragma omp target
        body();
    }
    std::printf("main: %d %d %d\n", global.data[0], x, y);
}
