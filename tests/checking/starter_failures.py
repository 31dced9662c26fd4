"""Show each kind of failure that the starter set reports, with torch and the backend alone.

    python tests/checking/starter_failures.py torchax
    "$(opcov env create torch_xla)" tests/checking/starter_failures.py torch_xla

Each line says whether the backend still differs from the CPU.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch.nn.utils import rnn

Move = Callable[[torch.Tensor], torch.Tensor]
torch.manual_seed(0)
BOXES = torch.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [30, 30, 40, 40]])
SCORES = torch.tensor([0.9, 0.8, 0.7])
IMAGE = torch.rand(1, 2, 8, 8)
SEQUENCES, LENGTHS = torch.rand(2, 14, 4) + 1, torch.tensor([14, 9])
PACKED = rnn.pack_padded_sequence(SEQUENCES, LENGTHS, batch_first=True)


def _convert_the_experts() -> None:
    """transformers exports them with an op of its own."""
    importlib.import_module("transformers.integrations.moe")

    class Experts(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
            return torch.ops.transformers.grouped_mm_fallback(*tensors)

    inputs = (IMAGE[0, 0], IMAGE[0], torch.tensor([3, 8], dtype=torch.int32))
    converter = importlib.import_module("torchax.export").exported_program_to_jax
    weights, function = converter(torch.export.export(Experts(), inputs))
    try:
        function(weights, [each.numpy() for each in inputs])
        print("transformers.grouped_mm_fallback: right")
    except AssertionError as error:
        print(f"transformers.grouped_mm_fallback: raises AssertionError: {error!r:.80}")


def _attend_from_a_padded_row(move: Move) -> torch.Tensor:
    query, mask = move(IMAGE), move(torch.ones(8, 8, dtype=torch.bool).tril(-1))
    return torch.nn.functional.scaled_dot_product_attention(query, query, query, mask)[0, 0, 0]


FAILURES: dict[str, dict[str, Callable[[Move], Any]]] = {
    "torchax": {
        "torchvision.nms": lambda move: torchvision.ops.nms(move(BOXES), move(SCORES), 0.5),
        "torchvision.roi_align": lambda move: torch.ops.torchvision.roi_align(
            move(IMAGE), move(torch.tensor([[0.0, 1, 1, 6, 6]])), 1.0, 2, 2, 2, False
        ),
        "aten.full_like": lambda move: torch.full_like(move(SCORES), 1, layout=torch.strided),
        "aten._pack_padded_sequence": lambda move: (
            rnn.pack_padded_sequence(move(SEQUENCES), LENGTHS, batch_first=True).data
        ),
        "aten._pad_packed_sequence": lambda move: rnn.pad_packed_sequence(
            rnn.PackedSequence(move(PACKED.data), PACKED.batch_sizes)
        )[0],
        "aten._grouped_mm": lambda move: torch._grouped_mm(
            move(IMAGE[0, 0]), move(IMAGE[0]), move(torch.tensor([3, 8], dtype=torch.int32))
        ),
        "aten.scaled_dot_product_attention": _attend_from_a_padded_row,
    },
    "torch_xla": {
        "aten._pack_padded_sequence": lambda move: (
            rnn.pack_padded_sequence(move(SEQUENCES), LENGTHS, batch_first=True).data
        ),
    },
}


def main(backend: str) -> None:
    scope: Any = contextlib.nullcontext()
    if backend == "torchax":
        import torchax

        scope, device = torchax.default_env(), "jax"
        _convert_the_experts()
    else:
        import torch_xla

        device = torch_xla.device()
    for op, call in FAILURES[backend].items():
        expected = call(lambda tensor: tensor)
        try:
            with torch.no_grad(), scope:
                observed = call(lambda tensor: tensor.to(device)).to("cpu")
        except Exception as error:
            print(f"{op}: raises {type(error).__name__}: {error}")
            continue
        is_same = expected.tolist() == observed.tolist()
        same_kind = (expected.dtype == torch.bool) == (observed.dtype == torch.bool)
        shown = [f"{t.dtype} {t.flatten()[-4:].tolist()}" for t in (expected, observed)]
        print(f"{op}: right" if is_same and same_kind else f"{op}: wrong, {' became '.join(shown)}")


if __name__ == "__main__":
    main(sys.argv[1])
