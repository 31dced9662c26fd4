"""Several edits of one tree as a single change, so that a benchmark needs fewer gates."""

import difflib
from dataclasses import dataclass

Tree = dict[str, bytes]


@dataclass(frozen=True)
class Edit:
    name: str
    file: str
    # The lines to replace, counted from 0, and those that take their place.
    start: int
    end: int
    lines: tuple[bytes, ...]

    @classmethod
    def of(cls, name: str, tree: Tree, file: str, content: bytes) -> "Edit":
        old, new = tree[file].split(b"\n"), content.split(b"\n")
        matcher = difflib.SequenceMatcher(None, old, new)
        changes = [each for each in matcher.get_opcodes() if each[0] != "equal"]
        first, last = changes[0], changes[-1]
        return cls(name, file, first[1], last[2], tuple(new[first[3] : last[4]]))

    def touches(self, other: "Edit") -> bool:
        return self.file == other.file and self.start <= other.end and other.start <= self.end


def in_groups(edits: list[Edit], size: int) -> list[list[Edit]]:
    groups: list[list[Edit]] = []
    for edit in edits:
        fitting = (g for g in groups if len(g) < size and not any(map(edit.touches, g)))
        if group := next(fitting, None):
            group.append(edit)
        else:
            groups.append([edit])
    return groups


def applied(tree: Tree, edits: list[Edit]) -> tuple[Tree, list[range]]:
    """The tree with them all, and the numbers of each one's lines and of those beside them."""
    files = {edit.file: tree[edit.file].split(b"\n") for edit in edits}
    shifts, places = dict.fromkeys(files, 0), {}
    for edit in sorted(edits, key=lambda edit: edit.start):
        shift = shifts[edit.file]
        files[edit.file][edit.start + shift : edit.end + shift] = edit.lines
        shifts[edit.file] += len(edit.lines) - (edit.end - edit.start)
        places[edit] = range(edit.start + shift, edit.start + shift + len(edit.lines) + 2)
    edited = {file: b"\n".join(lines) for file, lines in files.items()}
    return tree | edited, [places[edit] for edit in edits]
