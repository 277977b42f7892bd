"""Times offloom on the CPU beside its peers, in turns, checks every result, and holds the figures to the targets."""

import argparse
import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

from bench import bandwidth, catalog, chart, latency, machine, peers, report, scaling, targets, throughput
from bench.check import WrongResult

FORMAT = 1
VARIANTS = {"kernels": "offloom", "fastmath": "offloom-fast", "checks": "offloom-unchecked"}
SECTIONS = [*VARIANTS, "bandwidth", "call", "virtual", "startup", "scaling"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add(
        "kernels",
        nargs="*",
        metavar="KERNEL",
        help=f"baseline, applied, or some of: {' '.join(catalog.KERNELS)}",
    )
    add(
        "--sections",
        nargs="+",
        choices=SECTIONS,
        metavar="SECTION",
        help=f"some of: {' '.join(SECTIONS)} (default: all, or the first if kernels are named)",
    )
    add(
        "--peers",
        nargs="*",
        choices=peers.RIVALS,
        metavar="PEER",
        help=f"some of: {' '.join(peers.RIVALS)} (default: all for the section fastmath, or else gcc and numba)",
    )
    add(
        "--python",
        default=sys.executable,
        help="the interpreter that has PyOMP and Taichi (default: this one)",
    )
    add("--rounds", type=int, default=5, help="turns for each contestant, of up to three calls (default: 5)")
    add("--scale", type=float, default=1, help="multiplies the elements of every problem")
    add("--json", type=Path, metavar="FILE", help="save the figures, with the hardware and the versions")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the speed-ups over gcc and Numba")
    add("--load", type=Path, metavar="FILE", help="measure nothing: summarise or chart what --json saved")
    options = parser.parse_args()

    options.sections = options.sections or (["kernels"] if options.kernels else SECTIONS)
    groups = {"baseline": catalog.BASELINE, "applied": catalog.APPLIED}
    options.kernels = [name for word in options.kernels or groups for name in groups.get(word, [word])]
    if unknown := set(options.kernels) - set(catalog.KERNELS):
        parser.error(f"no such kernel: {', '.join(sorted(unknown))}")
    if options.rounds < 1 or not options.scale >= 0.001:
        parser.error("--rounds must be at least 1, and --scale at least 0.001")
    if not (python := shutil.which(options.python)):
        parser.error(f"--python: {options.python} is not a program")
    options.python = os.path.abspath(python)
    for path in options.json, options.chart:  # now, not after minutes of measuring
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent} to write {path.name} in")
    if options.peers is None:
        options.peers = list(peers.RIVALS) if "fastmath" in options.sections else ["gcc", "numba"]
    return options


def measure(options: argparse.Namespace) -> targets.Figures:
    os.environ["OMP_TARGET_OFFLOAD"] = "disabled"  # bench.gpu times the GPUs
    os.environ.setdefault("KMP_BLOCKTIME", "5")  # or LLVM's threads spin for 200 ms after each turn
    sections, names, rounds, scale = options.sections, options.kernels, options.rounds, options.scale
    host = machine.describe()
    print(f"offloom {host['offloom']} on {host['cpu']}, {host['cores']} cores; best of {rounds} rounds")
    figures = {"format": FORMAT, "machine": host, "rounds": rounds, "scale": scale}

    ours = [who for section, who in VARIANTS.items() if section in sections or who == "offloom"]
    with contextlib.closing(throughput.Field(ours + options.peers, options.python)) as field:
        figures |= {"versions": field.versions, "left_out": field.left_out}
        if VARIANTS.keys() & sections:
            figures["kernels"] = report.kernels(list(field.versions), field.times(names, rounds, scale))
    pair = [who for who in ("offloom", "numba") if who in field.versions]

    if "bandwidth" in sections and (chosen := [name for name in names if name in bandwidth.STREAMING]):
        try:
            figures["bandwidth"] = report.bandwidth(bandwidth.measure(chosen, rounds, scale))
        except peers.Missing as error:
            field.left_out.append(f"bandwidth is left out: {error}")
    if "call" in sections:
        figures["call"] = report.latencies("A call with 16 elements", latency.call(pair, rounds), "µs")
    if "virtual" in sections:
        figures["virtual"] = latency.virtual(rounds)
        report.latencies("A region on three present arrays", {"virtual device": figures["virtual"]}, "µs")
    if "startup" in sections:
        figures["startup"] = report.latencies("Start to first result", latency.startup(pair, rounds), "s")
    if "scaling" in sections and (chosen := [name for name in names if name in scaling.SCALING]):
        figures["scaling"] = report.scaling(scaling.measure(chosen, rounds, scale))
    return figures


def load(path: Path) -> targets.Figures:
    try:
        figures = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot read {path}: {error}") from None
    if not isinstance(figures, dict) or figures.get("format") != FORMAT:
        raise SystemExit(f"{path} was not saved by this version's --json. Run the benchmark again.")
    return figures


def main() -> None:
    options = parse()
    try:
        figures = load(options.load) if options.load else measure(options)
    except (WrongResult, peers.Missing) as error:
        raise SystemExit(str(error)) from None
    report.summary(figures)
    if options.json:
        options.json.write_text(json.dumps(figures, indent=1) + "\n")
    if options.chart:
        if not figures.get("kernels") or not chart.RIVALS.keys() & figures["versions"]:
            raise SystemExit("The chart needs the section kernels, and gcc or numba among the peers.")
        options.chart.write_text(chart.draw(figures))


main()
