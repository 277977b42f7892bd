"""Each device's code for a region, and its copies of `declare target` and `acc declare` variables."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from offloom.errors import ImageError
from offloom.location import printable
from offloom.plugins.locks import fork_safe_lock
from offloom.programs import native
from offloom.programs.gcc import modules
from offloom.programs.gcc.modules import Module, Variable
from offloom.programs.refusal import Refusal
from offloom.runtime import devices
from offloom.runtime.devices import Device
from offloom.runtime.mappings import Item
from offloom.runtime.pointers import section

if TYPE_CHECKING:
    from offloom.programs.gcc.twins import Twin

_REQUIREMENTS = {
    0x10: "unified_address",
    0x20: "unified_shared_memory",
    0x80: None,  # reverse_offload, which is refused where it is used
    0x400: "unified_shared_memory",  # self_maps
}


class _Image:
    """The twins of one device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._twins: dict[Module, Twin] = {}
        self._declared: dict[Variable, Module] = {}

    def translate(self, address: int) -> int:
        for module, twin in self._twins.items():
            if module.holds(address):
                return address - module.base + twin.base
        return address

    def unload(self, module: Module) -> None:
        for variable in [variable for variable, holder in self._declared.items() if holder is module]:
            self._device.table.undeclare(section(variable.address, variable.nbytes), module.name)
            del self._declared[variable]
        if twin := self._twins.pop(module, None):
            twin.release()

    def load(self, wanted: Sequence[Module], variables: dict[Variable, Module]) -> None:
        from offloom.programs.gcc.twins import Twin  # which most programs start without

        fresh = {module: Twin(module) for module in wanted if module not in self._twins}
        self._twins |= fresh
        for module, twin in fresh.items():
            native.copies[range(twin.base, twin.base + module.stop - module.base)] = module.file
        for twin, borrowed in [(twin, twin.link(self.translate)) for twin in fresh.values()]:
            for name, address, nbytes in borrowed:  # such a variable starts as its library's twin has it
                origins = (module.find(name, own=True) for module in fresh if module is not twin.module)
                if origin := next((at for at in origins if self.translate(at) != at), None):
                    ctypes.memmove(twin.base + address, self.translate(origin), nbytes)
        for variable, module in variables.items():
            if variable not in self._declared:
                address, nbytes, is_link = variable
                item = Item(section(address, nbytes), f"{address:#x}", False, False, None)
                self._device.table.declare(item, self.translate(address), module.name, link=is_link)
                self._declared[variable] = module


_lock = fork_safe_lock()
_loads = 0
_modules: list[Module] = []
_images: dict[Device, _Image] = {}


def require(mask: int) -> None:
    if unknown := mask & ~sum(_REQUIREMENTS):
        raise Refusal(
            f"the program has a 'requires' clause that offloom does not know (GCC's bits {unknown:#x}). "
            "Remove the clause, or build with an older GCC."
        )
    devices.require([name for bit, name in _REQUIREMENTS.items() if mask & bit and name])


def refresh(loads: int) -> None:
    """Catch up with the dynamic linker, which has loaded or unloaded a file that many times."""
    global _loads, _modules
    if loads <= _loads:
        return
    listed = modules.loaded()
    with _lock:
        if loads <= _loads:
            return
        known = {module.identity: module for module in _modules}
        _modules = [known.pop(module.identity, module) for module in listed]
        for image in _images.values():
            for module in known.values():
                image.unload(module)
        if variables := {
            each: _holder(each.address) for module in _modules for each in module.tables.variables
        }:
            wanted = _reaching(variables)
            for device in devices.devices():
                if device.kind == "virtual" and not device.shares_memory:
                    _load(_images.setdefault(device, _Image(device)), wanted, variables)
        _loads = loads


def code_of(region: int, device: Device, location: str) -> int:
    """Return the device's version of an outlined function."""
    if device.shares_memory:
        return region
    with _lock:
        if region not in (module := _holder(region)).tables.regions:
            raise Refusal(
                f"{location}: {printable(module.name)} has lost GCC's tables of regions and 'declare target' "
                "variables, so those cannot be told from the host's. Link it without --gc-sections, keep its "
                "section headers, and use a GCC that was configured for offloading."
            )
        return _images[device].translate(region) if device in _images else region


def is_static(address: int) -> bool:
    return any(module.start <= address < module.stop for module in _modules)


def is_constant(address: int) -> bool:
    """Tell whether a store would fault. GCC copies back a constant that it knows only as an argument."""
    for module in _modules:
        if module.start <= address < module.stop:
            return module.is_constant(address)
    return False


def _holder(address: int) -> Module:
    return next(module for module in _modules if module.holds(address))


def _load(image: _Image, wanted: Sequence[Module], variables: dict[Variable, Module]) -> None:
    try:
        image.load(wanted, variables)
    except ImageError as error:
        raise Refusal(str(error)) from None


def _reaching(variables: dict[Variable, Module]) -> list[Module]:
    """Return the modules through which a region can get to one of the variables."""
    found = {*variables.values(), *(module for module in _modules if module.tables.variables)}
    exported = {name for variable in variables if (name := native.symbol_at(variable.address))}
    if exported:
        found |= {module for module in _modules if not exported.isdisjoint(module.imports)}
    while callers := {module for module in _modules if module not in found and _calls(module, found)}:
        found |= callers
    for module in found:
        if module.tables.has_indirect:
            raise Refusal(
                f"{printable(module.name)} has both 'declare target indirect' functions and 'declare target' "
                "variables. A call through a pointer would use the host's variables. Call the functions by name."
            )
        if not module.is_movable:
            raise Refusal(
                f"cannot give the 'declare target' or 'acc declare' variables of {printable(module.name)} a copy "
                "on the device, as it is not position-independent. Build it with -fPIE -pie."
            )
    return [module for module in _modules if module in found]


def _calls(module: Module, others: Iterable[Module]) -> bool:
    """What the executable exports may be the program's `malloc`, so only a module with regions follows that."""
    has_regions = bool(module.tables.regions)
    if not (has_regions or module.is_movable):
        return False
    callees = [other for other in others if has_regions or other is not _modules[0]]
    return bool(callees) and any(
        other.holds(at) for at in map(module.find, module.imports) for other in callees
    )
