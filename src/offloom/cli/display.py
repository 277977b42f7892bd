"""Results for a terminal. What drivers and users wrote is shown as text, never as markup or control codes."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from offloom.analysis.machine import Machine
from offloom.plugins.base import DeviceInfo
from offloom.runtime.vendors import VENDORS, format_version

if TYPE_CHECKING:
    from offloom.analysis.doctor import Check

_STYLES = {"ok": "green", "note": "yellow", "passed over": "yellow", "problem": "red", "failed": "red"}
_COLUMNS = ("Device", "Kind", "Name", "ISA", "Memory", "Units", "Driver", "Unified memory")
_PIPE_WIDTH = 10_000


def machine(found: Machine) -> None:
    console = _console()
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in _COLUMNS:
        table.add_column(
            column, justify="right" if column in ("Memory", "Units") else "left", overflow="fold"
        )
    for number, info in enumerate([*(each.info for each in found.numbered if each.info), found.host]):
        table.add_row(*map(_text, _row(number, info, number == found.default_device)))
    if all(
        driver.cause != "call-failed" for driver in found.drivers
    ):  # or else not even the host has a number
        console.print(table)
        if found.unnumbered or found.drivers or found.complaints:
            console.print()
    for verdict in (*found.unnumbered, *found.drivers):
        reason = verdict.reason or "no device has a number while a driver's calls fail."
        _line(
            console,
            _text(f"{verdict.status:12}", _STYLES.get(verdict.status, "dim")),
            f"{verdict.subject}: {reason}",
        )
        for advice in filter(None, [verdict.fix, verdict.command and f"  {verdict.command}"]):
            _line(console, _text(" " * 12), advice)
    for complaint in found.complaints:
        _line(console, _text(f"{'note':12}", _STYLES["note"]), complaint)
    if found.environment.get("OMP_TARGET_OFFLOAD", "").strip().lower() == "disabled":
        _line(console, _text("\n"), "OMP_TARGET_OFFLOAD is disabled, so no driver was asked.")


def diagnosis(results: Iterable["Check"]) -> list["Check"]:
    """Show each check as it comes, then the conclusion and what to type. Return the checks."""
    console, checks = _console(), []
    for check in results:
        checks.append(check)
        if check.link == "default-device":
            console.print(_text(f"\n{check.message}", f"bold {_STYLES[check.status]}"), soft_wrap=True)
        else:
            _line(
                console,
                _text(f"{check.status:8}", _STYLES[check.status]),
                f"{check.subject}: {check.message}",
            )
    # With no usable device, a fix for one that was passed over is worth having.
    wanted = ("problem", "note") if checks[-1].cause == "no-device" else ("problem",)
    steps = dict.fromkeys((each.fix, each.command) for each in checks if each.status in wanted)
    for fix, command in steps:
        if fix or command:
            console.print(_text(f"\n{fix}".rstrip()), soft_wrap=True)
        if command:
            console.print(_text(f"    {command}", "bold"), soft_wrap=True)
    if all(check.status != "problem" for check in checks):
        console.print("There is nothing to fix.")
    return checks


def _row(number: int, info: DeviceInfo, is_default: bool) -> tuple[str, ...]:
    vendor = VENDORS.get(info.kind)
    return (
        f"{number} (default)" if is_default else str(number),
        info.kind,
        info.name + " (integrated)" * info.integrated,
        info.isa + info.features,
        f"{info.memory_nbytes / 2**30:.1f} GiB",
        str(info.compute_units),
        f"{vendor.interface} {format_version(info.driver_version)}" if vendor else "",
        "yes" if info.unified_shared_memory else "no",
    )


def _console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH  # one row a line, for grep
    return console


def _line(console: Console, label: Text, message: str) -> None:
    """Left for the terminal to wrap, so that a command can be copied whole."""
    console.print(Text.assemble(label, _text(message.replace("\n", "\n" + " " * len(label)))), soft_wrap=True)


def _text(text: str, style: str = "") -> Text:
    return Text("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text), style)
