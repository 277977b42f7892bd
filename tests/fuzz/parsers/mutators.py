"""Mutations that keep an input's structure, so that it gets past the first checks."""

import copy
import json

import atheris

from tests.fuzz.parsers.oracles import SHELL_CODE

_TEXTS = (
    "",
    " ",
    "\0",
    "\x1b[2J\n",
    "\ud800",
    f"a{SHELL_CODE}",
    f"'{SHELL_CODE}'",
    "0\r",
    '"1"',
    "9" * 5000,
    "0,1",
)
_NUMBERS = (0, 1, 2, -1, -4, 64, 9000, 2**31, 2**63 - 1, 10**30, 1.5, float("nan"), True, False, None)


def of_text(data, max_size, random):
    """Now and then, repeat a piece at great length, which shows huge numbers, deep nests and quadratic time."""
    if len(data) > max_size // 8:
        at = random.randrange(len(data))
        return data[:at] + data[random.randrange(at, len(data)) :]
    if not data or random.randrange(300):
        return atheris.Mutate(data, max_size)
    at = random.randrange(len(data))
    piece = data[at : at + random.choice((1, 1, 1, 2, 3, 8))]
    data = data[:at] + piece * ((max_size - len(data) - 1) // len(piece)) + data[at:]
    return data[: -len(piece)] + b"!" if not random.randrange(4) else data


def in_place(data, spans, random):
    """Change a few fields within the spans. Nothing moves, as a binary file is full of offsets."""
    changed = bytearray(data)
    for span in random.choices(spans, k=random.choice((1, 1, 1, 2, 4))):
        width = random.choice((1, 1, 2, 4, 4, 8, 8, 32))
        at = span.start + random.randrange(len(span)) // min(width, 8) * min(width, 8)
        if old := bytes(changed[at : at + width]):
            changed[at : at + len(old)] = _field(old, data, random.choice(spans), random)
    return bytes(changed)


def _field(old, data, other, random):
    top, value = 1 << 8 * len(old), int.from_bytes(old, "little")
    match random.randrange(4):
        case 0:
            value = random.choice((0, 1, top - 1, top // 2, top // 2 - 1, len(data), len(data) - 1))
        case 1:
            value += random.choice((-1, 1)) * random.choice((1, 2, 4, 8, 24, 64, 4096))
        case 2:
            at = random.choice(other) // 4 * 4
            value = int.from_bytes(data[at : at + len(old)], "little")
        case 3:  # libFuzzer's own, which knows the dictionary and what was compared
            new = atheris.Mutate(old, len(old))
            return new + old[len(new) :]
    return (value % top).to_bytes(len(old), "little")


def of_json(data, max_size, words, random):
    """Change, add, drop or repeat a value. `words` has likely keys, and the likely values of each."""
    try:
        top = json.loads(data)
        assert isinstance(top, dict) and random.randrange(10)
    except (ValueError, RecursionError, AssertionError):
        return atheris.Mutate(data, max_size)
    for _ in range(random.choice((1, 1, 2, 4))):
        parent = random.choice(list(_containers(top)))
        keys = list(parent if isinstance(parent, dict) else range(len(parent)))
        key, choice = random.choice(keys or [None]), random.randrange(8)
        if key is None or choice == 0:
            if isinstance(parent, dict):
                key = random.choice(random.choice((list(words), list(words), _TEXTS)))
                parent[key] = _value("", words.get(key), random)
            else:
                parent.append(random.choice(_TEXTS) if key is None else copy.deepcopy(parent[key]))
        elif choice == 1:
            del parent[key]
        else:
            parent[key] = _value(parent[key], words.get(key), random)
    return json.dumps(top).encode(random.choice(("utf-8",) * 8 + ("utf-8-sig", "utf-16")))


def _containers(value):
    if isinstance(value, dict | list):
        yield value
        for each in value.values() if isinstance(value, dict) else value:
            yield from _containers(each)


def _value(old, likely, random):
    if likely and random.randrange(4):
        return random.choice(likely)
    if not random.randrange(10):
        return random.choice((*_NUMBERS, "", [], {}, [0]))
    if isinstance(old, bool):
        return not old
    return random.choice(_NUMBERS if isinstance(old, int) else _TEXTS)
