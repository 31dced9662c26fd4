"""The hazards that lie in lowerings, for each model and ranked over all of them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from opcov.records.run import ModelRow, RankedHazard
from opcov.records.traces import Use
from opcov.records.verdicts import Hazard, Verdict

_ADVICE = {
    "host_compute": "Write the lowering in JAX: each call goes to the host and back.",
    "unrolled": "Use an array operation or `lax.scan`: the program grows with the input.",
}


def lowering_hazards(judged: Iterable[tuple[Use, Verdict]]) -> Iterator[Hazard]:
    calls = Counter(slow for use, verdict in judged for slow in verdict.slow * use.count)
    for slow, count in calls.most_common():
        op = slow.lowering.op
        yield Hazard(slow.kind, count, slow.lowering.source or op, _ADVICE[slow.kind], op)


def hazard_order(
    models: Sequence[ModelRow], weights: Mapping[str, float]
) -> Iterator[RankedHazard]:
    """As for fallbacks: by the models that they slow, then by calls."""
    calls: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for model in models:
        for hazard in model.hazards:
            if hazard.op:
                calls[hazard.op, hazard.kind, hazard.site][model.model] += hazard.count

    def cost(key: tuple[str, str, str]) -> tuple[float, int, tuple[str, ...]]:
        return -sum(weights.get(model, 1) for model in calls[key]), -calls[key].total(), key

    for number, key in enumerate(sorted(calls, key=cost), start=1):
        yield RankedHazard(
            backend=models[0].backend,
            mode=models[0].mode,
            rank=number,
            op=key[0],
            kind=key[1],
            site=key[2],
            calls=calls[key].total(),
            models=tuple(calls[key]),
        )
