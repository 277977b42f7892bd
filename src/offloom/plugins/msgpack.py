"""A reader of MessagePack, in which an AMD code object describes its kernels."""

import struct

from offloom.plugins.elf import damaged, span, unpack

_DEEPEST = 32
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + index: struct.Struct(f">{code}") for index, code in enumerate("fdBHIQbhiq")}
_SIZED = {
    first + index: (kind, struct.Struct(f">{code}"))
    for first, kind, codes in (
        (0xC4, bytes, "BHI"),
        (0xD9, str, "BHI"),
        (0xDC, list, "HI"),
        (0xDE, dict, "HI"),
    )
    for index, code in enumerate(codes)
}
_WHAT = "the kernels' metadata"


def loads(data: bytes) -> object:
    """Return the first value in `data`, or raise ImageError."""
    return _value(data, 0, _DEEPEST)[0]


def _value(data: bytes, at: int, depth: int) -> tuple[object, int]:
    """Return the value at `at`, and where it ends."""
    tag, at = span(data, at, 1, _WHAT)[0], at + 1
    if tag < 0x80 or tag >= 0xE0:
        return tag if tag < 0x80 else tag - 0x100, at
    if tag in _CONSTANTS:
        return _CONSTANTS[tag], at
    if number := _NUMBERS.get(tag):
        return unpack(number, data, at, _WHAT)[0], at + number.size
    kind: type
    if tag < 0xC0:
        kind, count = (
            (dict, tag - 0x80) if tag < 0x90 else (list, tag - 0x90) if tag < 0xA0 else (str, tag - 0xA0)
        )
    elif tag in _SIZED:
        kind, length = _SIZED[tag]
        count, at = unpack(length, data, at, _WHAT)[0], at + length.size
    else:
        raise damaged(f"{_WHAT} has the unknown tag {tag:#x}")
    if kind in (bytes, str):
        raw = span(data, at, count, _WHAT)
        return raw.decode(errors="replace") if kind is str else raw, at + count
    if not depth:
        raise damaged(f"{_WHAT} nests more than {_DEEPEST} deep")
    items = []
    for _ in range(2 * count if kind is dict else count):
        item, at = _value(data, at, depth - 1)
        items.append(item)
    if kind is list:
        return items, at
    return {key: item for key, item in zip(items[::2], items[1::2], strict=True) if isinstance(key, str)}, at
