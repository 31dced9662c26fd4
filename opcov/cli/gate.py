"""`opcov gate`, once its arguments are parsed."""

from dataclasses import replace

from opcov.cli import output_files
from opcov.cli.gate_request import Request
from opcov.errors import OpcovError
from opcov.formats.files import prepare_folder
from opcov.gate.result import EXIT_STATUS, GateResult
from opcov.reports import gate as reports
from opcov.reports.gate_output import deliver, say


def run_gate(request: Request) -> int:
    """The exit status."""
    _refuse_contradictions(request)
    result, places = GateResult(untested_fails=request.fail_untested), request.places
    if request.baseline and request.update:
        prepare_folder(request.baseline.parent, "Choose another file.")
    else:
        output_files.prepare_for_gate(places)
    if request.base is not None:
        from opcov.cli.gate_base import compare_with_ref

        compare_with_ref(request.base, request, result)
        request = replace(request, against=None)
    if request.baseline or request.against:
        from opcov.cli.gate_models import compare_models

        compare_models(request, result)
    if request.baseline and request.update:
        text = reports.update_text(result, request.baseline)
        say(reports.as_json(GateResult(), places.out, text) if places.prints_json else text)
        return 0
    deliver(reports.output_of(result, places.out), places)
    return EXIT_STATUS[result.answer]


def _refuse_contradictions(request: Request) -> None:
    has_build = request.base is not None or request.against
    if request.baseline is None and (request.update or not has_build):
        raise OpcovError(
            "Give --base REF to test a change, --baseline FILE, or --against BACKEND@PYTHON to "
            "compare two builds."
        )
    if request.update and (has_build or request.shard or request.deadline < float("inf")):
        raise OpcovError(
            "--update records one whole build. Leave out --base, --against, --shard and --budget."
        )
    if request.against and request.base is None and len(request.backends) > 1:
        raise OpcovError("--against compares one backend with another build. Give one --backend.")
