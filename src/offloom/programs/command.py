"""`offloom run`: this process becomes the program, so its streams, signals and exit status are the program's."""

import _signal  # type: ignore[import-not-found]  # `signal` would build its enums first
import os
import stat
import sys

from offloom.programs import binary, preload
from offloom.programs.refusal import Refusal

_SCRIPT_WITH_TOOL = "from offloom.programs.process import run_script; run_script()"


def run(program: str, arguments: list[str], virtual: int | None = None, tool: str | None = None) -> None:
    """Return only by raising a Refusal. For `tool`, see `process`."""
    environment = _environment()
    path = _find(program)
    is_script = _is_python(path)
    if not is_script and binary.is_elf(path):
        needed = _check(path, environment)
        if any(
            name.startswith(("libasan.", "libclang_rt.asan")) for name in needed
        ):  # it insists on being first
            environment["ASAN_OPTIONS"] = "verify_asan_link_order=0:" + environment.get("ASAN_OPTIONS", "")
    if virtual:
        environment["OFFLOOM_VIRTUAL_DEVICES"] = str(virtual)
    elif not is_script and not environment.get("OFFLOOM_VIRTUAL_DEVICES", "").strip():
        environment["OFFLOOM_VIRTUAL_DEVICES"] = "1"
    if tool:
        environment["OFFLOOM_RUN_TOOL"] = tool
    try:
        if os.uname().machine != "x86_64":
            raise preload.NoCompiler(f"compiled code runs only on x86-64, and this is {os.uname().machine}.")
        libraries = [environment.get("LD_PRELOAD", ""), *preload.libraries()]
        environment["LD_PRELOAD"] = ":".join(filter(None, libraries))
    except preload.NoCompiler as refusal:
        if not is_script:
            raise
        print(
            f"offloom: libraries that the script loads will use their own runtime: {refusal}", file=sys.stderr
        )

    command = [program, *arguments]
    if is_script:
        command = [
            sys.executable,
            *(("-c", _SCRIPT_WITH_TOOL) if environment.get("OFFLOOM_RUN_TOOL") else ("--",)),
            path,
            *arguments,
        ]
    for ignored_by_python in _signal.SIGPIPE, _signal.SIGXFSZ:
        _signal.signal(ignored_by_python, _signal.SIG_DFL)
    try:
        os.execve(sys.executable if is_script else path, command, environment)
    except OSError as error:
        raise Refusal(f"cannot run {program!r}: {error.strerror}.") from None


def _check(path: str, environment: dict[str, str]) -> tuple[str, ...]:
    """Refuse a program whose regions would not reach the shim. Return the libraries that it names."""
    with binary.opened(path) as file:
        needed, status = file.links.needed, os.stat(path)
        runtimes = {name.partition(".")[0] for name in needed} & {"libomp", "libgomp", "libomptarget"}
        if file.architecture != "x86_64":
            problem = f"it is built for {file.architecture}, and only x86-64 programs run."
        elif file.is_library:
            problem = "it is a shared library. Run the program or the Python script that loads it."
        elif file.is_static:
            problem = "it is linked statically, so its runtime cannot be replaced. Link it without -static."
        elif not runtimes and (table := file.sections.get(".gnu.offload_funcs")) and table.nbytes:
            problem = "libgomp is linked into it, and so cannot be replaced. Link it with -fopenmp, and not libgomp.a."
        elif (status.st_mode & stat.S_ISUID and status.st_uid != os.getuid()) or (
            status.st_mode & stat.S_ISGID and status.st_gid != os.getgid()
        ):
            problem = "it is setuid or setgid, so the loader would leave out the shim. Run a copy of it."
        elif runtimes == {"libomp"} and not _may_offload(file, environment):
            problem = (
                "Clang built it with no offload target, so its target regions are plain host code. "
                "Build it with -fopenmp-targets=x86_64-pc-linux-gnu."
            )
        else:
            return needed
    raise Refusal(f"cannot run {path!r}: {problem}")


def _may_offload(file: binary.Binary, environment: dict[str, str]) -> bool:
    from offloom.programs import libraries

    calls = any(name.startswith(("dlopen", "GOMP_target", "GOACC_")) for name in file.undefined_symbols)
    names = (library.name for library in libraries.resolve(file.path, environment))
    return calls or any(name.startswith(("libomptarget.", "libgomp.")) for name in names)


def _environment() -> dict[str, str]:
    """Python sets LC_CTYPE when it starts in the C locale, which is not for the program to see."""
    environment = dict(os.environ)
    if environment.get("LC_CTYPE") == "C.UTF-8":
        with open("/proc/self/environ", "rb") as file:
            given = [each for each in file.read().split(b"\0") if each.startswith(b"LC_CTYPE=")]
        del environment["LC_CTYPE"]
        environment.update(("LC_CTYPE", os.fsdecode(each.partition(b"=")[2])) for each in given)
    return environment


def _find(program: str) -> str:
    """Search as a shell does, and then in the current folder. A script there comes first, as for `python`."""
    if "/" not in program and not (program.endswith(".py") and os.path.isfile(program)):
        for folder in os.get_exec_path():
            if os.path.isfile(path := os.path.join(folder, program)) and os.access(path, os.X_OK):
                return path
    if not os.path.isfile(program):
        problem = "it is not a file" if os.path.exists(program) else "there is no such file"
        raise Refusal(f"cannot run {program!r}: {problem}.")
    return program


def _is_python(path: str) -> bool:
    if path.endswith(".py"):
        return True
    try:
        with open(path, "rb") as file:
            first = file.readline(256)
    except OSError as error:
        raise Refusal(f"cannot read {path!r}: {error.strerror}.") from None
    return first.startswith(b"#!") and b"python" in first
