"""Tells when two values are certainly equal."""

from collections.abc import Hashable

from offloom.ir import nodes as ir


def is_lossless(op: ir.Op) -> bool:
    """Whether a cast between integers keeps every value."""
    source, target = op.args[0].type, op.type
    if source.is_float or target.is_float:
        return False
    return target.limits[0] <= source.limits[0] and source.limits[1] <= target.limits[1]


class Numbering:
    """Equal values get one number. Each of `in_range` equals its raw index."""

    def __init__(self, body: ir.Block, in_range: frozenset[ir.Value] | set[ir.Value] = frozenset()) -> None:
        self._by_key: dict[Hashable, int] = {}
        self._by_value: dict[ir.Value, int] = {}
        for statement in ir.walk(body):
            if isinstance(statement, ir.Index) and statement in in_range:
                self._by_value[statement] = self(statement.raw)
            elif isinstance(statement, ir.Op) and statement.name == "cast" and is_lossless(statement):
                self._by_value[statement] = self(statement.args[0])
            elif isinstance(statement, ir.Op):
                key = (statement.name, statement.type.strong, *map(self, statement.args))
                self._by_value[statement] = self._number(key)

    def _number(self, key: Hashable) -> int:
        return self._by_key.setdefault(key, len(self._by_key))

    def __call__(self, value: ir.Value) -> int:
        if value not in self._by_value:
            self._by_value[value] = self._number(repr(value.value) if isinstance(value, ir.Const) else value)
        return self._by_value[value]
