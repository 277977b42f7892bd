"""Which changes of an element are a single atomic instruction."""

from collections.abc import Container

from offloom import ir


def as_instruction(
    new: ir.Value, old: ir.Value, dependent: Container[ir.Value]
) -> tuple[str, ir.Value | None]:
    """The operator and operand of the one instruction that turns the old value into the new; else no operator."""

    def plain(value: ir.Value) -> ir.Value:
        while (
            isinstance(value, ir.Op)
            and value.name == "cast"
            and value.args[0].type.strong == value.type.strong
        ):
            value = value.args[0]
        return value

    new = plain(new)
    if new is old or new not in dependent:
        return ("load", None) if new is old else ("xchg", new)
    takes = ("add", "sub") if old.type.is_float else ("add", "sub", "and", "or", "xor", "min", "max")
    if (
        isinstance(new, ir.Op)
        and new.name in takes
        and new.type.strong == old.type.strong
        and not old.type.is_bool
    ):
        for own, other in (new.args, new.args[::-1])[: 1 if new.name == "sub" else 2]:
            if plain(own) is old and other not in dependent:
                return new.name, other
    return "", None
