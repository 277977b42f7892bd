"""Clang's strided updates copy the right elements, or are refused."""

import shutil

import pytest

from tests.toolchains import CLANG_19, CLANG_22, offloom_run, output, refusal

# It prints the flat index of each element that comes back.
PROGRAM = r"""
#include <stdio.h>
enum { TWO = 2 };
struct { long first; int a[16]; } s;
int v[16], m[4][4];
int main(int one, char **words) {
    int *all = %s, two = one + 1;
    for (int k = 0; k < 16; k++) all[k] = 1;
    #pragma omp target enter data map(to: %s)
    for (int k = 0; k < 16; k++) all[k] = 0;
    #pragma omp target update to(one)
    #pragma omp target update \
        from(%s)
    // #pragma omp target update from(v[0:2:two])
    for (int k = 0; k < 16; k++) if (all[k]) printf("%%d ", k);
}"""


def build(clang, section, *flags, mapped="s, v, m"):
    return clang.build(PROGRAM % (f"(int *){section.partition('[')[0]}", mapped, section), *flags)


@pytest.mark.parametrize(
    ("clang", "section", "flags", "indices"),
    [
        (CLANG_22, "m[1:2:2][1:2:2]", ["-g"], "5 7 13 15"),
        (CLANG_22, "v[0:two:2]", ["-g"], "0 2"),
        (CLANG_22, "s.a[1:2:3]", [], "1 4"),
        (CLANG_22, "v[1:8:TWO]", [], "1 3 5 7 9 11 13 15"),
        (CLANG_22, "m[0:2:2][1:2]", [], "1 2 9 10"),
        (CLANG_19, "m[1:3][0:2:2]", ["-g"], "4 6 8 10 12 14"),
        (CLANG_19, "m[1:3][0:2:2]", [], "4 6 8 10 12 14"),
    ],
    ids=str,
)
def test_a_section_that_can_be_placed_is_copied(clang, section, flags, indices):
    assert output(offloom_run(build(clang, section, *flags))).strip() == indices


@pytest.mark.parametrize(
    ("clang", "section", "flags", "message"),
    [
        (CLANG_22, "m[1][0:2:2]", ["-g"], "Write each leading subscript"),
        (CLANG_22, "m[1][0:2:2]", [], "Build with -g"),
        (CLANG_22, "m[1:2:2][0:2]", [], "Build with -g"),
        (CLANG_22, "v[0:2:two]", ["-g"], "dropped the step of 'v[0:2:two]'"),
        (CLANG_22, "v[0:2:two]", ["-O2"], "program.c:11: Clang drops a step like that of '[0:2:two]'"),
        (CLANG_22, "m[0:2][0:two:two]", ["-g"], "dropped a step in '[0:2][0:two:two]'"),
        (CLANG_19, "v[0:2:2]", ["-g"], "dropped the step of 'v[0:2:2]'"),
        (CLANG_19, "m[0:2][0:two:2]", ["-g"], "dropped a step in '[0:2][0:two:2]'"),
        (CLANG_19, "m[0:2:2][0:4]", [], "drops a step like that of '[0:2:2][0:4]'"),
    ],
    ids=str,
)
def test_one_that_cannot_is_refused(clang, section, flags, message):
    assert message in refusal(offloom_run(build(clang, section, *flags)))


@pytest.mark.parametrize("mapped", ["m[1][0:4]", "m[0][0:4], m[1][0:4]"])
def test_a_lost_subscript_may_mean_a_row_that_is_mapped_by_itself(mapped):
    mapped = mapped.replace(", ", ")\n#pragma omp target enter data map(to: ")
    assert "Build with -g" in refusal(offloom_run(build(CLANG_22, "m[1][0:2:2]", mapped=mapped)))


def test_a_source_that_is_newer_than_the_program_is_not_believed(tmp_path):
    program = shutil.copy2(build(CLANG_22, "v[0:2]"), tmp_path)
    (tmp_path / "program.c").write_text("#pragma omp target update from(v[0:2:two])\n")
    assert output(offloom_run(program)) == "0 1 "
