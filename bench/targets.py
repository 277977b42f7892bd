"""Holds the figures of a run against the project's targets."""

from collections.abc import Iterable, Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

from bench import catalog, peers
from bench.bandwidth import STREAMING

Figures = dict[str, Any]
Times = dict[str, float]
PAGE_NOISE_NBYTES = 4e6  # the peaks of two like processes differ by a few huge pages


class Verdict(NamedTuple):
    subject: str
    target: str
    figure: str
    met: bool


def fastest_peer(times: Times) -> str | None:
    return min(times.keys() & peers.RIVALS.keys(), key=times.__getitem__, default=None)


def ratios(kernels: dict[str, Times], names: Iterable[str], slow: str | None, fast: str) -> dict[str, float]:
    """The time of `slow`, by default the fastest peer, over that of `fast`, for the kernels that both ran."""
    found = {}
    for name in names:
        times = kernels.get(name, {})
        if fast in times and (rival := slow or fastest_peer(times)) in times:
            found[name] = times[rival] / times[fast]
    return found


def share_of_bandwidth(rates: dict[str, float]) -> float:
    return rates["offloom"] / max(rate for who, rate in rates.items() if who != "offloom")


def tenfold(sizes: dict[str, dict[str, float]]) -> float:
    """The ratio of the times, for exactly ten times the elements: odd extents make the sizes miss that a little."""
    small, large = (sizes[size]["seconds"] / sizes[size]["nbytes"] for size in ("small", "large"))
    return 10 * large / small


def growth_nbytes(sizes: dict[str, dict[str, float]]) -> float:
    return sizes["large"]["overhead_nbytes"] - sizes["small"]["overhead_nbytes"]


def verdicts(figures: Figures) -> Iterator[Verdict]:
    """One for each target that the run measured."""
    yield from _throughput(figures.get("kernels", {}))
    if shares := {name: share_of_bandwidth(rates) for name, rates in figures.get("bandwidth", {}).items()}:
        least = min(shares, key=shares.__getitem__)
        figure = f"least {shares[least]:.0%} ({least})"
        yield Verdict(
            f"Streaming, {len(shares)} of {len(STREAMING)}",
            ">= 90% of bandwidth",
            figure,
            shares[least] >= 0.9,
        )
    yield from _latency(figures)
    if scaling := figures.get("scaling"):
        worst = max(scaling, key=lambda name: tenfold(scaling[name]))
        ratio, growth = tenfold(scaling[worst]), max(map(growth_nbytes, scaling.values()))
        yield Verdict("Ten times the elements: time", "<= 11x", f"most {ratio:.1f}x ({worst})", ratio <= 11)
        figure = f"most {growth / 1e6:+.1f} MB"
        yield Verdict("Ten times the elements: memory", "no growth", figure, growth <= PAGE_NOISE_NBYTES)


def _throughput(kernels: dict[str, Times]) -> Iterator[Verdict]:
    for title, names, rival, goal in [
        ("Baseline", catalog.BASELINE, "gcc", 2.5),
        ("Applied", catalog.APPLIED, "numba", 2),
    ]:
        if found := ratios(kernels, names, rival, "offloom"):
            mean, least = geometric_mean(found.values()), min(found, key=found.__getitem__)
            yield Verdict(
                f"{title} against {rival}, {len(found)} of {len(names)}",
                f"mean >= {goal}x, least >= 0.9x",
                f"{mean:.2f}x, least {found[least]:.2f}x ({least})",
                mean >= goal and found[least] >= 0.9,
            )
    if found := ratios(kernels, kernels, None, "offloom-fast"):
        mean = geometric_mean(found.values())
        subject = f"fastmath against the fastest, {len(found)} of {len(catalog.KERNELS)}"
        yield Verdict(subject, "mean >= 1.3x", f"{mean:.2f}x", mean >= 1.3)
    if found := ratios(kernels, kernels, "offloom", "offloom-unchecked"):
        cost = geometric_mean(found.values()) - 1
        subject = f"Cost of bounds checks, {len(found)} of {len(catalog.KERNELS)}"
        yield Verdict(subject, "mean <= 5%", f"{cost:+.1%}", cost <= 0.05)


def _latency(figures: Figures) -> Iterator[Verdict]:
    if "numba" in (call := figures.get("call", {})):
        ratio = call["offloom"] / call["numba"]
        figure = f"{ratio:.2f}x ({1e6 * call['offloom']:.2f} µs)"
        yield Verdict("A call with 16 elements", "<= 1x Numba's time", figure, ratio <= 1)
    if seconds := figures.get("virtual"):
        yield Verdict("A region on a virtual device", "<= 5 µs", f"{1e6 * seconds:.2f} µs", seconds <= 5e-6)
    for state in "cold", "warm":
        if f"numba {state}" in (startup := figures.get("startup", {})):
            seconds = startup[f"offloom {state}"]
            ratio = seconds / startup[f"numba {state}"]
            figure = f"{ratio:.2f}x ({seconds:.2f} s)"
            yield Verdict(f"Start to first result, {state}", "<= 0.5x Numba's time", figure, ratio <= 0.5)
