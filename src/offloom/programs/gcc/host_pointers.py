"""An OpenACC pointer that is in no clause, for which GCC gives a region the host's value.

A GPU would fault on it. A virtual device follows it to the host's data, which is harmless only while the two
copies of that agree.
"""

from collections.abc import Sequence

from offloom.errors import MappingError
from offloom.programs import native
from offloom.programs.gcc.kinds import TO, Entry
from offloom.programs.refusal import warn_once
from offloom.runtime.devices import Device
from offloom.runtime.mappings import Mapping
from offloom.runtime.pointers import POINTER_NBYTES, section
from offloom.runtime.present import PresentTable

ADDRESSES = range(1 << 16, 1 << 47)  # which leaves out most integers and doubles


def slots(device: Device, temporaries: Sequence[Entry], entries: Sequence[Entry]) -> list[int]:
    """Return the addresses of the scalars that a region gets as they are, and that may be pointers."""
    if device.shares_memory:
        return []
    scalars = [e for e in temporaries if e.kind is TO] + [
        e for e in entries if e.kind.forced and e.kind.to_device
    ]
    return [
        e.address for e in scalars if e.size == POINTER_NBYTES and device.table.attachment(e.address) is None
    ]


def reached(table: PresentTable, slots: Sequence[int]) -> dict[int, Mapping]:
    """Return the mappings that the scalars point into, by the pointer."""
    copies = {
        value: table.lookup(section(value, 1)) for value in map(native.word, slots) if value in ADDRESSES
    }
    return {value: mapping for value, copy in copies.items() if copy and (mapping := table.mapping_at(copy))}


def check(mappings: dict[int, Mapping], location: str, *, has_run: bool) -> None:
    for pointer, mapping in mappings.items():
        problem = (
            f"the region gets the host's pointer {pointer:#x}, and not its device copy, so it would fault on a GPU. "
            "Name the pointer in a clause, as in 'present(p[0:n])'."
        )
        runs = (row for piece in mapping.pieces for row in piece.rows())
        for first, width, rows, pitch in runs:
            starts = (first + row * pitch for row in range(rows))
            if any(native.differ(start, start + mapping.offset, width) for start in starts):
                raise MappingError(f"{location}: {problem}")
        if has_run:
            warn_once(location, problem)
