"""Where a run's files lie in its output folder, and the look-ups that reports share."""

import re
from collections import Counter, defaultdict
from functools import cached_property

from opcov.formats.files import file_stem, short_hash
from opcov.formats.runfile import Row

WORKAROUND = "workaround.py"


def repro_file(backend: str, op: str, blocker: str, case: str) -> str:
    name = re.sub(r"\W+", "_", f"{backend[:20]}_{op[:60]}", flags=re.ASCII)
    return f"repro/{name}_{short_hash(backend + blocker + case)}.py"


class Layout:
    def __init__(self, document: Row) -> None:
        self.document = document

    @cached_property
    def guides(self) -> dict[str, str]:
        """Each model's guide. Some file systems ignore case, so names must differ in more."""
        stems = {trace["model"]: file_stem(trace["model"]) for trace in self.document["traces"]}
        counts = Counter(stem.casefold() for stem in stems.values())
        for model, stem in stems.items():
            if counts[stem.casefold()] > 1:
                stems[model] = f"{stem}-{short_hash(model)}"
        return {model: f"guides/{stem}.md" for model, stem in stems.items()}

    @cached_property
    def guidance(self) -> dict[tuple[str, str], Row]:
        return {(row["backend"], row["id"]): row for row in self.document["guidance"]}

    @cached_property
    def ranks(self) -> dict[tuple[str, str, str], Row]:
        return {(row["backend"], row["mode"], row["id"]): row for row in self.document["ranking"]}

    @cached_property
    def verdicts(self) -> dict[tuple[str, str], Row]:
        return {(row["backend"], row["case"]): row for row in self.document["verdicts"]}

    @cached_property
    def repros(self) -> dict[tuple[str, str, str], str]:
        """The file of each repro, by backend, blocker id and case."""
        faults = (*self.document.get("latent", ()), *self.document["ranking"])
        ops = {(row["backend"], row["id"]): row["op"] for row in faults}
        files = {}
        for (backend, blocker), row in self.guidance.items():
            for case in (found["case"] for found in row["explanations"] if found["repro"]):
                files[backend, blocker, case] = repro_file(
                    backend, ops[backend, blocker], blocker, case
                )
        return files

    @cached_property
    def latent(self) -> dict[str, list[Row]]:
        """By model, the faults that neighbours of its calls meet."""
        found = defaultdict(list)
        for row in self.document.get("latent", ()):
            for model in row["models"]:
                found[model].append(row)
        return found

    def explanation(self, backend: str, blocker: Row) -> Row | None:
        """The explanation nearest to how this model meets the blocker, with a repro if any has."""
        own = {case for call in blocker["calls"] for case in call["cases"]}
        ops = {self.verdicts[backend, case]["op"] for case in own}

        def distance(found: Row) -> tuple[bool, bool, bool]:
            op = self.verdicts[backend, found["case"]]["op"]
            return not found["repro"], found["case"] not in own, op not in ops

        found = self.guidance.get((backend, blocker["id"]), {}).get("explanations", [])
        return min(found, key=distance, default=None)
