"""The result of a check, as tables and files."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

import msgspec
import pandas as pd

from opcov.errors import OpcovError, suggestion
from opcov.formats import runfile
from opcov.formats.files import prepare_folder, write_atomically
from opcov.formats.private import write_private
from opcov.formats.weights import check_weights
from opcov.records.run import RunRecord
from opcov.reports import guides, ledger, notebook, page, tables, terminal, workaround
from opcov.reports.run_layout import WORKAROUND, Layout
from opcov.results import what_ifs


class Run:
    """Verdicts, statuses and ranking, with every version and setting that produced them."""

    def __init__(self, document: RunRecord | Mapping[str, object]) -> None:
        """`document` may be the content of a run.json."""
        if isinstance(document, Mapping):
            document = runfile.decode_run(msgspec.json.encode(document), "The document")
        self._run = document
        self._layout = Layout(document)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Run":
        """The run that `save` or `opcov check` wrote."""
        return cls(runfile.read_run(Path(folder)))

    @cached_property
    def models(self) -> pd.DataFrame:
        """One row for each model, backend and mode."""
        return tables.models(self._run.models)

    @cached_property
    def ops(self) -> pd.DataFrame:
        """The blockers of each backend and mode, in the order in which to fix them."""
        return tables.ops(self._run)

    @cached_property
    def fallbacks(self) -> pd.DataFrame:
        """The ops that run on the CPU, by how many models and calls they slow."""
        return tables.fallbacks(self._run)

    @cached_property
    def hazards(self) -> pd.DataFrame:
        """What makes each model slow on a backend, and where. These block nothing."""
        return tables.hazards(self._run)

    @cached_property
    def cases(self) -> pd.DataFrame:
        """One row for each distinct call, backend and mode."""
        return tables.cases(self._run)

    @cached_property
    def latent(self) -> pd.DataFrame:
        """The faults that only probes met."""
        return tables.latent(self._run)

    def weighted(self, weights: Mapping[str, float]) -> "Run":
        """The same run, ranked with these weights. Other models weigh 1."""
        checked = check_weights(weights, self._layout.guides)
        return Run(what_ifs.with_rankings(self._run, checked))

    def what_if(self, ops: str | Iterable[str]) -> pd.DataFrame:
        """The status and remaining blockers of each blocked model, were these ops fixed."""
        rows = what_ifs.what_if(self._run, [ops] if isinstance(ops, str) else ops)
        return tables.models(rows, "model backend mode status blockers")

    def guide(self, model: str) -> str:
        """A model's fix guide, as Markdown."""
        names = self._layout.guides
        found = [model] if model in names else [n for n in names if n.endswith(f":{model}")]
        if len(found) != 1:
            hint = suggestion(model, found or names)
            raise OpcovError(f"This run has no model {model!r}.{hint} See models.csv.")
        return guides.guide(self._layout, found[0])

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write run.json, the CSV tables, the page, the guides and the repros."""
        folder, layout = Path(folder), self._layout
        prepare_folder(folder)
        write_atomically(folder / runfile.NAME, runfile.encode_run(self._run))
        for name in ("models", "ops", "fallbacks", "cases"):
            write_atomically(folder / f"{name}.csv", tables.to_csv(getattr(self, name)))
        for name, table in (
            ("latent", self.latent),
            ("hazards", self.hazards),
            ("ledger", ledger.table(self._run.traces)),
        ):
            if len(table) or (folder / f"{name}.csv").exists():
                write_atomically(folder / f"{name}.csv", tables.to_csv(table))
        texts = {WORKAROUND: workaround.workaround(layout)}
        beside = [f"{name}.csv" for name in ("models", "ops", "cases")]
        beside += [runfile.NAME, *filter(texts.get, [WORKAROUND])]
        texts["report.html"] = page.page(layout, beside)
        texts |= {path: self.guide(model) for model, path in layout.guides.items()}
        for (backend, blocker), row in layout.defects.items():
            for found in (found for found in row.explanations if found.repro):
                texts[layout.repros[backend, blocker, found.case]] = found.repro
        for parent in {(folder / path).parent for path in texts}:
            prepare_folder(parent)
        for path, text in texts.items():
            if text is not None:
                write_atomically(folder / path, text.encode())
        write_private(folder, self._run.private)

    def __repr__(self) -> str:
        return terminal.as_text(self._run)

    def _repr_html_(self) -> str:
        return notebook.summary(self._layout)
