"""Edits to torchax 0.0.13 that a pull request might make, each wrong for few inputs only."""

_ATEN, _TORCH = "torchax/ops/jaten.py", "torchax/ops/jtorch.py"
# By file: what is wrong, the text to replace, and what takes its place.
_SLIPS = {
    _ATEN: [
        ("sigmoid overflows", "jax.nn.sigmoid(x)", "jnp.exp(x) / (1 + jnp.exp(x))"),
        ("log1p loses small values", "jnp.log1p(x)", "jnp.log(1 + x)"),
        ("hypot overflows", "jnp.hypot(input, other)", "jnp.sqrt(input * input + other * other)"),
        ("log_softmax underflows", "jax.nn.log_softmax(self, axis)",
         "jnp.log(jax.nn.softmax(self, axis))"),
        ("layer norm cancels", "var = jnp.var(input, axis=axis, keepdims=True)",
         "var = jnp.mean(input * input, axis=axis, keepdims=True) - mean * mean"),
        ("group norm puts eps outside", "rstd = jax.lax.rsqrt(var + eps)  # Reciprocal",
         "rstd = 1 / (jnp.sqrt(var) + eps)  # Reciprocal"),
        ("relu has a slope at zero", "jax.nn.relu(self)", "jnp.maximum(self, 0)"),
        ("round takes halves up", "jnp.round(input, decimals)",
         "jnp.round(input, decimals) if decimals else jnp.floor(input + 0.5).astype(input.dtype)"),
        ("signbit misses -0.0", "jnp.signbit(x)", "x < 0"),
        ("ge is not lt", "return self >= other", "return ~(self < other)"),
        ("trunc goes through int32", "res = jnp.trunc(x)", "res = x.astype(jnp.int32)"),
        ("a shift divides", "jnp.right_shift(input, other)",
         "jnp.where(input < 0, -jnp.right_shift(-input, other), jnp.right_shift(input, other))"),
        ("floor division in floats", "res = jnp.floor_divide(x, y)", "res = jnp.floor(x / y)"),
        ("gelu always approximates", 'approx = approximate == "tanh"', "approx = True"),
        ("leaky_relu is a maximum", "jax.nn.leaky_relu(x, negative_slope)",
         "jnp.maximum(x, x * negative_slope)"),
        ("clamp's bounds swap", "return jnp.clip(self, min, max)",
         "return jnp.clip(jnp.clip(self, None, max), min, None)"),
        ("a stable sort is reversed",
         "jnp.argsort(a, axis=dim, stable=stable, descending=descending)",
         "jnp.flip(jnp.argsort(a, dim), dim) if descending else jnp.argsort(a, dim)"),
        ("cummax takes the first tie", "jnp.where(v1 > v2, i1, i2)", "jnp.where(v1 >= v2, i1, i2)"),
        ("index_put does not accumulate repeats", "self.at[indexes].add(values)",
         "self.at[indexes].set(self[indexes] + values)"),
        ("the padding row gets a gradient", "a_dot = a_dot.at[padding_idx].set(0.0)", "pass"),
        ("padding index 0 is none", "if padding_idx == -1:", "if padding_idx <= 0:"),
        ("cat keeps a legacy empty", "if not (t.ndim == 1 and t.shape[0] == 0)]", "]"),
        ("split drops the rest", "(-(-x.shape[dim] // sizes))", "max(x.shape[dim] // sizes, 1)"),
        ("var ignores a correction above 1", "ddof=correction, keepdims=keepdim)",
         "ddof=correction and 1, keepdims=keepdim)"),
        ("amax of bfloat16 is float32", "_with_reduction_scalar(jnp.amax, self, dim, keepdim)",
         "_with_reduction_scalar(jnp.amax, self * np.ones((), 'f' if self.dtype == jnp.bfloat16"
         " else self.dtype), dim, keepdim)"),
        ("cumsum is a scan", "res = jnp.cumsum(x, y, dtype)",
         "res = jnp.cumsum(x[..., None], y % x.ndim, dtype)[..., 0] if not x.size else jnp.stack("
         "[jnp.take(x, np.arange(i + 1), y).sum(y, dtype) for i in range(x.shape[y])], y)"),
        ("bmm broadcasts", "def _aten_bmm(x, y):\n  res = x @ y",
         "def _aten_bmm(x, y):\n  res = jax.lax.map(lambda p: p[0] @ p[1], (x, y))"),
        ("mm in bfloat16", "def _aten_mm(x, y):\n  res = x @ y",
         "def _aten_mm(x, y):\n  res = x @ y\n  if x.dtype == jnp.float32 and x.shape[1] > 100:\n"
         "    res = (x.astype(jnp.bfloat16) @ y.astype(jnp.bfloat16)).astype(x.dtype)"),
        ("transposed convolution pads the front", "pad_out.append((front, back))",
         "pad_out.append((back, front))"),
        ("ceil mode starts a window in the padding", "stride[i] < size_to_compare",
         "stride[i] <= size_to_compare"),
        ("an integer mean truncates", "return mean // count",
         "return (mean / count).astype(input.dtype)"),
        ("a negative step of roll", "jnp.roll(input, shifts, dims)",
         "jnp.roll(input, np.abs(shifts).tolist(), dims)"),
        ("logical_and is bitwise", "jnp.logical_and(self, other)", "(self * other) != 0"),
        ("abs has no gradient rule", "  return jnp.abs(self)\n", "  return jnp.sqrt(self * self)"
         ".astype(self.dtype) if self.dtype == jnp.float32 else jnp.abs(self)\n"),
        ("a float scalar makes float16 wide", '"float" in str(tensor.dtype) or',
         'str(tensor.dtype) in ("float32", "bfloat16", "float64") or'),
        ("fmax spreads NaN", "jnp.fmax(input, other)", "jnp.maximum(input, other)"),
        ("atan2 is a quotient", "jnp.arctan2(input, other)",
         "jnp.arctan2(input + 0.0 * other, other)"),
        ("argmax of unsigned bytes", "_with_reduction_scalar(jnp.argmax, self, dim, keepdim)\n",
         "_with_reduction_scalar(jnp.argmin, -self, dim, keepdim)\n"),
    ],
    _TORCH: [
        ("a causal mask is aligned right", ".tril(diagonal=0)", ".tril(diagonal=S - L)"),
        ("a scale of zero is none", "if scale is None else scale", "if not scale else scale"),
        ("grouped heads are tiled", "key.repeat_interleave(query.size(-3) // key.size(-3), -3)",
         "torch.cat([key] * (query.size(-3) // key.size(-3)), -3)"),
        ("a mask of -1e4", 'attn_mask.logical_not(), float("-inf")',
         "attn_mask.logical_not(), -1e4"),
        ("a negative pad at the end", "slice_end = pad_end", "slice_end = None"),
        ("isclose is symmetric",
         "jnp.isclose(input, other, rtol", "jnp.isclose(other, input, rtol"),
        ("pad_sequence ignores its side", 'if padding_side == "right":', "if padding_side:"),
    ],
}  # fmt: skip


def draw(tree: dict[str, bytes]) -> dict[str, dict[str, bytes]]:
    """By name, the edited file."""
    found = {}
    for file, slips in _SLIPS.items():
        source = tree[file].decode()
        for name, old, new in slips:
            assert old in source, name
            found[name] = {file: source.replace(old, new, 1).encode()}
    return found
