"""Makes a failing module smaller, by cuts that cannot bring in a race or change a type."""

import ast
import copy
import re


def _blocks(tree):
    for node in ast.walk(tree):
        if getattr(node, "name", "") != "arguments":
            for field in "body", "orelse":
                if isinstance(block := getattr(node, field, None), list) and block:
                    yield node, field, block


def _is_needed(node, statement):
    """Without these, an index might leave its iteration's elements, or a loop never end."""
    text = ast.unparse(statement)
    counts = isinstance(node, ast.While) and re.match(r"(if )?c\d+ [-<]", text)
    return counts or text.startswith(("RAISES", "def arguments", "omp('barrier')"))


def _cuts(tree):
    """Functions that each make one change to the tree, the largest first."""
    for node, field, block in _blocks(tree):
        for k, statement in reversed(list(enumerate(block))):
            if _is_needed(node, statement) or isinstance(statement, ast.Pass):
                continue
            replacements = [[]]
            if isinstance(statement, ast.If):
                replacements += [statement.body, statement.orelse]
            for inner in replacements:
                shorter = block[:k] + inner + block[k + 1 :] or [ast.Pass()] * (field == "body")
                yield lambda node=node, field=field, shorter=shorter: setattr(node, field, shorter)
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Call)
            and getattr(node.func, "id", "") == "array"
            and node.args[2].value != "c"
        ):
            yield lambda layout=node.args[2]: setattr(layout, "value", "c")


def shrink(source, still_fails):
    tree, position, progress = ast.parse(source), 0, False
    while True:
        cuts = list(_cuts(smaller := copy.deepcopy(tree)))
        if position >= len(cuts):
            if not progress:
                return ast.unparse(tree) + "\n"
            position, progress = 0, False
            continue
        cuts[position]()
        if still_fails(ast.unparse(smaller) + "\n"):
            tree, progress = smaller, True
        else:
            position += 1
