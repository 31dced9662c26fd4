"""The result of a check, as tables."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from opcov.files import prepare_folder, write_atomically
from opcov.reports import tables, terminal


class Run:
    """Verdicts, statuses and ranking, with every version and setting that produced them."""

    def __init__(self, document: dict[str, Any]) -> None:
        self._document = document

    @cached_property
    def models(self) -> pd.DataFrame:
        """One row for each model, backend and mode."""
        return tables.models(self._document)

    @cached_property
    def ops(self) -> pd.DataFrame:
        """The blockers of each backend and mode, in the order in which to fix them."""
        return tables.ops(self._document)

    @cached_property
    def cases(self) -> pd.DataFrame:
        """One row for each distinct call, backend and mode."""
        return tables.cases(self._document)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write run.json and the CSV tables."""
        folder = Path(folder)
        prepare_folder(folder)
        write_atomically(folder / "run.json", msgspec.json.encode(self._document) + b"\n")
        for name, table in (("models", self.models), ("ops", self.ops), ("cases", self.cases)):
            write_atomically(folder / f"{name}.csv", tables.to_csv(table))

    def __repr__(self) -> str:
        return terminal.as_text(self._document)
