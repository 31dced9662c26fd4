"""The packages that workers loaded after their survey, such as a model's library.

A result is kept with the digests of all that had been loaded by then, and is reused while they
hold. So an edit to transformers outdates what was run beside it, and nothing else.
"""

import functools

import msgspec

from opcov.backends import interpreter_startup, package_digests
from opcov.cache.store import Store, digest
from opcov.formats.files import digests_folder
from opcov.records.jobs import Survey


class LaterPackages:
    def __init__(self, store: Store, survey: Survey) -> None:
        self._store, self._survey = store, survey
        self._read = functools.cache(lambda root: package_digests.read(root, digests_folder()))
        self._name = functools.cache(self._keep)
        self.hold = functools.cache(self._hold)

    def name(self) -> str | None:
        """What stands for those loaded so far, or None if opcov cannot vouch for them."""
        later = self._survey.later
        return None if later.is_in_doubt else self._name(frozenset(later.roots))

    def _keep(self, roots: frozenset[str]) -> str | None:
        if not roots:
            return ""
        if any(self._read(root).changed_ns >= self._survey.later.started_ns for root in roots):
            return None
        name = self._digest(sorted(roots))
        self._store.put(name, "", msgspec.msgpack.encode(sorted(roots)))
        return name

    def _hold(self, name: str) -> bool:
        """Whether the packages behind a name are as they were."""
        if not name or self._survey.later.is_remote:
            return not name
        lists = (msgspec.msgpack.decode(row[2], type=list[str]) for row in self._store.get([name]))
        return any(self._digest(roots) == name for roots in lists)

    def _digest(self, roots: list[str]) -> str:
        found = [(root, self._read(root).digest) for root in roots]
        variables = interpreter_startup.variables(map(self._read, roots))
        return digest(repr((self._survey.packages, found, variables)))
