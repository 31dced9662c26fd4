"""What a live object of a Python backend leads to: functions, constants, tables and classes.

The gate asks this to find the ops that a change affects, and the cache to find the verdicts that
an edit outdates. It follows the objects that importing left behind, so a constant that another file
sets, or a registration made in a loop, counts as what it came to.
"""

import dis
import functools
import inspect
import os
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from opcov.backends.fingerprint import digest
from opcov.records.gate import Line

_ADDRESS = re.compile(r"0x[0-9a-f]+")
_BOOKKEEPING = ("__doc__", "__firstlineno__", "__annotations__")
_CODE_PARTS = (
    *("co_name", "co_code", "co_exceptiontable", "co_names", "co_varnames", "co_freevars"),
    *("co_argcount", "co_posonlyargcount", "co_flags"),
)
_IMPORT = dis.opmap["IMPORT_NAME"]
_PLAIN = (str, bytes, int, float, complex, type(None))
# The libraries whose other objects, such as dtypes and ops, are told apart by their `repr`.
_NAMED = ("torch", "numpy", "jax", "jaxlib", "ml_dtypes", "builtins", "enum", "re")


@dataclass(frozen=True)
class _Node:
    label: object
    # Kept alive, since nodes are found by identity.
    children: tuple[Any, ...] = ()
    line: Line | None = None
    names: tuple[str, ...] = ()


class Reach:
    def __init__(
        self,
        root: str,
        modules: Collection[str],
        opaque: Collection[object],
        apart: Collection[object] = (),
    ) -> None:
        """The backend is some top-level `modules` in the folder `root`.

        The walk never enters what is `opaque`, nor what is `apart` by way of its class.
        """
        self._apart = set(map(id, apart))
        self._modules = modules
        self._folder = os.path.join(root, "")
        self._nodes = {id(each): (each, _Node("opaque")) for each in opaque}

    def loaded(self) -> list[ModuleType]:
        return [module for name, module in sorted(sys.modules.items()) if self._owns(name)]

    def files(self) -> tuple[str, ...]:
        return tuple(self._relative(file) for m in self.loaded() if (file := m.__file__))

    def of(self, root: object) -> tuple[str, tuple[Line, ...], tuple[str, ...]]:
        """A digest, the first lines of the package's functions, and all names that are used."""
        numbers, order, parts = {id(root): 0}, [root], []
        lines, names = list[Line](), set[str]()
        for value in order:
            node = self._node(value)
            for child in node.children:
                if not isinstance(child, _PLAIN) and id(child) not in numbers:
                    numbers[id(child)] = len(order)
                    order.append(child)
            links = [repr(c) if isinstance(c, _PLAIN) else numbers[id(c)] for c in node.children]
            parts.append((node.label, links))
            lines += filter(None, [node.line])
            names.update(node.names)
        return digest(parts), tuple(lines), tuple(sorted(names))

    def _node(self, value: Any) -> _Node:
        if id(value) not in self._nodes:
            self._nodes[id(value)] = (value, self._describe(value))
        return self._nodes[id(value)][1]

    def _describe(self, value: Any) -> _Node:
        kind = type(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, ModuleType):
            return _Node(value.__name__)
        if isinstance(value, type):
            if not self._owns(value.__module__):
                return _Node(f"{value.__module__}.{value.__qualname__}")
            own = (member for name, member in vars(value).items() if name not in _BOOKKEEPING)
            members = (member for member in own if id(member) not in self._apart)
            return _Node(value.__qualname__, (*value.__bases__, *members))
        if isinstance(value, dict):
            return _Node("dict", tuple(part for pair in value.items() for part in pair))
        if isinstance(value, list | tuple):
            return _Node(kind.__name__, tuple(value))
        if isinstance(value, set | frozenset):
            return _Node("set", tuple(sorted(value, key=_text)))
        if isinstance(value, functools.partial):
            return _Node("partial", (value.func, value.args, value.keywords))
        if isinstance(value, property):
            return _Node("property", (value.fget, value.fset))
        if inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
            return _Node("method", (value.__func__, getattr(value, "__self__", None)))
        if self._owns(kind.__module__):
            return _Node("instance", (kind, dict(getattr(value, "__dict__", {}))))
        held = getattr(value, "__dict__", {})
        if "__wrapped__" in held or "fun" in held:
            # As `jax.jit`, `jax.custom_jvp` and `functools.cache` leave a function.
            return _Node(kind.__name__, tuple(filter(callable, held.values())))
        if hasattr(value, "__array__") and hasattr(value, "tobytes"):
            array = np.asarray(value)
            return _Node((array.dtype.name, array.shape, digest(array.tobytes())))
        if kind.__module__.partition(".")[0] in _NAMED:
            # The last names are those of an op that a wrapper holds.
            return _Node(_text(value), names=tuple(str(value).split(".")[1:2]))
        return _Node(kind.__qualname__)

    def _function(self, function: FunctionType) -> _Node:
        code = function.__code__
        held = [*_cells(function), *filter(callable, vars(function).values())]
        names = tuple(dict.fromkeys(name for each in _codes(code) for name in each.co_names))
        if not self._holds(code.co_filename):
            label = (function.__module__, function.__qualname__, code.co_firstlineno)
            return _Node(label, tuple(filter(callable, held)), names=names)
        spaces = [function.__globals__]
        if any(_IMPORT in each.co_code[::2] for each in _codes(code)):
            # It may import one of the package's modules itself, and by a relative name.
            last = {name.rpartition(".")[2] for name in names}
            spaces += [vars(m) for m in self.loaded() if m.__name__.rpartition(".")[2] in last]
        for space in spaces:
            for value in (space[name] for name in names if name in space and name != "__file__"):
                held.append(value)
                is_own = isinstance(value, ModuleType) and self._owns(value.__name__)
                if is_own and not any(vars(value) is known for known in spaces):
                    spaces.append(vars(value))
        bodies = [getattr(each, part, None) for each in _codes(code) for part in _CODE_PARTS]
        constants = [
            sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
            for each in _codes(code)
            for value in each.co_consts
            if not isinstance(value, CodeType) and (value is None or value != function.__doc__)
        ]
        return _Node(
            digest(bodies, constants),
            (*held, function.__defaults__, function.__kwdefaults__),
            (self._relative(code.co_filename), code.co_firstlineno),
            names,
        )

    def _owns(self, module: str | None) -> bool:
        return (module or "").partition(".")[0] in self._modules

    def _holds(self, file: str) -> bool:
        """The folder may be site-packages, which holds other libraries too."""
        top = self._relative(file).partition(os.sep)[0].removesuffix(".py")
        return file.startswith(self._folder) and self._owns(top)

    def _relative(self, file: str) -> str:
        return file.removeprefix(self._folder)


def _text(value: object) -> str:
    return _ADDRESS.sub("", repr(value))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _cells(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue
