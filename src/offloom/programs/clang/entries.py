"""The table in which Clang lists a file's regions, variables and requirements, on disk or in memory."""

import struct
from typing import NamedTuple

INDIRECT, REQUIRES, VTABLE = 0x8, 0x10, 0x20
OPENMP = 1  # of the offloading models
START_OF_NEW = bytes(8) + b"\1\0\1\0"  # reserved, version 1, OpenMP

_CLAUSES = {
    0x2: "reverse_offload",
    0x4: "unified_address",
    0x8: "unified_shared_memory",
    0x10: "dynamic_allocators",
}


class Row(NamedTuple):
    address: int  # on the host: a variable's, or a byte that stands for a region
    name: int  # an address
    nbytes: int
    flags: int
    data: int
    model: int = OPENMP


class Layout(NamedTuple):
    section: str
    format: struct.Struct
    fields: tuple[str, ...]
    name_at: int

    def rows(self, table: bytes) -> list[Row]:
        return [Row(**dict(zip(self.fields, each, strict=True))) for each in self.format.iter_unpack(table)]


_NEW_FIELDS = "model", "flags", "address", "name", "nbytes", "data"
NEW = Layout("llvm_offload_entries", struct.Struct("<10xHIQQQQ8x"), _NEW_FIELDS, 24)  # from Clang 20 on
OLD = Layout("omp_offloading_entries", struct.Struct("<QQQII"), Row._fields[:-1], 8)


def clauses(mask: int) -> list[str]:
    """Name the `requires` clauses in the data of a row that is flagged REQUIRES."""
    return [name for bit, name in _CLAUSES.items() if mask & bit]
