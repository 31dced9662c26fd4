"""Find the operators that stop real models on a PyTorch backend, and which to fix first.

The names in `__all__` are the public interface. They load on first use, because workers import
this package under interpreters that have none of its dependencies.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opcov.api import check, record
    from opcov.errors import OpcovError
    from opcov.run import Run

__version__ = "0.1.0"
__all__ = ["OpcovError", "Run", "check", "record"]

_HOMES = {
    "check": "opcov.api",
    "record": "opcov.api",
    "OpcovError": "opcov.errors",
    "Run": "opcov.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opcov' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
