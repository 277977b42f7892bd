"""OpenMP's spelling of constructs and clauses."""

import ast
import functools
import re

from offloom.directives.model import Construct, DataItem, Kind, Level, Sharing
from offloom.directives.scanner import Word, expression, quoted, scan, split, suggestion
from offloom.errors import DirectiveError
from offloom.runtime.discovery import REQUIREMENTS

_DEVICE_USES = {"use_device_ptr", "use_device_addr"}
_DATA_DIRECTIVES = {
    "target data": (Kind.DATA, {"map", "device", "if"} | _DEVICE_USES),
    "target enter data": (Kind.ENTER_DATA, {"map", "device", "if"}),
    "target exit data": (Kind.EXIT_DATA, {"map", "device", "if"}),
    "target update": (Kind.UPDATE, {"to", "from", "device", "if"}),
}
_COMPUTE_DIRECTIVES = (
    "target",
    "target teams distribute parallel for",
    "target teams distribute parallel for simd",
    "target teams distribute",
    "target teams distribute simd",
    "target teams loop",
    "target parallel for",
    "target parallel for simd",
    "target parallel loop",
    "target simd",
    "parallel for",
    "parallel for simd",
    "parallel loop",
    "simd",
)
DIRECTIVES = (*_COMPUTE_DIRECTIVES, *_DATA_DIRECTIVES)

_LOOP_CLAUSES = {"collapse", "private", "lastprivate"}
_CLAUSES_OF_LEAF = {
    "target": {"map", "device", "if", "private", "firstprivate", "thread_limit"},
    "teams": {"num_teams", "thread_limit", "reduction", "shared"},
    "distribute": _LOOP_CLAUSES,
    "parallel": {"if", "num_threads", "firstprivate", "reduction", "shared"},
    "for": _LOOP_CLAUSES,
    "loop": _LOOP_CLAUSES,
    "simd": {"if", "reduction", "safelen"} | _LOOP_CLAUSES,
}
_LEVELS_OF_LEAF = {
    "teams": Level.TEAM,
    "parallel": Level.THREAD,
    "simd": Level.LANE,
    "loop": Level.THREAD | Level.LANE,
}
CLAUSES = {"to", "from"}.union(_DEVICE_USES, *_CLAUSES_OF_LEAF.values())

# The rest of the standard, known so that it is refused by name and not as a misspelling.
_OTHER_DIRECTIVE_WORDS = {
    *("assume", "atomic", "barrier", "cancel", "critical", "declare", "flush", "masked", "master"),
    *("metadirective", "ordered", "scan", "scope", "section", "sections", "single", "task"),
    *("taskgroup", "taskloop", "taskwait", "taskyield", "threadprivate", "tile", "unroll", "workshare"),
}
_OTHER_CLAUSES = {
    *("aligned", "allocate", "bind", "copyin", "default", "defaultmap", "depend", "dist_schedule"),
    *("has_device_addr", "in_reduction", "is_device_ptr", "linear", "nontemporal", "nowait", "order"),
    *("ordered", "proc_bind", "schedule", "simdlen", "uses_allocators"),
}
_OTHER_REQUIREMENTS = {
    *("atomic_default_mem_order", "device_safesync", "dynamic_allocators", "reverse_offload", "self_maps")
}
_DIRECTIVE_WORDS = {word for name in DIRECTIVES for word in name.split()}

_MAP_TYPES = {
    Kind.COMPUTE: ("tofrom", "to", "from", "alloc"),
    Kind.DATA: ("tofrom", "to", "from", "alloc"),
    Kind.ENTER_DATA: ("to", "alloc"),
    Kind.EXIT_DATA: ("from", "release", "delete"),
}
_OPERATORS = {
    "+": "add",
    "-": "add",
    "*": "mul",
    "max": "max",
    "min": "min",
    "&": "and",
    "|": "or",
    "^": "xor",
    "&&": "all",
    "and": "all",
    "||": "any",
    "or": "any",
}
_SENTINEL = re.compile(r"\s*(#\s*pragma\s+omp|!\$omp|omp)\s+", re.IGNORECASE)


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Construct:
    """The construct that the text spells. Callers share the result, and must not change it."""
    if sentinel := _SENTINEL.match(text):
        raise DirectiveError(f"leave out {quoted(sentinel[1])}: write omp({text[sentinel.end() :]!r:.120}).")
    words = scan(text)
    if words[:1] == [Word("requires", None)]:
        return _requires(words[1:])
    leaves = []
    while words and words[0].name in _DIRECTIVE_WORDS and words[0].argument is None:
        leaves.append(words.pop(0).name)
    name = " ".join(leaves)
    if words and words[0].name not in CLAUSES | _OTHER_CLAUSES:
        _refuse_word(name, words[0])
    construct, allowed = _construct(name, leaves)
    for word in words:
        _add_clause(construct, word, allowed)
    if construct.kind is not Kind.COMPUTE and not (construct.data or construct.device_uses):
        needed = "a 'to' or 'from'" if construct.kind is Kind.UPDATE else "a 'map'"
        raise DirectiveError(f"'{name}' needs {needed} clause.")
    _check_sharing(construct)
    return construct


def _requires(words: list[Word]) -> Construct:
    takes = " or ".join(REQUIREMENTS)
    if not words:
        raise DirectiveError(f"'requires' needs a clause: {takes}.")
    for clause, argument in words:
        if clause in _OTHER_REQUIREMENTS:
            raise DirectiveError(f"the clause '{clause}' is not supported. 'requires' takes {takes}.")
        if clause not in REQUIREMENTS:
            hint = suggestion(clause, REQUIREMENTS) or f" It takes {takes}."
            raise DirectiveError(f"{quoted(clause)} is not a clause of 'requires'.{hint}")
        if argument is not None:
            raise DirectiveError(f"'{clause}' takes no argument.")
    return Construct("requires", Kind.REQUIRES, offloaded=False, requirements={word.name for word in words})


def _refuse_word(name: str, word: Word) -> None:
    """Explains the word at which the directive's name stops making sense."""
    if word.name == "do":
        raise DirectiveError("the loop word is 'for', not 'do'.")
    if word.name in _OTHER_DIRECTIVE_WORDS:
        raise DirectiveError(f"the directive '{f'{name} {word.name}'.strip()}' is not supported.")
    choices = _DIRECTIVE_WORDS | _OTHER_DIRECTIVE_WORDS | {"nowait", "requires"}
    if word.argument is not None:
        choices = CLAUSES | _OTHER_CLAUSES
    raise DirectiveError(f"{quoted(word.name)} is not a directive or clause.{suggestion(word.name, choices)}")


def _construct(name: str, leaves: list[str]) -> tuple[Construct, set[str]]:
    if name in _DATA_DIRECTIVES:
        kind, allowed = _DATA_DIRECTIVES[name]
        return Construct(name, kind, offloaded=True), allowed
    if not name:
        raise DirectiveError("the directive has no name. Start with one such as 'target teams loop'.")
    if name not in _COMPUTE_DIRECTIVES:
        raise DirectiveError(f"the directive {quoted(name)} is not supported.{suggestion(name, DIRECTIVES)}")
    levels = Level.NONE
    for leaf in leaves:
        levels |= _LEVELS_OF_LEAF.get(leaf, Level.NONE)
    construct = Construct(name, Kind.COMPUTE, "target" in leaves, levels, is_loop=name != "target")
    return construct, set().union(*(_CLAUSES_OF_LEAF[leaf] for leaf in leaves))


def _add_clause(construct: Construct, word: Word, allowed: set[str]) -> None:
    clause, text = word
    if clause in _OTHER_CLAUSES:
        raise DirectiveError(f"the clause '{clause}' is not supported.")
    if clause not in CLAUSES:
        raise DirectiveError(
            f"{quoted(clause)} is not a clause.{suggestion(clause, CLAUSES | _OTHER_CLAUSES)}"
        )
    if clause not in allowed:
        takes = ", ".join(sorted(allowed))
        raise DirectiveError(f"'{clause}' is not a clause of '{construct.name}', which takes: {takes}.")
    if text is None or not text.strip():
        raise DirectiveError(f"'{clause}' needs an argument in parentheses.")
    if clause in ("map", "to", "from"):
        construct.data += _data_items(construct, clause, text)
    elif clause in _DEVICE_USES:
        construct.device_uses += [
            DataItem(*_variable_and_section(part, clause), to_device=False, from_device=False)
            for part in split(text, ",")
        ]
    elif clause == "reduction":
        _add_reduction(construct, text)
    elif clause == "if":
        _add_condition(construct, text)
    elif clause in ("private", "firstprivate", "lastprivate", "shared"):
        construct.sharing[Sharing(clause)] += _names(text, clause)
    else:
        _set_argument(construct, clause, clause, text)


