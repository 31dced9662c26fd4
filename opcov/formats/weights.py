"""The file that says which models matter: a CSV of model and weight."""

import csv
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from opcov.errors import OpcovError, suggestion
from opcov.formats.files import refuse_large

MAX_BYTES = 1 << 20
_TOTALS = ("total", "totals", "sum", "grand total")
_SEPARATORS = "\t;,|"
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def read_weights(path: Path, models: Iterable[str]) -> dict[str, float]:
    try:
        refuse_large(path, MAX_BYTES, "weights file")
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise OpcovError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise OpcovError(f"{path} is not UTF-8. Save it as CSV UTF-8.") from None
    separator, rows = _rows(path, lines)
    titles = [[cell.casefold().removesuffix("s") for cell in row] for _, row in rows]
    header = next((at for at, row in enumerate(titles) if {"model", "weight"} <= set(row)), None)
    columns = (0, 1) if header is None else [titles[header].index(n) for n in ("model", "weight")]
    width = 2 if header is None else len(titles[header])

    known, weights = list(models), dict[str, float]()
    folded = {model.casefold() for model in known}
    for at, (line, row) in enumerate(rows):
        where = f"{path}, line {line}"
        name = row[columns[0]] if len(row) > columns[0] else ""
        is_known = name.casefold() in folded
        # Above the header stand titles, and perhaps a row that sorting has put there.
        is_title = header is not None and at <= header and not (is_known or _has_number(row))
        if is_title or (name.casefold().rstrip(":") in _TOTALS and not is_known):
            continue
        if len(row) <= max(columns) or any(row[width:]):
            raise OpcovError(
                f"{where}: expected a model and a weight, found {separator.join(row)!r:.80}."
            )
        model = _match(row[columns[0]], known, where)
        weight = _number(row[columns[1]] or "1", separator, where)
        if weights.setdefault(model, weight) != weight:
            raise OpcovError(f"{where}: {model} already has another weight. Keep one.")
    if not weights:
        raise OpcovError(f"{path} holds no weights. Write one `model,weight` on each line.")
    return weights


def check_weights(weights: Mapping[str, float], models: Iterable[str]) -> dict[str, float]:
    known = list(models)
    return {
        _match(name, known, "weights"): _number(repr(float(weight)), ",", f"the weight of {name}")
        for name, weight in weights.items()
    }


def _rows(path: Path, lines: list[str]) -> tuple[str, list[tuple[int, list[str]]]]:
    """The separator that splits most lines, and the numbered rows that are not blank."""
    # Excel's hint, as in `sep=;`, is no row.
    lines = ["" if line.lower().startswith("sep=") else line for line in lines]
    separator = max(_SEPARATORS, key=lambda each: sum(each in line for line in lines))
    try:
        cells = [
            [c.strip() for c in row]
            for row in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        ]
    except csv.Error as error:
        raise OpcovError(
            f"{path} is not a CSV file: {error}. Look for an unclosed quote."
        ) from None
    if len(cells) != len(lines):
        raise OpcovError(f"{path} has a quote that runs over the end of its line. Close it.")
    used = {column for row in cells for column, cell in enumerate(row) if cell}
    cells = [[cell for column, cell in enumerate(row) if column in used] for row in cells]
    return separator, [(number, row) for number, row in enumerate(cells, start=1) if any(row)]


def _has_number(row: list[str]) -> bool:
    return any(re.fullmatch(r"[\d.,]+%?", cell) for cell in row[1:])


def _match(name: str, known: list[str], where: str) -> str:
    # models.csv guards names that look like formulas with a quote.
    for spelling in (name, name.removeprefix("'")):
        if spelling in known:
            return spelling
    alike = [model for model in known if model.casefold() == name.casefold()]
    if len(alike) == 1:
        return alike[0]
    endings = [model for model in known if model.endswith(f":{name}")]
    hint = f" Did you mean {endings[0]!r}?" if endings else suggestion(name, known)
    raise OpcovError(f"{where}: this run has no model {name!r:.80}.{hint}")


def _number(text: str, separator: str, where: str) -> float:
    if _AMBIGUOUS.fullmatch(text) and (separator == ";" or "," in text):
        raise OpcovError(f"{where}: {text} could be thousands or a fraction. Write it another way.")
    try:
        weight = float(text.replace(",", ".").removesuffix("%")) / (
            100 if text.endswith("%") else 1
        )
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise OpcovError(f"{where}: the weight {text!r:.40} is not a plain number of zero or more.")
    return weight
