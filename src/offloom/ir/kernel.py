"""A whole kernel."""

from dataclasses import dataclass, field

from offloom.ir.nodes import (
    Access,
    Array,
    Atomic,
    Block,
    Parallel,
    Param,
    Space,
    Statement,
    Store,
    Value,
)
from offloom.ir.walks import asks_identity, walk, writes


@dataclass(eq=False)
class Kernel:
    name: str  # says where its region is in the source
    arrays: list[Array]
    scalars: list[Param]
    prologue: Block  # computes the ranges; every thread runs it
    parallel: Parallel
    reorderable: bool  # whether the ranges of the nest may change places
    fastmath: bool
    boundscheck: bool
    # For each fork: the threads that it asks for, if it does, and whether a larger team would be wrong.
    forks: list[tuple[Value | None, bool]] = field(default_factory=list)
    unproven: bool = False  # its loop must run in order unless its iterations prove independent
    asks_threads: bool = False  # the user's own code does, and so may rely on the size of a team
    sums: set[Array] = field(default_factory=set)  # the copies that reductions with `+` accumulate in
    # Accesses that the user did not write as such: to shared scalars, to buffers, and to combine copies.
    generated: set[Statement] = field(default_factory=set)
    is_ordered: bool = False  # one thread runs it, and no directive's promise of independence holds

    @property
    def body(self) -> Block:
        return [*self.prologue, self.parallel]

    def written_arrays(self) -> set[Array]:
        return {s.array for s in walk(self.body) if isinstance(s, Store | Atomic) and writes(s)}

    def scratch(self, *spaces: Space) -> list[Array]:
        accessed = (s.array for s in walk(self.body) if isinstance(s, Access))
        return list(dict.fromkeys(array for array in accessed if array.space in spaces))

    def has(self, *kinds: type) -> bool:
        return any(isinstance(statement, kinds) for statement in walk(self.parallel.body))

    def tells_threads_apart(self) -> bool:
        """Whether it can matter which thread runs an iteration."""
        return (
            self.is_ordered
            or asks_identity(self.body)
            or bool(self.parallel.private)
            or not self.parallel.ranges
        )
