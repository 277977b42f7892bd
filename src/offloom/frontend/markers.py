"""How the front end recognises the public API's objects in users' code."""

from abc import ABC, abstractmethod

from offloom.directives.model import Construct

KEY_NAME = "__offloom_key__"  # in rewritten code, the object that gives a subscript back

# The runtime's routines that a kernel may call, each with the name of its operation.
QUERIES: dict[object, str] = {}


class Directives(ABC):
    """An object, like `omp`, whose calls are directives."""

    @abstractmethod
    def _parse(self, text: str) -> Construct: ...


class DeviceMemory(ABC):
    """An array that is on a device already."""

    @abstractmethod
    def _alias(self) -> object:
        """A NumPy array of the same layout, whose elements the host must not touch."""


class Unusable(Exception):
    """Another library's array cannot be used as it is. The text follows its name, and ends with the fix."""


class Compiled:
    """A `@jit` function. A region that calls one inlines its `__wrapped__`."""
