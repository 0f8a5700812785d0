"""Mends Triton's interpreter: its speed, and its bf16.

It is slow because it patches the language anew in every call of a helper function, builds a table of types for
every value, and checks each sum for an overflow that it never reports.
"""

import dataclasses
import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

launch = interpreter.GridExecutor.__call__
patch_tensor_plainly = interpreter._patch_lang_tensor
patched = set()  # the modules for whose functions this launch has patched it


def launch_afresh(self, *arguments, **options):
    patched.clear()
    return launch(self, *arguments, **options)


def call_helper(self, *arguments, **options):
    if self.fn.__module__ not in patched:
        patched.add(self.fn.__module__)
        interpreter._patch_lang(self.fn)
    return self.rewrite()(*arguments, **options)


def patch_tensor(tensor, scope):
    patch_tensor_plainly(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # Triton 3.6's fails from NumPy 2.4 on


def speed_up():
    interpreter._patch_lang_tensor = patch_tensor
    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call_helper
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    of_scalar = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: np.dtype(np.uint64) if kind.scalar.is_ptr() else of_scalar(kind.scalar)


def compute_bf16_rightly(monkeypatch):
    """Makes casts, products and sums of bf16 round as a GPU does. The interpreter holds its bits as integers."""
    builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, dot, binary = builder.cast_impl, builder.create_dot, builder.binary_op

    def widened(x):
        is_bf16 = x.dtype.scalar == tl.bfloat16
        return Handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if is_bf16 else x

    def rounded(x):
        return Handle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def cast_impl(self, x, dtype):
        return rounded(widened(x)) if dtype.scalar == tl.bfloat16 else cast(self, widened(x), dtype)

    def binary_op(self, a, b, op):
        result = binary(self, widened(a), widened(b), op)
        return rounded(result) if a.dtype.scalar == tl.bfloat16 else result

    monkeypatch.setattr(builder, "cast_impl", cast_impl)
    monkeypatch.setattr(builder, "create_fp_to_fp", lambda self, x, dtype, _: cast_impl(self, x, dtype))
    monkeypatch.setattr(builder, "binary_op", binary_op)
    monkeypatch.setattr(builder, "create_dot", lambda self, a, b, *others: dot(self, widened(a), widened(b), *others))
    monkeypatch.setattr("tnl.kernels.backend.triton_obstacle", lambda *_: None)