def _set_argument(construct: Construct, key: str, clause: str, text: str) -> None:
    if key in construct.arguments:
        raise DirectiveError(f"'{clause}' is given twice.")
    construct.arguments[key] = ast.unparse(expression(text, clause))


def _prefix(text: str, clause: str) -> tuple[str | None, str]:
    """What stands before and after the clause's colon."""
    parts = split(text, ":")
    if len(parts) > 2:
        raise DirectiveError(f"'{clause}' has more than one ':' outside brackets.")
    return (None, parts[0]) if len(parts) == 1 else (parts[0].lower(), parts[1])


def _add_condition(construct: Construct, text: str) -> None:
    modifier, condition = _prefix(text, "if")
    leaves = [leaf for leaf in construct.name.split() if leaf in ("target", "parallel", "simd")]
    if modifier is not None and not (construct.kind is not Kind.COMPUTE and modifier == construct.name):
        if modifier not in leaves:
            raise DirectiveError(f"'if' on '{construct.name}' cannot apply to {quoted(modifier)}.")
        leaves = [modifier]
    for leaf in leaves:
        _set_argument(construct, f"if_{leaf}", "if", condition)


def _names(text: str, clause: str) -> list[str]:
    names = []
    for part in split(text, ","):
        node = expression(part, clause)
        if not isinstance(node, ast.Name):
            raise DirectiveError(f"'{clause}' takes plain variable names, and {quoted(part)} is not one.")
        names.append(node.id)
    return names


def _add_reduction(construct: Construct, text: str) -> None:
    operator, names = _prefix(text, "reduction")
    if operator is None:
        raise DirectiveError("'reduction' needs an operator, as in reduction(+: total).")
    if operator not in _OPERATORS:
        hint = suggestion(operator, _OPERATORS) or f" Use one of: {' '.join(_OPERATORS)}"
        raise DirectiveError(f"{quoted(operator)} is not a reduction operator.{hint}")
    for name in _names(names, "reduction"):
        if name in construct.reductions:
            raise DirectiveError(f"'{name}' is in two reductions.")
        construct.reductions[name] = _OPERATORS[operator]


def _data_items(construct: Construct, clause: str, text: str) -> list[DataItem]:
    prefix, items = _prefix(text, clause)
    words = (prefix or "").replace(",", " ").split()
    types = _MAP_TYPES[construct.kind] if clause == "map" else (clause,)
    modifiers = ("always", "present") if clause == "map" else ("present",)
    map_type = words.pop() if words and words[-1] not in modifiers else types[0]
    if map_type not in types:
        hint = "" if any(map_type in t for t in _MAP_TYPES.values()) else suggestion(map_type, types)
        hint = hint or f" Use one of: {', '.join(types)}."
        raise DirectiveError(f"{quoted(map_type)} is not a map type of '{construct.name}'.{hint}")
    for word in words:
        if word not in modifiers:
            hint = suggestion(word, modifiers)
            raise DirectiveError(f"{quoted(word)} is not a supported modifier of '{clause}'.{hint}")
    return [
        DataItem(
            *_variable_and_section(part, clause),
            to_device=map_type in ("to", "tofrom"),
            from_device=map_type in ("from", "tofrom"),
            always="always" in words,
            present="present" in words,
            delete=map_type == "delete",
        )
        for part in split(items, ",")
    ]


def _variable_and_section(text: str, clause: str) -> tuple[str, str, str | None]:
    node = expression(text, clause)
    if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        raise DirectiveError(f"'{clause}' takes variables and sections, and {quoted(text)} is neither.")
    if isinstance(node, ast.Subscript):
        variable, whole = ast.unparse(node.value), ast.unparse(node)
        return whole, variable, whole[len(variable) + 1 : -1]
    return ast.unparse(node), ast.unparse(node), None


def _check_sharing(construct: Construct) -> None:
    seen = dict.fromkeys(construct.reductions, "reduction")
    mapped = {item.variable for item in construct.data}
    for sharing, names in construct.sharing.items():
        for name in names:
            other = seen.setdefault(name, sharing.value)
            if name in mapped and sharing in (Sharing.PRIVATE, Sharing.FIRSTPRIVATE):
                other = "map"
            if other != sharing.value and {other, sharing.value} != {"firstprivate", "lastprivate"}:
                raise DirectiveError(f"'{name}' is in both '{other}' and '{sharing.value}'. Keep one.")
