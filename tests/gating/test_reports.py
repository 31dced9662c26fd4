"""One result in each of the gate's formats."""

import json
from xml.etree import ElementTree

from opcov.gate.result import Difference, Gap, GateResult
from opcov.reports.gate import output_of
from opcov.reports.gate_output import Places, deliver


def broken(op="aten.a", **more):
    return Difference("torchax", op, "broken", "error", **more)


def annotations(result, folder, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    deliver(output_of(result, folder), Places(folder, prints_json=True))
    out, err = capsys.readouterr()
    return json.loads(out), err.splitlines()


def test_annotations_keep_text_as_text(tmp_path, monkeypatch, capsys):
    regression = broken(source="b,c.py:3", detail="1%\n::stop::")
    result = GateResult([regression], gaps=[Gap("statement", "d.py", (5, 7))])
    found, (error, warning) = annotations(result, tmp_path, monkeypatch, capsys)
    assert found["untested"] == [{"source": "d.py:5", "last_line": 7}]
    assert error.startswith("::error file=b%2Cc.py,line=3,") and error.endswith("1%25%0A::stop::")
    assert warning.startswith("::warning file=d.py,line=5,endLine=7,")


def test_ten_annotations_name_twenty_regressions(tmp_path, monkeypatch, capsys):
    result = GateResult([broken(f"aten.op{n}") for n in range(20)])
    _, lines = annotations(result, tmp_path, monkeypatch, capsys)
    assert len(lines) == 10 and all(f"aten.op{n} " in "".join(lines) for n in range(20))


def test_no_format_takes_an_inconclusive_gate_for_a_pass(tmp_path):
    output = output_of(GateResult(gaps=[Gap("budget", "aten.a", cases=40)]), tmp_path)
    found = json.loads(output.json)
    assert (found["result"], found["passed"], found["left_out"]) == ("inconclusive", False, 40)
    assert output.text.startswith("The gate is inconclusive: --budget cut it short.")
    assert output.markdown.startswith("**The gate is inconclusive")
    assert ElementTree.fromstring(output.junit).find("testsuite").get("errors") == "1"


def test_a_name_stays_text_in_markdown_and_junit(tmp_path):
    output = output_of(GateResult([broken("<b>`x`\x1b", detail="]]>")]), tmp_path)
    assert "`` <b>`x`\\x1b ``" in output.markdown
    test = ElementTree.fromstring(output.junit).find("testsuite/testcase")
    assert test.get("name") == "<b>`x`\\x1b"
    assert "]]>" in test.find("failure").text
