"""A made-up run with every kind of row that reports have to show. No backend is involved."""

from dataclasses import replace

from opcov.records import run as rows
from opcov.records.backends import BackendInfo
from opcov.records.guidance import Cure, Fix, Piece
from opcov.records.traces import Obstacle, Site
from opcov.records.verdicts import Hazard, LayerError, RouteResult
from opcov.results.what_ifs import with_rankings

HOSTILE = '</script><img src=x onerror=alert(1)> `a` **b** [c](d) \'""" & ?x=#y'
BACKENDS, MODES = ("torchax", "torch_xla"), ("eager", "export")
MANY = 230
OTHER_CALLS = ("torchvision.nms", "torch._grouped_mm", "torch.Tensor.to", "torch.topk")
SOURCE = "torchax/ops/jaten.py:2204"
REPRO = "import torch\nprint('the repro')\n"
TEST = "class TestPool(unittest.TestCase):\n  def test_it(self):\n    pass\n"
DIFF = "diff --git a/f b/f\n--- a/f\n+++ b/f\n@@ -1 +1 @@\n-old\n+new\n"


def blocker(op, verdict, call, kind="lowering", source=None, advice=None, detail="it differs"):
    cases = (f"{call} case",) * (kind != "program")
    calls = (rows.Calls(call, 2, cases, (Site("pool", "net.py:14"),)),)
    fault = {"kind": kind, "verdict": verdict, "detail": detail, "advice": advice}
    return rows.Blocker(id=f"id:{op}", op=op, source=source, calls=calls, **fault)


POOL = blocker("aten.avg_pool2d", "wrong", "torch.nn.functional.avg_pool2d", source=SOURCE)
CONV = blocker("aten.convolution", "error", "torch.conv2d", detail=HOSTILE)
TIES = blocker("tied weights", "wrong", "module.to", "program", "net.py:9", f"Tie {HOSTILE} again.")
UNTRACED = {"status": "untraced", "reason": HOSTILE, "whole_model": "not_run"}
ROUTES = (
    RouteResult("jax_value_and_grad", "passed"),
    RouteResult("loss.backward()", "failed", "it has no grad_fn"),
)
LAYERS = (
    LayerError("embed", 0, 0),
    LayerError("blocks.0", 2e-7, 3e-7),
    LayerError(HOSTILE, 0.3, 5e-7, is_onset=True),
    LayerError("(output)", 0.5, 9e-7),
)
UNTRACED_BECAUSE = f"no such file, {'which the loader asked for, ' * 15}at models/lost.py:12"
ON_TORCHAX = {
    "pooler": {"status": "blocked", "blockers": (POOL,)},
    HOSTILE: {"status": "blocked", "blockers": (POOL, CONV)},
    "tied": {"status": "blocked", "blockers": (TIES,), "whole_model": "failed", "layers": LAYERS},
    "opaque": {"status": "incomplete", "unchecked": ("a custom op",), "reason": "a custom op"},
    "stored": {"whole_model": "not_run", "whole_model_reason": "no dataflow", "reduced": 3},
    "trainer": {
        "evidence": "live",
        "live": ROUTES,
        "left_out": 7,
        "hazards": (Hazard("host_read", 8, "decoder.py:22", "Keep it on the device."),),
        "fallbacks": (rows.Fallback("aten.erfcx", 4),),
    },
    "mixed": {"status": "blocked", "blockers": (POOL,)},
    "lost": UNTRACED,
    "starter:faster_rcnn": {},
    "starter:gpt2": {"evidence": "live", "live": (RouteResult('module.to("jax")', "passed"),)},
} | {f"plain{number:03}": {} for number in range(MANY)}


def _model(name, backend, mode):
    own = ON_TORCHAX[name] if backend == "torchax" or name == "lost" else {}
    if (name, backend, mode) == ("mixed", "torchax", "export"):
        own = own | {"blockers": (POOL, CONV), "unchecked": ("a custom op",)}
    usual = {"status": "ready", "reason": None, "whole_model": "passed", "whole_model_reason": None}
    usual |= {"blockers": (), "fallbacks": (), "unchecked": (), "verdicts": {"ok": 1}}
    return rows.ModelRow(model=name, backend=backend, mode=mode, **usual | own)


def _case(op, backend, mode, fault=None):
    fault = fault if backend == "torchax" else None
    return rows.CaseRow(
        backend=backend,
        mode=mode,
        case=f"{op} case",
        op=op,
        call=f"{op}(float32[2, 4])",
        arguments="float32[2, 4], 3, ceil_mode=True",
        verdict=fault.verdict if fault else "ok",
        detail=fault.detail if fault else "",
        rule="close",
        margin=0.1,
        lowerings=(rows.Place("aten.addmm", None),) * op.endswith("linear"),
        fallbacks=(),
        blockers=(fault.id,) if fault else (),
        notes=(),
        seconds=0,
        models=("pooler",),
    )


def sample_run():
    views = [(backend, mode) for backend in BACKENDS for mode in MODES]
    calls = {fault.calls[0].op: fault for fault in (POOL, CONV)}
    calls |= dict.fromkeys(("torch.nn.functional.linear", *(f"torch.op{n}" for n in range(MANY))))
    calls |= dict.fromkeys(OTHER_CALLS)
    verdicts = tuple(_case(op, *view, fault) for view in views for op, fault in calls.items())
    verdicts += tuple(
        replace(_case("torch.topk", *views[0]), case=f"k {k}", arguments=f"k={k}", models=("tied",))
        for k in range(100, 170)
    )
    traces = {name: rows.TraceRow(name, {"torch": "2.9"}, ()) for name in ON_TORCHAX}
    obstacle = Obstacle("data", UNTRACED_BECAUSE, "Download the data.")
    traces["lost"] = replace(traces["lost"], group="models", obstacle=obstacle)
    example = rows.Explained(
        triggers=("`ceil_mode=True`: it passes with `False`.",),
        repro=REPRO,
        test=TEST,
        expected="tensor([0.57])",
        observed="tensor([0.38])",
        case=POOL.cases[0],
    )
    guidance = rows.GuidanceRow(
        backend="torchax",
        id=POOL.id,
        explanations=(example,),
        cure=Cure("detour", (POOL.op,)),
        verified_on=1,
        pieces=(Piece(SOURCE, (POOL.op,), "def _aten_avg_pool(x): ..."),),
        fix=Fix("use PyTorch's decomposition", DIFF),
    )
    latent = rows.Latent(
        **{key: getattr(CONV, key) for key in ("source", "kind", "verdict", "advice")},
        id="id:aten.roll",
        op="aten.roll",
        detail="it raises",
        backend="torchax",
        mode="eager",
        models=("stored",),
        probes=(rows.Probe("roll case", "an empty tensor", "torch.roll()"),),
    )
    settings = {"x64": False, "matmul_precision": "default"}
    run = rows.RunRecord(
        format=1,
        opcov="0",
        modes=MODES,
        backends=tuple(
            BackendInfo(name, "1", f"/nowhere/{name}", None, "python", "cpu", {}, settings)
            for name in BACKENDS
        ),
        traces=tuple(traces.values()),
        models=tuple(_model(name, *view) for view in views for name in ON_TORCHAX),
        cases=rows.Counts.of(verdicts),
        verdicts=verdicts,
        guidance=(guidance,),
        latent=(latent,),
        weights={},
        ranking=(),
        fallback_ranking=(),
    )
    return with_rankings(run, {})
