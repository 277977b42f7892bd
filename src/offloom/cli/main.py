"""The commands and their options. Each imports what it needs when it runs, so that `devices` starts fast."""

import atexit
import gc
import json
from enum import IntEnum
from typing import Annotated, NoReturn

import typer

from offloom.cli import entry
from offloom.errors import OffloadError

app = typer.Typer(
    help="Find this machine's GPUs, and say why code does or does not offload to them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Exit(IntEnum):
    ALL_WELL = 0
    PROBLEM = 1
    USAGE = 2


def main() -> None:
    app(prog_name="offloom")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("offloom", version("offloom"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def devices(
    as_json: _AsJson = False,
    requires: Annotated[
        list[str] | None,
        typer.Option(metavar="CLAUSE", help="List them as a program with this 'requires' clause finds them."),
    ] = None,
) -> None:
    """List every device, and every one passed over or failed, with the reason."""
    from offloom.analysis import machine as machines
    from offloom.runtime.discovery import REQUIREMENTS

    atexit.register(gc.freeze)  # the collections at exit would take a sixth of the command's time
    if not set(requires or ()) <= set(REQUIREMENTS):
        _refuse(f"--requires takes {' or '.join(REQUIREMENTS)}.")
    try:
        machine = machines.examine(requires or ())
    except OffloadError as error:
        _refuse(str(error))
    if as_json:
        print(json.dumps(machines.to_json(machine), indent=2))
    else:
        from offloom.cli import display

        display.machine(machine)
    raise typer.Exit(Exit.PROBLEM if machine.failures else Exit.ALL_WELL)


@app.command()
def doctor(
    program: Annotated[
        str | None,
        typer.Argument(help="An executable or shared library from GCC or Clang. It is read, and never run."),
    ] = None,
    machine_file: Annotated[
        str | None,
        typer.Option(
            "--machine", metavar="FILE", help="Judge for the machine whose 'devices --json' this is."
        ),
    ] = None,
    as_json: _AsJson = False,
) -> None:
    """Say whether Python regions, or a compiled program, will offload, and if not, what to type."""
    from offloom.cli import doctor

    try:
        checks = doctor.show(program, machine_file, as_json)
    except OffloadError as error:
        _refuse(str(error))
    raise typer.Exit(Exit.PROBLEM if any(check.status == "problem" for check in checks) else Exit.ALL_WELL)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    program: Annotated[str, typer.Argument(help="A Python script, or a program built by GCC or Clang.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own.")] = None,
    virtual: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=entry.MOST_VIRTUAL,
            help="Use N virtual devices. A compiled program gets 1.",
        ),
    ] = None,
) -> None:
    """Run a program on this runtime, on virtual devices with memory of their own."""
    entry.run(program, arguments or [], virtual)


@app.command(context_settings={"allow_interspersed_args": False})
def check(
    program: Annotated[str, typer.Argument(help="A Python script, or a program built by GCC or Clang.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own.")] = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write the findings as JSON.")
    ] = None,
) -> None:
    """Run a program on a virtual device, and report its mapping bugs, races and missing waits."""
    from offloom.cli import check

    try:
        is_well = check.run(program, arguments or [], report)
    except OffloadError as error:
        _refuse(str(error))
    raise typer.Exit(Exit.ALL_WELL if is_well else Exit.PROBLEM)


@app.command(context_settings={"allow_interspersed_args": False})
def trace(
    program: Annotated[str, typer.Argument(help="A Python script, or a program built by GCC or Clang.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own.")] = None,
    output: Annotated[
        str | None, typer.Option("-o", "--output", metavar="FILE", help="Write a timeline for Perfetto.")
    ] = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write the table and the findings as JSON.")
    ] = None,
) -> None:
    """Run a program, and report where its time and bytes went, and which transfers were wasted."""
    entry.trace(program, arguments or [], output, report)


def _refuse(message: str) -> NoReturn:
    typer.echo(f"offloom: {message}", err=True)
    raise typer.Exit(Exit.USAGE)
