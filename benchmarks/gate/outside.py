"""Faults in torchax 0.0.13 outside its lowerings, such as in views, autocast and compiling."""
# ruff: noqa: E501

# By file: what is wrong, the text to replace, and what takes its place.
FAULTS = {
    "torchax/view.py": [
        ("a write adds", "jax_array.at[self.slices].set(new_value)", "jax_array.at[self.slices].add(new_value)"),
        ("a chain of views is reversed", "transformations.append(self.view_info)", "transformations.insert(0, self.view_info)"),
        ("a nested write is lost", "self.parent.replace_source_jax(new_value)", "self.parent.view_info = self.parent.view_info"),
        ("a view's item is the whole view", "self.get_transformation_chain() + [NarrowInfo(indexes)]", "self.get_transformation_chain() + [NarrowInfo(slice(None))]"),
        ("a view's rank is its parent's", "return len(self.shape)", "return len(self.source_jax().shape) + 1"),
        ("a view is always float32", "dtype=parent.dtype", "dtype=torch.float32"),
        ("a view three deep skips one", "for view_info in view_infos[:-1]:", "for view_info in view_infos[:-1][:1]:"),
    ],
    "torchax/amp.py": [
        ("autocast is always to bfloat16", "lambda a: a.to(target_lower_fp)", "lambda a: a.to(torch.bfloat16)"),
        ("autocast casts integers", " and a.is_floating_point()", ""),
        ("float32 ops are lowered", "lambda a: a.to(torch.float32)", "lambda a: a.to(target_lower_fp)"),
        ("autocast is ignored", "autocast_dtype=dtype", "autocast_dtype=None"),
        ("baddbmm's policy is float32", "aten.baddbmm.default: CastPolicy.LOWER_PRECISION_FP", "aten.baddbmm.default: CastPolicy.FP32"),
    ],
    "torchax/interop.py": [
        ("buffers are baked in", "params_copy.update(buffers)", "params_copy.update({})"),
        ("tied weights are untied", "params_copy[new_key] = params_copy[k]", "params_copy[new_key] = params_copy[k] * 0"),
        ("a compiled method drops keywords", "def call(*args, **kwargs):\n      return jitted(self.params, self.buffers, *args, **kwargs)", "def call(*args, **kwargs):\n      return jitted(self.params, self.buffers, *args)"),
        ("every compiled method is forward", "functools.partial(self.functional_call, key)", 'functools.partial(self.functional_call, "forward")'),
        ("options for jit are dropped", "jax_jit_func=jax.jit, kwargs_for_jax=kwargs_for_jax_jit", "jax_jit_func=jax.jit, kwargs_for_jax=None"),
        ("a module's children are not walked", 'extract_one(child, prefix + name + ".")', 'extract_one(child, name + "..")'),
        ("backward ignores its cotangent", "return fun_vjp(grad_out)", "return fun_vjp(grad_out * 0 + 1)"),
        ("gradients come in reverse", "return tuple(final_grads)", "return (None, *final_grads[:0:-1])"),
        ("value_and_grad is grad", "jax_jit_func=jax.value_and_grad", "jax_jit_func=jax.grad"),
        ("a checkpoint stops gradients", "jax_jit_func=jax.checkpoint", "jax_jit_func=lambda f: lambda *a: jax.lax.stop_gradient(f(*a))"),
    ],
    "torchax/export.py": [
        ("mutated buffers are returned", "res = res[num_mutations:]", "res = res[0:]"),
        ("buffers come before parameters", "exported_model.graph_signature.parameters + exported_model.graph_signature.buffers", "exported_model.graph_signature.buffers + exported_model.graph_signature.parameters"),
        ("keywords are dropped", "return op.func(*args, **kwargs)", "return op.func(*args)"),
        ("inputs are reversed", "    return flat_args\n", "    return flat_args[::-1]\n"),
        ("a dynamic size is fixed", "return symbolic_shapes[str(d)]", "return int(d.node.hint)"),
    ],
    "torchax/tensor.py": [
        ("a cast on the way to the CPU is lost", "return torch_tensor.to(device=new_device, dtype=new_dtype)", "return torch_tensor.to(device=new_device)"),
        ("moving loses requires_grad", "res = Tensor(arr, self, the_tensor.requires_grad)", "res = Tensor(arr, self, False)"),
        ("to(other) keeps the dtype", "dtype = args[0].dtype", "dtype = the_tensor.dtype"),
        ("assigning data does nothing", "      self._elem = other._elem", "      other._elem = other._elem"),
        ("autocast outlives an exception", "    finally:\n      self._property.content = old_prop", "    except ZeroDivisionError:\n      raise\n    self._property.content = old_prop"),
        ("the key is not rotated", "self.prng = new_prng_key", "self.prng = old_key"),
        ("detach passes gradients", "jax.lax.stop_gradient(self.jax())", "self.jax()"),
    ],
    "torchax/__init__.py": [
        ("extract_jax drops keywords", "params, buffers, *args, **kwargs)", "params, buffers, *args)"),
    ],
}  # fmt: skip
