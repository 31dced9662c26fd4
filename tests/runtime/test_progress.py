from opcov.runtime import progress


def test_long_work_gives_an_estimate_and_each_finding_once(monkeypatch, capsys):
    times = iter([0, 1, 20, 40, 41])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": times.__next__}))
    with progress.progress("cases", 4) as advance:
        advance("aten.mode (missing)")
        advance()
        advance("aten.mode (missing)", "aten.put (wrong)")
        advance()
    assert capsys.readouterr().err.splitlines() == [
        "cases: 2/4, about 0:00:20 left, found aten.mode (missing)",
        "cases: 3/4, about 0:00:13 left, found aten.put (wrong)",
        "cases: 4/4",
    ]
