"""One target under atheris: `python -m tests.fuzz.parsers.harness TARGET [libFuzzer's arguments]`.

A target has `check(data)`, which raises on a fault, and may have `mutate(data, max_size, random)`.
It imports only what it tests, as all of offloom that it imports is instrumented.
"""

import importlib
import random
import sys

import atheris

name = sys.argv.pop(1)
with atheris.instrument_imports(include=["offloom", "elftools"], exclude=["elftools.construct.core"]):
    target = importlib.import_module(f"tests.fuzz.parsers.targets.{name}")


def mutate(data, max_size, seed):
    return target.mutate(data, max_size, random.Random(seed))[:max_size]


atheris.Setup(sys.argv, target.check, **{"custom_mutator": mutate} if hasattr(target, "mutate") else {})
atheris.Fuzz()
