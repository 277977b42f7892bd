"""Which pointers a region gets translated, from both compilers."""

import pytest

from tests.toolchains import CLANG_19, CLANG_22, GCC, offloom_run, output

OPENACC = GCC.with_flags("-fopenacc", "-foffload=disable")
each_compiler = pytest.mark.parametrize("toolchain", [GCC, CLANG_19, CLANG_22], ids=str)


@each_compiler
def test_the_base_of_a_section_leads_to_it_while_it_is_mapped(toolchain):
    program = toolchain.build(r"""
        #include <stdint.h>
        #include <stdio.h>
        #include <stdlib.h>
        struct pair { int unmapped, mapped; };
        int main(void) {
            int *p = calloc(8, sizeof *p), *between = p + 1;
            struct pair *s = calloc(1, sizeof *s);
            #pragma omp target data map(p[2:3], s->mapped)
            {
                #pragma omp target
                p[2] = 1, between[2] = 2, s->mapped = 3;
            }
            #pragma omp target enter data map(to: p[4:1])
            #pragma omp target
            p[4] = 4;
            #pragma omp target exit data map(from: p[4:1])
            uintptr_t seen;
            #pragma omp target map(from: seen)
            seen = (uintptr_t)p;
            printf("%d %d %d %d %d", p[2], p[3], s->mapped, p[4], seen == (uintptr_t)p);
        }""")
    assert output(offloom_run(program)) == "1 2 3 4 1"


def test_an_openacc_pointer_in_no_clause_keeps_its_value_and_reaches_the_devices_data():
    program = OPENACC.build(r"""
        #include <stdio.h>
        int *seen[1];
        void increment(int *p) {
            #pragma acc serial present(seen)
            ++*p, seen[0] = p;
        }
        int main(void) {
            int mapped[1] = {1}, unmapped[1] = {0};
            #pragma acc enter data copyin(mapped, seen)
            for (int k = 0; k < 3; k++) increment(unmapped); /* so that the launch is a replay */
            mapped[0] = 7;
            increment(mapped), increment(mapped);
            printf("%d ", mapped[0]);
            #pragma acc exit data copyout(mapped, seen)
            printf("%d %d", mapped[0], seen[0] == mapped);
        }""")
    done = offloom_run(program)
    assert (done.returncode, done.stdout, done.stderr.count("would fault on a GPU")) == (0, "7 3 1", 1)


@pytest.mark.parametrize("body", ["a[0] = 1, a[1] = *p", "*p = 1, seen = a[0]"])
def test_it_is_an_error_if_the_region_also_names_that_data_and_stores_to_it(body):
    source = (
        f"int main(void) {{\nint a[2] = {{0}}, *p = a, seen;\n#pragma acc serial copy(a, seen)\n{body};\n}}"
    )
    done = offloom_run(OPENACC.build(source))
    assert done.returncode == 1 and "Name the pointer in a clause" in done.stderr


@each_compiler
def test_a_pointer_just_past_a_mapping_keeps_its_value(toolchain):
    program = toolchain.build(r"""
        #include <stdint.h>
        #include <stdio.h>
        int main(void) {
            int arena[8] = {1}, *mapped = arena, *neighbour = arena + 4;
            uintptr_t seen;
            #pragma omp target enter data map(to: mapped[:4])
            #pragma omp target map(from: seen)
            seen = (uintptr_t)neighbour, mapped[0] = 2;
            #pragma omp target exit data map(release: neighbour[:0])
            #pragma omp target exit data map(from: mapped[:4])
            printf("%d %d", seen == (uintptr_t)neighbour, arena[0]);
        }""")
    assert output(offloom_run(program)) == "1 2"


def test_gcc_gives_the_device_address_of_an_end():
    program = GCC.build("""
        int main(void) {
            int a[4], *begin = a, *end = a + 4, length;
            #pragma omp target data map(alloc: a)
            #pragma omp target data use_device_ptr(begin, end)
            length = end - begin;
            return length;
        }""")
    assert offloom_run(program).returncode == 4
