"""The part of a repro that exports a few statements, and runs them through a converter."""

from collections.abc import Iterable, Mapping

from opcov.backends.base import Dialect


def through_converter(
    dialect: Dialect, inputs: Mapping[str, str], statements: Iterable[str], has_complex: bool
) -> list[str]:
    """Lines that set `expected` and `observed`. `inputs` has the variable for each parameter."""
    given = ", ".join(inputs.values()) + "," * (len(inputs) == 1)
    lines = [
        "class Model(torch.nn.Module):",
        f"    def forward({', '.join(('self', *inputs))}):",
        "        device = 'cpu'",
        *(f"        {line}" for line in statements),
        "",
        f"inputs = ({given})",
        "expected = Model()(*(each.clone() for each in inputs))",
        "program = torch.export.export(Model(), inputs)",
        *dialect.converter,
        "observed = [each.cpu() for each in outputs[-len(expected) :]]",
    ]
    if has_complex:
        lines += [
            "# A converter may give a complex number as a pair of floats.",
            "expected = [torch.view_as_real(t) if t.is_complex() else t for t in expected]",
            "observed = [torch.view_as_real(t) if t.is_complex() else t for t in observed]",
        ]
    uses_device = any("device" in line for line in lines[3:])
    return [line for at, line in enumerate(lines) if at != 2 or uses_device]
