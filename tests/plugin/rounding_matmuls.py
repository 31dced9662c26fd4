"""With `--import`, JAX on a CPU multiplies as a TPU does: in bfloat16, unless asked for more."""

from jax import lax


def _round_operands(primitive):
    bind = primitive.bind

    def rounding(*operands, **parameters):
        asked = parameters["precision"]
        if lax.Precision.HIGHEST not in (asked if isinstance(asked, tuple) else (asked,)):
            operands = [
                lax.reduce_precision(x, 8, 7) if x.dtype == "float32" else x for x in operands
            ]
        return bind(*operands, **parameters)

    primitive.bind = rounding


_round_operands(lax.dot_general_p)
_round_operands(lax.conv_general_dilated_p)
