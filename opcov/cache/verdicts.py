"""Results of earlier runs, reused only while everything behind them is unchanged."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

import msgspec

from opcov.cache.late_imports import LaterPackages
from opcov.cache.store import Store, digest
from opcov.records.jobs import SHARED_CODE, Survey
from opcov.records.verdicts import Lowering, Verdict, WholeModel

T = TypeVar("T")
_NAMED = 5


class Cache:
    """One backend's part of the store. Without a survey, nothing is kept or found."""

    def __init__(self, store: Store, survey: Survey | None) -> None:
        self._store = store
        self._survey = survey
        self._later = survey and LaterPackages(store, survey)
        self._anchors = survey.code.anchors if survey else {}
        self._sources = {anchor: source for source, anchor in self._anchors.items()}
        self._depends = functools.cache(self._digest_entries)

    def verdicts(self, names: Iterable[str]) -> dict[str, Verdict]:
        keys = {self._key(name): name for name in names} if self._survey else {}
        found, decoder = {}, msgspec.msgpack.Decoder(Verdict)
        for key, depends, value in self._get(list(keys)):
            verdict = decoder.decode(value)
            if depends == self._depends(verdict.asked):
                found[keys[key]] = _with_sources(verdict, self._sources)
        return found

    def keep_verdict(self, name: str, verdict: Verdict) -> None:
        if self._survey and verdict.repeatable:
            value = msgspec.msgpack.encode(_with_sources(verdict, self._anchors))
            self._put(self._key(name), self._depends(verdict.asked), value)

    def whole(self, name: str) -> WholeModel | None:
        if self._survey is None:
            return None
        for _, depends, value in self._get([self._key(f"{name} {self._survey.packages}")]):
            whole = msgspec.msgpack.decode(value, type=WholeModel)
            if depends == self._behind(whole):
                return whole
        return None

    def keep_whole(self, name: str, whole: WholeModel) -> None:
        if self._survey and not whole.stopped:
            key = self._key(f"{name} {self._survey.packages}")
            self._put(key, self._behind(whole), msgspec.msgpack.encode(whole))

    def _behind(self, whole: WholeModel) -> str:
        assert self._survey is not None
        # A finding names lines, which any edit may move.
        return self._survey.code.whole if whole.findings else self._depends(whole.asked)

    def why_empty(self, series: str) -> str | None:
        """Note this run as the latest of a series. If it shares nothing with any, say why."""
        if self._survey is None:
            return None
        key, parts = digest(f"latest {series}"), self._survey.parts
        rows = list(self._store.get([key, self._key("seen")]))
        self._store.put(key, "", msgspec.msgpack.encode(parts))
        self._store.put(self._key("seen"), "", b"")
        if not rows or any(row[0] != key for row in rows):
            return None
        last = msgspec.msgpack.decode(rows[0][2], type=dict[str, str])
        changed = [name for name in last | parts if last.get(name) != parts.get(name)]
        if any(name.startswith("shared code") for name in changed):
            changed = [name for name in changed if name != SHARED_CODE]
        named = ", ".join(changed[:_NAMED]) + " and more" * (len(changed) > _NAMED)
        return f"No cached verdict applies, since the last run differed in {named}."

    def forget(self, name: str) -> None:
        if self._survey:
            self._store.drop(self._key(name))

    def recall(self, name: str, kind: type[T]) -> T | None:
        """A result that any change to the backend's files outdates."""
        if self._survey:
            for _, depends, value in self._get([self._key(name)]):
                if depends == self._survey.code.whole:
                    return msgspec.msgpack.decode(value, type=kind)
        return None

    def keep(self, name: str, result: object) -> None:
        if self._survey:
            self._put(self._key(name), self._survey.code.whole, msgspec.msgpack.encode(result))

    def _get(self, keys: list[str]) -> Iterator[tuple[str, str, bytes]]:
        for key, behind, value in self._store.get(keys):
            depends, _, later = behind.partition("+")
            if self._later and self._later.hold(later):
                yield key, depends, value

    def _put(self, key: str, depends: str, value: bytes) -> None:
        if self._later and (later := self._later.name()) is not None:
            self._store.put(key, f"{depends}+{later}", value)

    def _key(self, name: str) -> str:
        assert self._survey is not None
        return digest(f"{self._survey.key} {name}")

    def _digest_entries(self, asked: tuple[str, ...]) -> str:
        assert self._survey is not None
        return digest(repr([(key, self._survey.code.entries.get(key)) for key in asked]))


def _with_sources(verdict: Verdict, new: Mapping[str, str]) -> Verdict:
    """Lines move when code above them changes, so a stored verdict holds anchors in their place."""

    def move(old: Lowering) -> Lowering:
        return Lowering(old.id, old.op, new.get(old.source or "", old.source), old.kind)

    causes = tuple(replace(cause, lowering=move(cause.lowering)) for cause in verdict.causes)
    slow = tuple(replace(each, lowering=move(each.lowering)) for each in verdict.slow)
    return replace(verdict, lowerings=tuple(map(move, verdict.lowerings)), causes=causes, slow=slow)
