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


UNNAMED = r"""
    #include <stdio.h>
    int kept[1];
    int touch(int *p, int stores) {
        #pragma acc serial present(kept)
        kept[0] = stores ? ++*p : *p;
        #pragma acc update self(kept)
        return kept[0];
    }
    int main(int count, char **words) {
        int mapped[1] = {1}, unmapped[1] = {2};
        #pragma acc enter data copyin(mapped, kept)
        for (int k = 0; k < 3; k++) touch(unmapped, 0);
        mapped[0] += *words[1] == 's';
        printf("%d", touch(mapped, *words[1] == 'w'));
    }"""


@pytest.mark.parametrize(("use", "status", "printed"), [("read", 0, "1"), ("stale", 1, ""), ("write", 1, "")])
def test_an_openacc_pointer_in_no_clause_is_an_error_once_the_copies_differ(use, status, printed):
    done = offloom_run(OPENACC.build(UNNAMED), use)
    assert (done.returncode, done.stdout) == (status, printed)
    assert done.stderr.count("would fault on a GPU") == 1
