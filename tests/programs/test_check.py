"""`offloom check` on compiled programs."""

import json
import sys
from pathlib import Path

import pytest

from tests.toolchains import CLANG_22, CLANGXX_22, GCC, GFORTRAN, run

HERE = Path(__file__).parent
OPENACC = GCC.with_flags("-fopenacc", "-foffload=disable")

BUGS = """
    #include <stdlib.h>
    int main(void) {
        int n = 3000, sum = 0, *unset = calloc(n, 4), *stale = calloc(n, 4), *lost = calloc(n, 4);
        int *few = calloc(n, 4), *small = calloc(8, 4), *kept = calloc(n, 4);
        #pragma omp target map(alloc: unset[:n]) map(sum)
        for (int i = 0; i < n; i++) sum ^= unset[i];
        #pragma omp target data map(to: stale[:n])
        for (int k = 0; k < 3; k++) {
            stale[1500] = k;
            #pragma omp target map(to: stale[:n]) map(sum)
            for (int i = 0; i < n; i++) sum ^= stale[i];
        }
        #pragma omp target map(to: lost[:n])
        for (int i = 0; i < n; i++) lost[i] = i;
        #pragma omp target map(to: few[:n - 1]) map(sum)
        for (int i = 0; i < n; i++) sum ^= few[i];
        #pragma omp target map(small[:9])
        small[0] = 1;
        #pragma omp target enter data map(to: kept[:n])
    }"""
CORRECT = """
    #include <string.h>
    #include <unistd.h>
    static float in[1001], scratch[1001], out[1001];
    static char text[] = "hello";
    int main(void) {
        #pragma omp target map(to: in) map(alloc: scratch) map(from: out)
        {
            memset(out, 0, sizeof out);
            for (int i = 0; i < 1001; i++) scratch[i] = in[i] + i;
            for (int i = 0; i < 1001; i++) out[i] += scratch[1000 - i];
        }
        #pragma omp target map(to: text)
        if (write(1, text, 5) != (long)strlen(text)) _exit(1);
        return out[0] != 1000;
    }"""


def check(program, tmp_path, devices=1):
    report = tmp_path / "report.json"
    command = sys.executable, "-m", "offloom", "check", "--report", report, program
    done = run(*command, OFFLOOM_VIRTUAL_DEVICES=devices)
    return done, json.loads(report.read_text())


@pytest.mark.parametrize("toolchain", [GCC, CLANG_22], ids=str)
def test_each_bug_is_one_finding(toolchain, tmp_path):
    done, report = check(toolchain.build(BUGS, "-g"), tmp_path)
    found = [(f["kind"], f["variable"], f["location"].rpartition(":")[2]) for f in report["findings"]]
    assert found == [
        ("uninitialized-read", "unset", "6"),
        ("stale-read", "stale", "11"),
        ("lost-write", "lost", "14"),
        ("out-of-bounds", "few", "16"),
        ("out-of-bounds", "small", "17"),
        ("leak", "kept", "19"),
    ], done.stderr
    assert (done.returncode, report["status"]) == (1, 0)
    assert "copied nothing" in done.stderr
    # A clause with only a pointer's name would move the pointer.
    advice = "`map(tofrom: lost)` at" if toolchain is GCC else "`map(tofrom: lost[:n])` at"
    assert advice in done.stderr and "target update to(stale" in done.stderr
    assert ("Give it the section that it has at" in done.stderr) == (toolchain is GCC)


def test_advice_spares_what_a_whole_copy_would_destroy_even_with_signals_blocked(tmp_path):
    source = """
        #include <signal.h>
        int u[64], half[64];
        int main(void) {
            sigset_t all;
            sigfillset(&all), sigprocmask(SIG_BLOCK, &all, 0);
            #pragma omp target data map(u)
            for (int k = 0; k < 2; k++) {
                u[0] = k;
                #pragma omp target
                u[1] += u[0] + 1;
            }
            #pragma omp target map(alloc: half)
            for (int i = 0; i < 32; i++) half[i] = i + 1;
        }"""
    _, report = check(GCC.build(source, "-g"), tmp_path)
    stale, lost = (finding["message"] for finding in report["findings"])
    assert stale.endswith("Copy only the section that needs it, as regions have written to it.")
    assert lost.endswith("for all that is written and no more: the rest is unfilled.")
    assert report["status"] == 0


def test_a_lambda_that_reads_stale_data_among_correct_classes(tmp_path):
    _, report = check(CLANGXX_22.build(HERE / "clang/classes.cpp", "-g"), tmp_path)
    assert [(f["kind"], f["variable"]) for f in report["findings"]] == [("stale-read", "x")]


def test_a_crash_is_passed_on_after_the_findings(tmp_path):
    source = "int a[9]; int main(void) {\n#pragma acc serial create(a)\n*(volatile int *)8 = a[0]; }"
    done, report = check(OPENACC.build(source), tmp_path)
    assert ([f["kind"] for f in report["findings"]], report["status"]) == (["uninitialized-read"], -11)
    assert "copyin(a)" in done.stderr and "with -g" in done.stderr


@pytest.mark.parametrize(
    ("toolchain", "source", "flags", "devices"),
    [
        (GCC, CORRECT, ("-g",), 1),
        (CLANG_22, CORRECT, ("-O3",), 1),
        (GFORTRAN, HERE / "gcc/arrays.f90", (), 1),
    ],
    ids=["gcc", "vectorised", "arrays"],
)
def test_correct_programs_have_no_findings(toolchain, source, flags, devices, tmp_path):
    done, report = check(toolchain.build(source, *flags), tmp_path, devices)
    assert (done.returncode, report["findings"], len(report["examined"])) == (0, [], 5), done.stderr


@pytest.mark.parametrize(
    ("toolchain", "source", "stale", "lost"),
    [
        (GCC, "gcc/openmp.c", {"counter", "table"}, set()),
        (OPENACC, "gcc/openacc.c", {"scale"}, set()),
        (
            CLANG_22,
            "clang/mapping.c",
            {"a", "p->values", "p->inner->values", "counter"},
            {"in", "v.values", "m"},
        ),
    ],
    ids=["openmp", "openacc", "clang"],
)
def test_the_mapping_programs_show_only_what_they_do_on_purpose(toolchain, source, stale, lost, tmp_path):
    """They prove that the two memories are apart, by reading old values and dropping new ones."""
    _, report = check(toolchain.build(HERE / source, "-g"), tmp_path, 2)
    found = {(finding["kind"], finding["variable"]) for finding in report["findings"]}
    assert found == {("stale-read", name) for name in stale} | {("lost-write", name) for name in lost}
    assert report["status"] == 0


def test_a_script_is_told_that_compiled_regions_went_unexamined(tmp_path):
    library = GCC.library("void step(int *a) {\n#pragma omp target map(a[:1])\n++*a; }")
    script = tmp_path / "script.py"
    script.write_text(f"import ctypes\nctypes.CDLL({str(library)!r}).step((ctypes.c_int * 1)())\n")
    with script.open("a") as file:
        file.write(f"import subprocess\nsubprocess.run([{str(GCC.build(CORRECT, '-g'))!r}], check=True)\n")
    done, report = check(script, tmp_path)
    assert (done.returncode, report["findings"]) == (0, [])
    assert report["notes"] == [
        "Compiled code that the script launched was not examined.",
        "A compiled program that the script started was not examined. Check it by itself.",
    ]
