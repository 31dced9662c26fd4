"""What the gate on a change found, as its reports need it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Regression:
    op: str
    # `file:line` from the top of the repository.
    source: str | None
    # A verdict, `grows` or `slower`.
    kind: str
    # The smallest call that shows it, how that was run, and what the base did with it.
    call: str
    how: str
    before: str
    detail: str
    cases: int = 1
    # The bundled models whose own calls it breaks, and all that call the op.
    models: tuple[str, ...] = ()
    users: tuple[str, ...] = ()
    repro: str | None = None
    script: str | None = None


@dataclass(frozen=True)
class Fix:
    op: str
    cases: int
    models: tuple[str, ...] = ()


@dataclass(frozen=True)
class Untested:
    file: str
    first: int
    last: int

    @property
    def source(self) -> str:
        return f"{self.file}:{self.first}"


@dataclass
class Findings:
    backend: str
    base: str
    python: str
    # The ops that the change can affect, and those among them that no case could judge.
    ops: tuple[str, ...] = ()
    unreached: tuple[str, ...] = ()
    regressions: tuple[Regression, ...] = ()
    fixes: tuple[Fix, ...] = ()
    unblocked: tuple[str, ...] = ()
    untested: tuple[Untested, ...] = ()
    # The cases that reached the change, those of them that had to run, and those left out.
    cases: int = 0
    run: int = 0
    left_out: int = 0
    notes: list[str] = field(default_factory=list)
    untested_fails: bool = False

    @property
    def failed(self) -> bool:
        is_open = bool(self.untested or self.unreached)
        return bool(self.regressions) or (self.untested_fails and is_open)
