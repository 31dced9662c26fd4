"""Guides, and the summary that a notebook shows."""

import pytest
from markdown_it import MarkdownIt
from sample_run import HOSTILE, sample_run

from opcov import Run
from opcov.reports.terminal import print_summary


@pytest.fixture(scope="module")
def run():
    return Run(sample_run())


def test_a_guide_opens_with_three_answers(run):
    runs, first, today = run.guide("pooler").split("\n\n")[1].splitlines()
    assert runs.endswith("`export`. No on `torchax` in `eager`, `export`.")
    assert "(silently wrong), starting from `opcov fix aten.avg_pool2d --backend torchax`" in first
    assert "Its calls are right on `torch_xla`" in today
    assert "Importing `workaround.py`" in today
    # One of its two blockers has no stand-in.
    assert "workaround" not in run.guide(HOSTILE).split("\n\n")[1]


def test_each_blocker_appears_once_with_its_modes(run):
    guide = run.guide(HOSTILE)
    assert guide.count("\n### ") == guide.count("**Modes:** `eager`, `export`") == 2


def test_an_incomplete_model_is_never_said_to_run_right(run):
    line = next(line for line in run.guide("opaque").splitlines() if "**incomplete**" in line)
    assert "not known to be right" in line
    assert "runs right" not in line


def test_a_status_has_its_grounds_and_its_routes(run):
    guide = run.guide("trainer")
    assert "the model itself was run, through `jax_value_and_grad`" in guide
    assert "leaves out 7 more" in guide
    assert "fails through `loss.backward()`: `it has no grad_fn`" in guide
    assert "`host_read` at `decoder.py:22`, 8 times. Keep it on the device." in guide


def test_a_fault_of_the_program_points_at_the_users_line(run):
    guide = run.guide("tied")
    assert "**Do first:** Change the model at `net.py:9`." in guide
    assert "opcov fix" not in guide
    assert "Repro" not in guide


@pytest.mark.parametrize("model", [HOSTILE, "tied", "lost"])
def test_users_text_stays_text(run, model):
    html = MarkdownIt().render(run.guide(model))
    assert "&lt;img" in html
    assert not any(markup in html for markup in ("<img", "</script", 'href="d"', "<strong>b<"))


def test_hazards_are_a_table(run):
    assert set(run.hazards.site) == {"decoder.py:22"}


def test_a_notebook_gets_tables(run):
    html = run._repr_html_()
    assert html.count("<table") == 2
    assert "silently wrong" in html
    assert "&lt;img" in html
    assert "<img" not in html


def test_a_summary_of_many_models_has_only_the_findings(capsys):
    print_summary(sample_run())
    brief = capsys.readouterr().out
    print_summary(sample_run(), verbose=True)
    full = capsys.readouterr().out
    assert (
        "Found too, and blocking nothing: 1 CPU fallback, 1 slow model, 1 harmless fault" in brief
    )
    for remark in ("decoder.py:22", "falls back to the CPU", "No live run of"):
        assert (remark in brief, remark in full) == (False, True)
