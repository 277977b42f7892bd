"""Every kernel of the benchmark, by name."""

from bench.applied import problems as applied
from bench.baseline import problems as baseline

BASELINE, APPLIED = baseline.KERNELS, applied.KERNELS
KERNELS = BASELINE + APPLIED


def problem(name: str, scale: float = 1) -> applied.Problem:
    return (baseline if name in BASELINE else applied).problem(name, scale)
