"""Proves that the iterations of a loop touch different elements."""

from offloom.codegen import abi
from offloom.codegen.abi import Facts
from offloom.codegen.numbering import Numbering
from offloom.codegen.strides import Strides
from offloom.ir import nodes as ir


class Dependence:
    def __init__(self, kernel: ir.Kernel, facts: Facts) -> None:
        self.disjoint, self.proven = facts.disjoint, abi.proven(kernel, facts)
        self.number = Numbering(kernel.body, self.proven)

    def is_free(self, range_: ir.Range, body: ir.Block, carried: list[ir.Carried]) -> bool:
        """Whether each array that the body writes has an axis that only this iteration's index selects."""
        strides, statements = Strides(range_, body, carried, self.proven), list(ir.walk(body))
        accesses = [s for s in statements if isinstance(s, ir.Access)]
        written = {access.array for access in accesses if ir.writes(access)}
        if written and not self.disjoint:
            return False
        # Values that one iteration can see change, or that come from memory.
        unsteady: set[ir.Value] = {*ir.phi_inputs(body), *(c.phi for c in carried)}
        for statement in statements:
            if isinstance(statement, ir.Loop) and statement.range:
                unsteady.add(statement.range.index)
            elif isinstance(statement, ir.Value) and (
                isinstance(statement, ir.Access) or not unsteady.isdisjoint(ir.operands(statement))
            ):
                unsteady.add(statement)

        def separates(indices: tuple[ir.Value, ...]) -> bool:
            moves = all(abs(strides.stride(index) or 0) >= 1 and index not in unsteady for index in indices)
            return moves and len(set(map(self.number, indices))) == 1

        axes_of = (zip(*(a.indices for a in accesses if a.array is array), strict=True) for array in written)
        return all(any(map(separates, axes)) for axes in axes_of)


def is_parallel(kernel: ir.Kernel, facts: Facts) -> bool:
    """For a loop that nobody has declared independent."""
    parallel, dependence = kernel.parallel, Dependence(kernel, facts)
    if parallel.private or len(parallel.ranges) != 1:
        return False
    return dependence.is_free(parallel.ranges[0], parallel.body, parallel.carried)
