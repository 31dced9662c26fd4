"""How a backend is set up, and what it says of itself."""

from collections.abc import Mapping
from dataclasses import dataclass

from opcov.records.guidance import Cure

Setting = bool | float | str | None


@dataclass(frozen=True)
class Settings:
    """Backend settings. The defaults leave the backend as its environment sets it."""

    x64: bool = False
    matmul_precision: str | None = None
    # Modules to import before the backend starts.
    imports: tuple[str, ...] = ()
    # Those of the workaround, where that is on.
    cures: tuple[Cure, ...] = ()


@dataclass(frozen=True)
class BackendInfo:
    name: str
    version: str
    folder: str
    commit: str | None
    python: str
    platform: str
    libraries: dict[str, str]
    settings: Mapping[str, Setting]
    # Whether what a worker ran before can change a result.
    order_matters: bool = False
