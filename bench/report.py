"""Prints each section's table, a row as soon as it is measured, and returns the section's figures."""

from collections.abc import Iterable
from statistics import geometric_mean
from typing import Any

from bench import targets
from bench.targets import Figures, Times


def row(title: str, cells: Iterable[str], width: int = 10) -> None:
    print(f"{title:17}", *(cell.rjust(width) for cell in cells), flush=True)


def kernels(entrants: list[str], measured: Iterable[tuple[str, Times]]) -> dict[str, Times]:
    # A column's title, and whose time it divides by whose.
    columns = {f"vs {who}": (who, "offloom") for who in ("gcc", "numba") if who in entrants}
    if "offloom-fast" in entrants:
        columns["fastmath"] = None, "offloom-fast"
    if "offloom-unchecked" in entrants:
        columns["checks"] = "offloom", "offloom-unchecked"
    timed = {who.removeprefix("offloom-"): who for who in entrants}
    print(
        "\nKernels: milliseconds, then speed-ups. fastmath: against the fastest peer. checks: of dropping them."
    )
    row("", [*timed, *columns])
    found: dict[str, Times] = {}

    def summarised(names: Iterable[str], summary: Any) -> Iterable[str]:
        for slow, fast in columns.values():
            ratios = targets.ratios(found, names, slow, fast).values()
            yield f"{summary(ratios):.2f}x" if ratios else "-"

    for name, times in measured:
        found[name] = times
        cells = [f"{1e3 * times[who]:.2f}" if who in times else "-" for who in timed.values()]
        row(name, [*cells, *summarised([name], min)])
    if columns:
        for title, summary in ("geometric mean", geometric_mean), ("least", min):
            row(title, [*[""] * len(timed), *summarised(found, summary)])
    return found


def bandwidth(measured: Iterable[tuple[str, dict[str, float]]]) -> Figures:
    print("\nStreaming: GB/s of offloom and of hand-written C loops, and offloom's share of the best.")
    found: Figures = {}
    for name, rates in measured:
        if not found:
            row("", [*rates, "share"])
        found[name] = rates
        row(
            name,
            [*(f"{rate / 1e9:.1f}" for rate in rates.values()), f"{targets.share_of_bandwidth(rates):.0%}"],
        )
    return found


def scaling(measured: Iterable[tuple[str, Figures]]) -> Figures:
    print(
        "\nTen times the elements. Extra: the peak of a fresh process, with Python and LLVM, less its arrays."
    )
    row("", [*["arrays MB", "ms", "extra MB"] * 2, "time"])
    found: Figures = {}
    for name, sizes in measured:
        found[name] = sizes
        cells = []
        for size in sizes.values():
            cells += [f"{size['nbytes'] / 1e6:.0f}", f"{1e3 * size['seconds']:.2f}"]
            cells += [f"{size['overhead_nbytes'] / 1e6:.1f}"]
        row(name, [*cells, f"{targets.tenfold(sizes):.1f}x"])
    return found


def latencies(title: str, times: Times, unit: str) -> Times:
    factor = {"µs": 1e6, "s": 1}[unit]
    print(f"\n{title}:", ", ".join(f"{who} {factor * seconds:.2f} {unit}" for who, seconds in times.items()))
    return times


def summary(figures: Figures) -> None:
    for note in "", *figures["left_out"]:
        print(note)
    rows = [(*verdict[:3], "met" if verdict.met else "NOT MET") for verdict in targets.verdicts(figures)]
    if rows:
        rows.insert(0, ("", "Target", "Figure", ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for cells in rows:
            print("   ".join(map(str.ljust, cells, widths)).rstrip())
