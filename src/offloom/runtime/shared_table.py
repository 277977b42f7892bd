"""The present table of a device that has no memory of its own."""

from collections.abc import Sequence

from offloom.errors import MappingError
from offloom.runtime import ordering
from offloom.runtime.mappings import Held, Item
from offloom.runtime.present import PresentTable
from offloom.runtime.views import View


class SharedTable(PresentTable):
    """The table of a device that works on host memory: everything is present, at its own address."""

    def enter(self, items: Sequence[Item], location: str) -> Held:
        return Held([item.view.address for item in items], [None] * len(items), items)

    def exit(self, held: Held, location: str, *, copy_back: bool = True, interrupted: bool = False) -> None:
        held._items = ()

    def enter_data(self, items: Sequence[Item], location: str) -> Held:
        return self.enter(items, location)

    def exit_data(self, items: Sequence[Item], location: str) -> None:
        ordering.finish_in_place(self._backend, items)

    def update(self, items: Sequence[Item], location: str) -> None:
        pass

    def lookup(self, view: View) -> int | None:
        return view.address

    def translate(self, item: Item, location: str) -> int | None:
        return item.view.address

    def pointee(self, address: int, *, to_attach: bool = False) -> int | None:
        return address

    def attach(self, slot: int, value: int, location: str, *, counted: bool = True) -> bool:
        return True

    def declare(self, item: Item, address: int, location: str, *, link: bool = False) -> None:
        pass

    def host_address(self, address: int) -> int | None:
        return address

    def associate(self, item: Item, address: int, location: str) -> None:
        if address != item.view.address:
            raise MappingError(
                f"{location}: cannot give '{item.name}' other memory on device {self._number}, which works on "
                "the host's own. Use the array itself there."
            )

    def disassociate(self, address: int, location: str) -> None:
        pass
