"""Data directives, which run as ordinary Python in any function."""

import dis
import functools
import linecache
from types import CodeType, FrameType, TracebackType
from typing import Any

from offloom.api import clauses
from offloom.api.arrays import named_arrays
from offloom.directives.model import Construct, DataItem, Kind
from offloom.errors import DirectiveError
from offloom.frontend.outline import KEY
from offloom.frontend.source import mangled
from offloom.location import Location
from offloom.runtime.devices import Device
from offloom.runtime.present import Held, Item

_KEY = "__offloom_key__"


class Directive:
    """What `omp("...")` gives. A stand-alone directive has already run, and `with` adds nothing to it."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        pass


class _DataRegion(Directive):
    def __init__(self, device: Device, items: list[Item], location: Location) -> None:
        self._table, self._items, self._where = device.table, items, str(location)
        self._held: list[Held] = []

    def __enter__(self) -> None:
        self._held.append(self._table.enter(self._items, self._where))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            self._table.exit(self._held.pop(), self._where, interrupted=error is not None)
        except Exception:
            if error is None:
                raise


def locate(frame: FrameType) -> Location:
    file, line = frame.f_code.co_filename, frame.f_lineno
    return Location(file, line, linecache.getline(file, line, frame.f_globals))


def execute(construct: Construct, frame: FrameType, keywords: dict[str, Any]) -> Directive:
    location = locate(frame)
    if construct.kind is Kind.COMPUTE:
        raise DirectiveError(location.describe(_why_not_compiled(construct, frame)))
    if construct.kind is Kind.DATA and _is_discarded(frame.f_code, frame.f_lasti):
        message = f"'{construct.name}' needs a body. Use it in a 'with', or use 'target enter data'."
        raise DirectiveError(location.describe(message))
    names = _Names(frame, keywords, location)
    device = clauses.device_for(
        {key: names.value(text) for key, text in construct.arguments.items()}, location
    )
    items = [
        found.item
        for clause in construct.data
        for found in named_arrays(clause, *names.item(clause), location)
    ]
    if construct.kind is Kind.DATA:
        return _DataRegion(device, items, location)
    table = device.table
    action = {Kind.ENTER_DATA: table.enter_data, Kind.EXIT_DATA: table.exit_data, Kind.UPDATE: table.update}
    action[construct.kind](items, str(location))
    return Directive()


def _why_not_compiled(construct: Construct, frame: FrameType) -> str:
    if _is_discarded(frame.f_code, frame.f_lasti):
        return f"'{construct.name}' needs a body. Write it as: with omp(...):"
    return (
        f"'{construct.name}' must be compiled. Put @jit on the function that holds it, and build "
        "the directive's text only from literals, globals and closure variables."
    )


@functools.lru_cache(maxsize=1024)
def _is_discarded(code: CodeType, call_offset: int) -> bool:
    """Whether the call at that offset is a statement by itself."""
    following = (
        i.opname for i in dis.get_instructions(code) if i.offset > call_offset and i.opname != "CALL"
    )
    return next(following, "") == "POP_TOP"


@functools.lru_cache(maxsize=4096)
def _compiled(text: str, qualified_name: str) -> CodeType:
    return compile(mangled(text, qualified_name), "<directive>", "eval")


class _Names:
    """Evaluates clause arguments with the names that the calling code has."""

    def __init__(self, frame: FrameType, keywords: dict[str, Any], location: Location) -> None:
        self._frame, self._location = frame, location
        self._locals = {**frame.f_locals, **keywords, _KEY: KEY}

    def value(self, text: str) -> Any:
        try:
            return eval(_compiled(text, self._frame.f_code.co_qualname), self._frame.f_globals, self._locals)
        except NameError as error:
            name = error.name
            message = f"the directive names '{name}', which has no value here. "
            message += f"If it should, pass it: omp(..., {name}={name})."
            raise DirectiveError(self._location.describe(message)) from None

    def item(self, clause: DataItem) -> tuple[Any, Any]:
        return self.value(clause.variable), None if clause.section is None else self.value(
            f"{_KEY}[{clause.section}]"
        )
