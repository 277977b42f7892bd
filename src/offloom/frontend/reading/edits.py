"""Follows a function through edits to its file. Text is trusted only if it compiles to the function's code."""

import ast
import functools
import linecache
import os
import textwrap
import time
from collections.abc import Iterator
from types import CodeType, FunctionType

from offloom.frontend.reading import listings
from offloom.frontend.reading.listings import Listing, codes_in
from offloom.location import shown_name

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def _process_start() -> float:
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19])
    except (OSError, ValueError, IndexError):
        return time.time()
    return time.time() - max(0, time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"))


_STARTED_AT = _process_start()


def is_stale(code: CodeType, text: str) -> bool:
    """Whether the file was edited while this process ran, so that it no longer gives this code."""
    if shown_name(code.co_filename) != code.co_filename:
        return False  # a cell, which a debugger may have written out
    try:
        if os.stat(code.co_filename).st_mtime < _STARTED_AT:
            return False
    except OSError:
        return False
    if "@pytest_ar" in code.co_names:
        return False  # pytest has rewritten its asserts, so it cannot be compared
    return not listings.gives(text, code)


def read(function: FunctionType) -> Listing:
    """As `listings.read`, but it finds a function that has moved, or that IPython's autoreload has made."""
    code, lines, is_sent = listing = listings.read(function)
    if is_sent or (lines and not is_stale(code, "".join(lines))):
        return listing
    file = code.co_filename if lines else function.__globals__.get("__file__")
    if not isinstance(file, str):
        return listing
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    try:
        pairs = _likenesses("".join(lines), file, listings.future_flags(code), code.co_name)
    except (SyntaxError, RecursionError):
        return listing
    wanted = _at_top(code)
    if not (found := [own for like, own in pairs if like == wanted]):
        return listing
    return Listing(max(found, key=lambda own: own.co_qualname == code.co_qualname), lines)


def _at_top(code: CodeType) -> CodeType:
    def raised(inner: CodeType) -> CodeType:
        constants = tuple(raised(each) if isinstance(each, CodeType) else each for each in inner.co_consts)
        return inner.replace(
            co_firstlineno=inner.co_firstlineno - code.co_firstlineno + 1, co_consts=constants
        )

    return raised(code)


@functools.lru_cache(maxsize=16)
def _likenesses(text: str, file: str, flags: int, name: str) -> list[tuple[CodeType, CodeType]]:
    """What the text's functions of that name may have been compiled to, each with what it compiles to now."""
    tree = ast.parse(text)
    named = [code for code in codes_in(listings.compiled(tree, file, flags)) if code.co_name == name]
    pairs = [(code, code) for code in named]
    for node, is_method in _outermost(tree.body, False):
        first = min(each.lineno for each in (node, *node.decorator_list))
        if own := [code for code in named if first <= code.co_firstlineno <= (node.end_lineno or first)]:
            # Autoreload compiles each changed function alone, from its tree.
            alone = ast.unparse(node)
            alone = f"class _:\n{textwrap.indent(alone, '    ')}" if is_method else alone
            likes = [code for code in codes_in(listings.compiled(alone, file, flags)) if code.co_name == name]
            pairs += zip(likes, own, strict=False)
    return [(_at_top(like), own) for like, own in pairs]


def _outermost(body: list[ast.stmt], is_method: bool) -> Iterator[tuple[_Function, bool]]:
    for node in body:
        if isinstance(node, _Function):
            yield node, is_method
        elif isinstance(node, ast.ClassDef):
            yield from _outermost(node.body, True)
