"""What a kernel takes from Python, and the generated code that fetches it at each launch."""

import enum
import math
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from offloom.frontend.builder import Builder, const, python_type
from offloom.frontend.markers import DeviceMemory
from offloom.frontend.values import Bound, Host, Method, Span, View
from offloom.ir import nodes as ir
from offloom.ir.types import PY_INT, Scalar

AnyArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
# From a region's inputs to its kernel's arrays and scalars; None if they do not suit this kernel.
Fetch: TypeAlias = Callable[..., tuple[tuple[AnyArray, ...], tuple[Any, ...]] | None]

_FIXED_MODULES = (math, np)
_BY_IDENTITY = (type, ModuleType, BuiltinFunctionType, np.ufunc, enum.Enum, type(None), type(np.clip))
_BY_VALUE = (str, np.dtype)

_INTEGER_OPERATIONS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "mod")},
    "cast": int,
    "min": min,
    "max": max,
}


def _snapshot(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def scalar_type(dtype: np.dtype[Any]) -> Scalar | None:
    if not dtype.isnative or dtype.char not in "?bBhHiIlLqQfd":
        return None
    return Scalar(dtype.kind, 8 * dtype.itemsize)  # type: ignore[arg-type]


def numpy_type(type_: Scalar) -> np.dtype[Any]:
    return np.dtype(f"{type_.kind}{type_.nbytes}")


def array_problem(array: AnyArray) -> str | None:
    """Why the array's memory does not mean what a kernel would take it to mean."""
    if type(array).__getitem__ not in (np.ndarray.__getitem__, np.memmap.__getitem__):
        return f"is a {type(array).__name__}, which indexes in its own way. Pass np.asarray() of it"
    if not array.dtype.isnative:
        return f"is byte-swapped ({array.dtype.str}). Convert it with .astype('{array.dtype.name}')"
    if scalar_type(array.dtype) is None:
        return f"has the dtype {array.dtype}. Use bool, an integer type, float32 or float64"
    return None


class Captures:
    """Each value is read through a path from the region's inputs, and guarded by what the kernel assumes."""

    def __init__(self, builder: Builder, inputs: list[str]) -> None:
        self._builder = builder
        self.arguments = [f"a{k}" for k in range(len(inputs))]
        self.arrays: dict[ir.Array, str] = {}
        self.scalars: dict[ir.Param, str] = {}
        self._lines: list[str] = []
        self._constants: dict[str, object] = {}
        self._seen: dict[str, Bound] = {}
        self.made: dict[str, ir.Array] = {}
        self._now: dict[ir.Value, tuple[str, int]] = {}  # each integer parameter's path and present value

    def _name(self, value: object) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def _guard(self, fails: str) -> None:
        self._lines.append(f"if {fails}: return None")

    def capture(self, value: Any, text: str, expression: str | None) -> Bound:
        """`value` as the kernel sees it. With no expression to fetch it again, it is a constant."""
        if expression is None:
            return self._constant(value, text)
        if expression not in self._seen:
            path = f"v{len(self._lines)}"
            self._lines.append(f"{path} = {expression}")
            self._seen[expression] = self._classify(value, text, path)
        return self._seen[expression]

    def _constant(self, value: Any, text: str) -> Bound:
        if isinstance(value, np.generic) and (type_ := scalar_type(value.dtype)):
            return const(value.item(), type_)
        if isinstance(value, int | float):
            return self._builder.literal(value)
        return Host(value, text)

    def _classify(self, value: Any, text: str, path: str) -> Bound:
        if isinstance(value, FunctionType):
            self._guard(f"getattr({path}, '__code__', None) is not {self._name(value.__code__)}")
            self._guard(f"type({path}) is not {self._name(FunctionType)}")
            return Host(value, text, path)
        if isinstance(value, _BY_IDENTITY) and not isinstance(value, int):
            self._guard(f"{path} is not {self._name(value)}")
            fixed = isinstance(value, enum.Enum) or value in _FIXED_MODULES or not hasattr(value, "__dict__")
            return Host(value, text, None if fixed else path)
        self._guard(f"type({path}) is not {self._name(type(value))}")
        if isinstance(value, DeviceMemory):
            self._lines.append(f"{path} = {path}._alias()")
            value = value._alias()
        if isinstance(value, np.ndarray):
            return self._array(value, text, path)
        if isinstance(value, _BY_VALUE) or (isinstance(value, int) and python_type(value) is None):
            self._guard(f"{path} != {self._name(value)}")
            return self._constant(value, text)
        if isinstance(value, np.generic | int | float):
            return self._scalar(value, text, path)
        if isinstance(value, tuple):
            self._guard(f"len({path}) != {len(value)}")
        return Host(value, text, path)

    def _scalar(self, value: Any, text: str, path: str) -> ir.Param:
        type_ = scalar_type(value.dtype) if isinstance(value, np.generic) else python_type(value)
        if type_ is None:
            self._builder.refuse(f"'{text}' is a {type(value).__name__}. Use a float32 or a float64.")
        if type_.weak and type_.is_integer:
            least = type_.limits[0] if type_ == PY_INT else PY_INT.limits[1] + 1
            self._guard(f"not {least} <= {path} <= {type_.limits[1]}")
        param = ir.Param(type_)
        if type_.is_integer:
            self._now[param] = path, int(value)
        self.scalars[param] = path if type_.weak or type_.is_float else f"int({path})"
        return param

    def _array(self, value: AnyArray, text: str, path: str) -> View:
        element = scalar_type(value.dtype)
        if (problem := array_problem(value)) or element is None:
            self._builder.refuse(f"the array '{text}' {problem}.")
        dtype = self._name(value.dtype)
        self._guard(f"{path}.dtype is not {dtype} and {path}.dtype != {dtype} or {path}.ndim != {value.ndim}")
        array = ir.Array(text, element, tuple(ir.Param(PY_INT) for _ in value.shape), value.flags.writeable)
        self.arrays[array] = path
        self._now |= {n: (f"{path}.shape[{k}]", value.shape[k]) for k, n in enumerate(array.shape)}
        return View(array, (), tuple(Span(axis, length) for axis, length in enumerate(array.shape)))

    def hidden(self, name: str, element: Scalar, initial: str = "0") -> ir.Array:
        """One element of memory that each launch makes afresh, from a Python expression."""
        if name not in self.made:
            array = self.made[name] = ir.Array(name, element, (), True)
            self.arrays[array] = (
                f"{self._name(np.array)}({initial}).astype({self._name(numpy_type(element))})"
            )
        return self.made[name]

    def snapshot(self, value: Any, expression: str) -> tuple[Any, str]:
        """An array as the host has it now, whatever the device holds. Other values stay as they are."""
        return _snapshot(value), f"{self._name(_snapshot)}({expression})"

    def known(self, value: ir.Value) -> int | None:
        """An integer's value in this launch, if the host can tell. The kernel is then for that value only."""
        if isinstance(value, ir.Const):
            return int(value.value)
        if value in self._now:
            path, now = self._now[value]
            self._guard(f"{path} != {now}")
            return now
        if not isinstance(value, ir.Op) or value.name not in _INTEGER_OPERATIONS or not value.type.is_integer:
            return None
        args = [self.known(arg) if arg.type.is_integer else None for arg in value.args]
        if None in args or (value.name in ("floordiv", "mod") and not args[1]):
            return None
        return value.type.wrap(_INTEGER_OPERATIONS[value.name](*args))

    def assume_writeable_as_now(self, array: ir.Array) -> None:
        line = f"if {self.arrays[array]}.flags.writeable is not {array.writeable}: return None"
        if line not in self._lines:
            self._lines.append(line)

    def getter(self, host: Host, name: str) -> Bound | None:
        """A property's function. It must run in the kernel, as the host's arrays may be out of date."""
        found = getattr(type(host.value), name, None)
        if not (host.path and isinstance(found, property) and isinstance(found.fget, FunctionType)):
            return None
        return self.capture(found.fget, f"{host.text}.{name}", f"type({host.path}).{name}.fget")

    def attribute(self, host: Host, name: str) -> Bound:
        text = f"{host.text}.{name}"
        try:
            value = getattr(host.value, name)
        except AttributeError as error:
            self._builder.refuse(f"cannot read '{text}': {error}.")
        if isinstance(value, MethodType) and value.__self__ is host.value and host.path:
            self._guard(f"getattr({host.path}.{name}, '__self__', None) is not {host.path}")
            function = self.capture(value.__func__, text, f"{host.path}.{name}.__func__")
            assert isinstance(function, Host)
            return Method(function, host)
        return self.capture(value, text, host.path and f"{host.path}.{name}")

    def item(self, host: Host, key: int | str) -> Bound:
        text = f"{host.text}[{key!r}]"
        try:
            value = host.value[key]
        except (LookupError, TypeError) as error:
            self._builder.refuse(f"cannot read {text}: {error!r}.")
        return self.capture(value, text, host.path and f"{host.path}[{key!r}]")

    def free_variable(self, function: Host, name: str) -> Bound:
        """A closure variable, global or builtin of a function."""
        code, path = function.value.__code__, function.path
        try:
            if name in code.co_freevars:
                k = code.co_freevars.index(name)
                value, source = function.value.__closure__[k].cell_contents, f"__closure__[{k}].cell_contents"
            elif name in function.value.__globals__:
                value, source = function.value.__globals__[name], f"__globals__[{name!r}]"
            else:
                value = function.value.__builtins__[name]
                source = f"__globals__.get({name!r}, {self._name(value)})"
        except (KeyError, ValueError):
            self._builder.refuse(f"the name '{name}' is not defined.")
        return self.capture(value, name, path and f"{path}.{source}")

    def fetch(self, arrays: list[ir.Array]) -> Fetch:
        results = [
            "".join(f"{path}, " for path in p) for p in (map(self.arrays.get, arrays), self.scalars.values())
        ]
        body = [*self._lines, f"return ({results[0]}), ({results[1]})"]
        namespace: dict[str, Any] = dict(self._constants)
        exec("\n ".join([f"def fetch({', '.join(self.arguments)}):", *body]), namespace)
        fetch: Fetch = namespace["fetch"]
        return fetch
