import itertools
import random

from opcov.results.ranking import rank


def ranked(needs):
    return rank((model, f"{model} {b}", b) for model, need in needs.items() for b in need)


def area(order, needs):
    return sum(
        set(need) <= set(order[: n + 1]) for n in range(len(order)) for need in needs.values()
    )


def test_a_fix_that_completes_models_beats_one_that_touches_more():
    needs = {"a": "x", "b": "x", "c": "wpq", "d": "wrs", "e": "wtu"}
    first = ranked(needs)[0]
    assert (first.blocker, first.models_blocked, first.models_unblocked) == ("x", 2, 2)


def test_fixes_that_are_worth_nothing_singly_come_first_together():
    needs = {"lone": "z"} | {f"pair{n}": "xy" for n in range(5)}
    assert [(r.blocker, r.models_unblocked) for r in ranked(needs)] == [
        ("x", 0),
        ("y", 5),
        ("z", 1),
    ]


def test_small_instances_get_the_best_order_whatever_the_input_order():
    generator = random.Random(0)
    for _ in range(40):
        needs = {f"m{n}": generator.sample("abcdef", generator.randint(1, 4)) for n in range(8)}
        order = [entry.blocker for entry in ranked(needs)]
        assert area(order, needs) == max(area(o, needs) for o in itertools.permutations(order))
        assert ranked(dict(reversed(needs.items()))) == ranked(needs)


def test_every_model_is_unblocked_once_in_a_large_instance():
    generator = random.Random(0)
    names = [f"op{n}" for n in range(60)]
    needs = {f"m{n}": generator.sample(names, generator.randint(1, 5)) for n in range(200)}
    assert sum(entry.models_unblocked for entry in ranked(needs)) == 200


def test_weighted_orders_are_the_best_too():
    generator = random.Random(1)
    for _ in range(20):
        needs = {f"m{n}": generator.sample("abcde", generator.randint(1, 3)) for n in range(7)}
        weights = {model: generator.choice([0, 1, 2, 10]) for model in needs}
        copies = {(model, n): need for model, need in needs.items() for n in range(weights[model])}
        triples = [(model, f"{model} {b}", b) for model, need in needs.items() for b in need]
        order = [entry.blocker for entry in rank(triples, weights)]
        assert area(order, copies) == max(area(o, copies) for o in itertools.permutations(order))
