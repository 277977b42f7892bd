"""Children and libraries that could get past the shim run on it all the same, or are refused."""

import os

import pytest

from tests.toolchains import CLANG_22, GCC, offloom_run, output, refusal, run

PLAIN = GCC.with_flags()
CHILD = r"""
#include <omp.h>
#include <stdio.h>
int main(int count, char **words) {
    int kept = 1;
    #pragma omp target map(to: kept)
    kept = 2;
    printf("%d %d %s", kept, omp_get_num_devices(), words[1]);
}"""
PARENT = r"""
#define _GNU_SOURCE
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#define BY(name) if (!strcmp(given[1], #name))
int main(int count, char **given) {
    char *path = given[2], *words[] = {"child", "word", NULL}, *empty[] = {NULL}, *command;
    asprintf(&command, "%s word", path);
    clearenv();
    setenv("PATH", given[3], 1);
    BY(execl) execl(path, "child", "word", NULL);
    BY(execlp) execlp("child", "child", "word", NULL);
    BY(execle) execle(path, "child", "word", NULL, empty);
    BY(execv) execv(path, words);
    BY(execvp) execvp("child", words);
    BY(execve) execve(path, words, NULL);
    BY(execvpe) execvpe("child", words, empty);
    BY(fexecve) fexecve(open(path, O_RDONLY), words, empty);
    BY(execveat) execveat(open(given[3], O_PATH), "child", words, empty, 0);
    BY(system) return WEXITSTATUS(system(command));
    BY(popen) return WEXITSTATUS(pclose(popen(command, "w")));
    int child, status;
    BY(posix_spawn) posix_spawn(&child, path, NULL, NULL, words, empty);
    BY(posix_spawnp) posix_spawnp(&child, "child", NULL, NULL, words, empty);
    BY(vfork) if (!vfork()) execv(path, words), _exit(99);
    return wait(&status) < 0 ? 99 : WEXITSTATUS(status);
}"""
ROUTES = (
    *("execl", "execlp", "execle", "execv", "execvp", "execve", "execvpe", "fexecve", "execveat"),
    *("system", "popen", "posix_spawn", "posix_spawnp", "vfork"),
)


def start(child, route="execv"):
    return offloom_run(PLAIN.build(PARENT), route, child, child.parent, virtual=3)


@pytest.mark.parametrize("route", ROUTES)
def test_a_child_keeps_the_shim_in_an_empty_environment_and_a_static_one_is_refused(route):
    assert output(start(GCC.build(CHILD, name="child"), route)) == "1 3 word"
    done = start(GCC.build(CHILD, "-static", name="child"), route)
    assert "Link it without -static" in refusal(done) and not done.stdout


def test_the_shim_outlasts_a_child_that_has_no_regions():
    command = "env", "-i", "/bin/sh", "-c", f"{GCC.build(CHILD, name='child')} word"
    assert output(offloom_run(*command, virtual=2)) == "1 2 word"


def test_a_static_child_is_refused_without_its_table_but_not_without_regions():
    assert "without -static" in refusal(start(GCC.build(CHILD, "-static", "-Wl,--gc-sections")))
    on_host = (
        "int main(void) {\nint n = 0;\n#pragma omp parallel num_threads(3) reduction(+: n)\nn++;\nreturn n;}"
    )
    assert start(GCC.build(on_host, "-static")).returncode == 3


@pytest.mark.parametrize("flag", ["--as-needed", "--no-as-needed"])
def test_libgomp_linked_in_is_refused_in_a_child_and_beside_the_shared_one(flag):
    archive = output(run("gcc", "-print-file-name=libgomp.a")).strip()
    program = GCC.build(CHILD, archive, f"-Wl,{flag}")
    assert "libgomp is linked into it" in refusal(start(program))
    assert "libgomp is linked into it" in refusal(offloom_run(program, "word"))


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file to another user")
def test_a_setuid_child_is_refused(tmp_path):
    (child := tmp_path / "child").write_bytes(GCC.build(CHILD, name="child").read_bytes())
    os.chown(child, 65534, -1)
    child.chmod(0o4755)
    assert "it is setuid" in refusal(start(child))


LIBRARY = """
    #include <omp.h>
    #pragma omp declare target
    int level(void) { return 4; }
    int unused;
    #pragma omp end declare target
    int (*volatile count)(void) = omp_get_num_devices;
    int probe(void) {
        int kept = 1, on_device = 0, seen;
        #pragma omp target parallel num_threads(2) map(to: kept) map(from: seen) reduction(+: on_device)
        on_device += !omp_is_initial_device(), kept = 2, seen = level();
        return 1000 * seen + 100 * count() + 10 * on_device + kept;
    }"""
OPENER = r"""
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <stdio.h>
    int level(void) { return 9; }
    int main(int count, char **paths) {
        %s;
        for (int k = 1; k < count; k++)
            printf("%%d ", ((int (*)(void))dlsym(%s, "probe"))());
    }"""
DEEPLY = "dlopen(paths[k], RTLD_LAZY | RTLD_DEEPBIND)"


@pytest.mark.parametrize(
    ("first", "flags"),
    [
        ("", ()),
        ("", ("-rdynamic",)),
        ("", ("-rdynamic", "-pg")),
        (
            "int omp_get_num_devices(void); void *volatile p = omp_get_num_devices",
            ("-fopenmp", "-fno-pie", "-no-pie"),
        ),
    ],
    ids=["plain", "with a namesake", "profiled", "at a fixed address"],
)
def test_a_library_that_is_opened_with_deep_binding_still_offloads(first, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for gmon.out
    libraries = [GCC.library(LIBRARY, *each) for each in ((), ("-fno-plt", "-Wl,-z,now"), ("-nostartfiles",))]
    program = PLAIN.build(OPENER % (first, DEEPLY), *flags)
    assert output(offloom_run(program, *libraries, virtual=3)) == "4321 " * 3


def test_so_does_one_from_clang_or_on_its_openers_search_path():
    assert (
        output(offloom_run(PLAIN.build(OPENER % ("", DEEPLY)), CLANG_22.library(LIBRARY), virtual=3))
        == "4321 "
    )
    library = GCC.library(LIBRARY)
    program = PLAIN.build(OPENER % ("", DEEPLY), f"-Wl,--enable-new-dtags,-rpath,{library.parent}")
    assert output(offloom_run(program, library.name, virtual=3)) == "4321 "


def test_a_library_in_another_namespace_is_refused_if_it_has_regions():
    program = PLAIN.build(OPENER % ("", "dlmopen(LM_ID_NEWLM, paths[k], RTLD_NOW)"))
    done = offloom_run(program, PLAIN.library("int probe(void) { return 7; }"), GCC.library(LIBRARY))
    assert "Open it with dlopen" in refusal(done) and done.stdout == "7 "
