"""OpenMP's device routines, called from C and Fortran."""

import pytest

from tests.toolchains import GCC, GFORTRAN, offloom_run, output

PRELUDE = "#include <omp.h>\n#include <stdio.h>\n"


def main(body):
    return GCC.build(f"{PRELUDE}int main(void) {{\n{body}\n}}", "-fno-builtin")


def test_memory_moves_between_devices_and_the_host():
    program = main(r"""
        int host = omp_get_initial_device(), a[6] = {1, 2, 3, 4, 5, 6}, b[6] = {0};
        int *first = omp_target_alloc(sizeof a, 0), *second = omp_target_alloc(sizeof a, 1);
        omp_target_memcpy(first, a, sizeof a, 0, 0, 0, host);
        omp_target_memcpy(second, first, sizeof a, 0, 0, 1, 0);
        size_t volume[] = {2, 2}, zero[] = {0, 0}, corner[] = {0, 1}, shape[] = {2, 3};
        omp_target_memcpy_rect(b, second, sizeof *a, 2, volume, zero, corner, shape, shape, host, 1);
        printf("%d: %d %d %d %d %d %d\n", host, b[0], b[1], b[2], b[3], b[4], b[5]);
        omp_target_associate_ptr(a, first, sizeof a, 0, 0);
        printf("%d %d", omp_target_is_present(a + 5, 0), omp_target_is_present(a, 1));
        omp_target_disassociate_ptr(a, 0);
        printf(" %d\n", omp_target_is_present(a, 0));
        omp_target_free(first, 0);
    """)
    assert output(offloom_run(program, virtual=2)) == "2: 2 3 0 5 6 0\n1 0 0\n"


def test_a_routine_that_fails_says_why_and_returns_its_error_value():
    program = main(r"""
        char a[16], *block = omp_target_alloc(8, 0);
        printf("%d %d\n", !omp_target_alloc(-1, 0), omp_target_memcpy(block, a, 16, 0, 0, 0, 1) != 0);
        omp_target_free(a, 0);
        puts("not reached");
    """)
    done = offloom_run(program)
    assert (done.returncode, done.stdout) == (1, "1 1\n")
    assert "omp_target_alloc failed: Cannot allocate" in done.stderr
    assert "omp_target_memcpy failed: cannot copy 16 bytes" in done.stderr
    assert "it is not an allocation of this device" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("variables", "initial"), [({}, 0), ({"OMP_DEFAULT_DEVICE": 3}, 3), ({"MPI_LOCALRANKID": 5}, 1)]
)
def test_the_default_device_belongs_to_a_task_and_starts_as_the_runtime_says(variables, initial):
    program = main(r"""
        int seen[2];
        #pragma omp parallel num_threads(2)
        {
            if (omp_get_thread_num()) omp_set_default_device(2);
            #pragma omp barrier
            seen[omp_get_thread_num()] = omp_get_default_device();
        }
        printf("%d %d %d", seen[0], seen[1], omp_get_default_device());
        omp_set_default_device(-1);
        #pragma omp parallel num_threads(2)
        seen[omp_get_thread_num()] = omp_get_default_device();
        printf(" %d %d", seen[0], seen[1]);
    """)
    assert output(offloom_run(program, virtual=4, **variables)) == f"{initial} 2 {initial} -1 -1"


def test_fortran_forms():
    source = """
        use omp_lib
        call omp_set_default_device(1)
        print '(3I2)', omp_get_num_devices(), omp_get_default_device(), omp_get_initial_device()
        call omp_set_default_device(2_8)
        print '(2I2, L2)', omp_get_default_device(), omp_get_device_num(), omp_is_initial_device()
        end
    """
    assert output(offloom_run(GFORTRAN.build(source), virtual=3)) == " 3 1 3\n 2 3 T\n"
