"""Enough of 64-bit little-endian ELF to read GPU code, with every offset checked.

Drivers trust the offsets in an image, and CUDA's is not even told the length. So a file whose
tables point outside it must never reach one.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from offloom.errors import ImageError

MAGIC = b"\x7fELF"
ET_REL, ET_EXEC, ET_DYN = 1, 2, 3
EM_PPC64, EM_X86_64, EM_AARCH64, EM_CUDA, EM_AMDGPU = 21, 62, 183, 190, 224
PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_NOTE = 1, 2, 3, 4
SHT_SYMTAB, SHT_STRTAB, SHT_NOTE, SHT_NOBITS, SHT_DYNSYM = 2, 3, 7, 8, 11

HEADER = struct.Struct("<4sBBxBB7xHH4x8xQQI2xHHHHH")
SECTION = struct.Struct("<IIQQQQII8xQ")
SEGMENT = struct.Struct("<I4xQQ8xQQ8x")
SYMBOL = struct.Struct("<IBBHQQ")
_NOTE = struct.Struct("<III")
# These take no room in the file. The others are a cubin's global, local and shared memory.
_WITHOUT_CONTENTS = {SHT_NOBITS, 0x70000007, 0x70000009, 0x7000000A, 0x70000015}
_LONGEST_NAME = 1 << 16


class Section(NamedTuple):
    name_offset: int
    type: int
    flags: int
    address: int
    offset: int
    nbytes: int
    link: int
    info: int
    entry_nbytes: int


class Segment(NamedTuple):
    type: int
    offset: int
    address: int
    nbytes: int
    memory_nbytes: int


class Symbol(NamedTuple):
    name: str
    type: int
    other: int
    section: int
    value: int
    nbytes: int


def damaged(what: str) -> ImageError:
    return ImageError(f"it is truncated or damaged: {what}.")


def unpack(layout: struct.Struct, data: bytes, offset: int, what: str) -> tuple[Any, ...]:
    return layout.unpack(span(data, offset, layout.size, what))


def span(data: bytes, offset: int, nbytes: int, what: str) -> bytes:
    _check(data, offset, nbytes, what)
    return data[offset : offset + nbytes]


def _check(data: bytes, offset: int, nbytes: int, what: str) -> None:
    if offset + nbytes > len(data):
        raise damaged(f"{what} ends at byte {offset + nbytes}, of {len(data)}")


class Elf:
    """A file whose header, sections and segments all lie within it. Anything else is an ImageError."""

    def __init__(self, data: bytes) -> None:
        if not data.startswith(MAGIC):
            raise ImageError("it is not an ELF file.")
        _, width, order, os_abi, abi_version, kind, machine, *rest = unpack(HEADER, data, 0, "the header")
        segments_at, sections_at, flags, segment_nbytes, segments, section_nbytes, sections, names = rest
        if (width, order) != (2, 1):
            raise ImageError("it is not a 64-bit little-endian ELF file, as all GPU code is.")
        self.data = data
        self.os_abi: int = os_abi
        self.abi_version: int = abi_version
        self.type: int = kind
        self.machine: int = machine
        self.flags: int = flags
        self.segments = [
            Segment(*row) for row in self._table(SEGMENT, segments_at, segments, segment_nbytes, "segment")
        ]
        self.sections = [
            Section(*row) for row in self._table(SECTION, sections_at, sections, section_nbytes, "section")
        ]
        self._names: int = names
        for index, segment in enumerate(self.segments):
            _check(data, segment.offset, segment.nbytes, f"segment {index}")
            if segment.type == PT_LOAD and segment.nbytes > segment.memory_nbytes:
                raise damaged(f"segment {index} is larger in the file than in memory")
        for index, section in enumerate(self.sections):
            if section.type not in _WITHOUT_CONTENTS:
                _check(data, section.offset, section.nbytes, f"section {index}")
            self.name(section)

    def name(self, section: Section) -> str:
        return self._string(self._names, section.name_offset)

    def contents(self, section: Section) -> bytes:
        return span(self.data, section.offset, section.nbytes, "a section")

    def symbols(self) -> Iterator[Symbol]:
        """Yield the static symbols, and then the dynamic ones."""
        for kind in (SHT_SYMTAB, SHT_DYNSYM):
            if table := next((section for section in self.sections if section.type == kind), None):
                count = table.nbytes // SYMBOL.size
                for name, info, *rest in self._table(
                    SYMBOL, table.offset, count, table.entry_nbytes, "symbol"
                ):
                    yield Symbol(self._string(table.link, name), info & 0xF, *rest)

    def notes(self) -> Iterator[tuple[bytes, int, bytes]]:
        """Yield the owner, type and contents of each note."""
        places = [(each.offset, each.nbytes) for each in self.sections if each.type == SHT_NOTE]
        places = places or [(each.offset, each.nbytes) for each in self.segments if each.type == PT_NOTE]
        if sum(nbytes for _, nbytes in places) > len(self.data):
            raise damaged("its notes overlap")
        for offset, nbytes in places:
            notes, at = self.data[offset : offset + nbytes], 0
            while at < len(notes):
                owner_nbytes, contents_nbytes, kind = unpack(_NOTE, notes, at, "a note")
                owner = span(notes, at + _NOTE.size, owner_nbytes, "a note")
                at += _NOTE.size + owner_nbytes + -owner_nbytes % 4
                yield owner.rstrip(b"\0"), kind, span(notes, at, contents_nbytes, "a note")
                at += contents_nbytes + -contents_nbytes % 4

    def _table(
        self, layout: struct.Struct, offset: int, count: int, entry_nbytes: int, what: str
    ) -> Iterator[tuple[Any, ...]]:
        if count and entry_nbytes != layout.size:
            raise damaged(f"a {what} entry has {entry_nbytes} bytes, not {layout.size}")
        return layout.iter_unpack(
            span(self.data, offset if count else 0, count * layout.size, f"the {what} table")
        )

    def _string(self, index: int, offset: int) -> str:
        if index >= len(self.sections) or self.sections[index].type != SHT_STRTAB:
            raise damaged(f"section {index} should hold names")
        table = self.sections[index]
        start = table.offset + offset
        limit = min(table.offset + table.nbytes, start + _LONGEST_NAME, len(self.data))
        end = self.data.find(b"\0", start, limit) if start < limit else -1
        if end < 0:
            raise damaged(f"a name runs out of section {index}")
        return self.data[start:end].decode(errors="replace")
