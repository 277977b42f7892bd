"""What `omp` and `acc` have in common: a call is a directive."""

import sys
from abc import ABC
from collections.abc import Callable
from typing import Any, TypeVar

from offloom.api import data
from offloom.errors import DirectiveError
from offloom.frontend.markers import QUERIES, Directives

F = TypeVar("F", bound=Callable[..., object])


def in_regions_too(routine: F) -> F:
    QUERIES[routine] = routine.__name__.removeprefix("get_")
    return routine


class Standard(Directives, ABC):
    def __call__(self, text: str, /, **names: Any) -> data.Directive:
        """A directive. Use it in `with` if it has a body. Keywords add names for its clauses to use."""
        frame = sys._getframe(1)
        try:
            if not isinstance(text, str):
                raise DirectiveError(f"a directive is a string, and this is a {type(text).__name__}.")
            construct = self._parse(text)
        except DirectiveError as error:
            raise DirectiveError(data.locate(frame).describe(str(error))) from None
        return data.execute(construct, frame, names)
