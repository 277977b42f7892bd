"""Constructs and clauses, free of any standard's spelling."""

from dataclasses import dataclass, field
from enum import Enum, Flag, auto


class Kind(Enum):
    COMPUTE = auto()
    DATA = auto()
    ENTER_DATA = auto()
    EXIT_DATA = auto()
    UPDATE = auto()
    REQUIRES = auto()


class Level(Flag):
    """The levels of parallelism that a construct opens."""

    NONE = 0
    TEAM = auto()
    THREAD = auto()
    LANE = auto()


class Sharing(Enum):
    PRIVATE = "private"
    FIRSTPRIVATE = "firstprivate"
    LASTPRIVATE = "lastprivate"
    SHARED = "shared"


@dataclass(frozen=True)
class DataItem:
    """One variable or section of a map or motion clause. Its texts are Python expressions."""

    text: str
    variable: str
    section: str | None  # what stands between the last brackets
    to_device: bool
    from_device: bool
    always: bool = False
    present: bool = False
    delete: bool = False


@dataclass
class Construct:
    name: str
    kind: Kind
    offloaded: bool
    levels: Level = Level.NONE
    is_loop: bool = False
    data: list[DataItem] = field(default_factory=list)
    device_uses: list[DataItem] = field(default_factory=list)  # stand for their device copies in the body
    requirements: set[str] = field(default_factory=set)
    reductions: dict[str, str] = field(default_factory=dict)  # variable -> operator
    sharing: dict[Sharing, list[str]] = field(default_factory=lambda: {kind: [] for kind in Sharing})
    # Python expressions by clause. `if` is spread over "if_target", "if_parallel" and "if_simd".
    arguments: dict[str, str] = field(default_factory=dict)

    def expressions(self) -> list[str]:
        """Every Python expression that is evaluated where the directive stands."""
        return [*self.arguments.values(), *(item.text for item in (*self.data, *self.device_uses))]
