"""The result of `opcov coverage`, on the terminal and as a table."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from opcov.errors import printable
from opcov.records.coverage import Coverage

_SUPPORT = ("lowered", "decomposed", "falling back", "absent", "unknown")
_SEEN = ("right", "fails", "never run")
_NAMED = 12


def as_table(backends: Sequence[Coverage]) -> pd.DataFrame:
    return pd.DataFrame({"backend": b.backend, **vars(row)} for b in backends for row in b.ops)


def unreached_table(backends: Sequence[Coverage]) -> pd.DataFrame:
    rows = ({"backend": b.backend, **vars(row)} for b in backends for row in b.unreached)
    return pd.DataFrame(rows, columns=["backend", "op", "source"])


def as_text(backend: Coverage) -> str:
    lines = [printable(backend.backend)]
    for title, column in (("Core ATen ops", "core"), ("ops that the models call", "called")):
        rows = [row for row in backend.ops if getattr(row, column)]
        counts = Counter((row.support, row.seen) for row in rows)
        lines += ["", f"  {f'{len(rows)} {title}':<32}" + "".join(f"{s:>11}" for s in _SEEN)]
        lines += [
            f"    {support:<30}" + "".join(f"{counts[support, seen]:>11}" for seen in _SEEN)
            for support in _SUPPORT
            if support != "unknown" or any(row.support == support for row in rows)
        ]
    lines.append("")
    failing = [row.op for row in backend.ops if row.seen == "fails"]
    absent = [row.op for row in backend.ops if row.core and row.support == "absent"]
    for title, ops in (("Examination to fail", failing), ("Core and absent", absent)):
        if ops:
            more = f" and {len(ops) - _NAMED} more" if len(ops) > _NAMED else ""
            lines.append(printable(f"  {title}: {', '.join(ops[:_NAMED])}{more}"))
    if backend.lowerings:
        unreached = len(backend.unreached)
        lines.append(f"  No case reached {unreached} of its {backend.lowerings} lowerings.")
    return "\n".join(lines)
