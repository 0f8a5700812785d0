"""Mends Triton's interpreter: its speed, and its bf16.

It is slow because it searches and patches the language anew in every launch and in every call of a helper function,
builds a table of types and a shape for every value, broadcasts shapes in Python, and checks each sum for an overflow
that it never reports.
"""

import dataclasses
import functools
import inspect
import math

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

launch = interpreter.GridExecutor.__call__
patch_tensor_plainly = interpreter._patch_lang_tensor
patched = set()  # the modules for whose functions this launch has patched it
BUILTINS = {
    owner: [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)]
    for owner in (tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base)
}
init_block_type_plainly = tl.block_type.__init__
block_types = {}  # the attributes of each one that has been built
semantic = interpreter.interpreter_semantic
match_operands_plainly = semantic.binary_op_type_checking_impl
joint_sizes = functools.cache(np.broadcast_shapes)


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


def patch_builtins(owner, builder, scope):
    for name in BUILTINS[owner]:
        if tl.core.is_builtin(member := getattr(owner, name)):  # or it is patched already
            interpreter._patch_attr(owner, name, member, builder, scope)


def init_block_type(self, element_ty, shape):
    key = (element_ty.name, *[getattr(size, "value", size) for size in shape])
    if key not in block_types:
        init_block_type_plainly(self, element_ty, shape)
        self.sizes = key[1:]
        block_types[key] = vars(self)
    self.__dict__ = block_types[key]


@functools.cache
def shape_and_size(sizes):
    return tl.tuple([tl.constexpr(size) for size in sizes]), tl.constexpr(math.prod(sizes))


def init_tensor(self, handle, type):
    self.handle, self.type, self.dtype = handle, type, type.scalar
    self.sizes = getattr(type, "sizes", ())
    self.shape, self.numel = shape_and_size(self.sizes)


def expanded(x, sizes):
    if x.sizes == sizes:
        return x
    data = np.empty(sizes, x.handle.data.dtype if x.sizes else interpreter._get_np_dtype(x.dtype))
    data[...] = x.handle.data
    return tl.tensor(interpreter.TensorHandle(data, x.handle.dtype.scalar), tl.block_type(x.dtype, list(sizes)))


def broadcast(lhs, rhs):
    sizes = joint_sizes(lhs.sizes, rhs.sizes)
    return expanded(lhs, sizes), expanded(rhs, sizes)


def match_operands(lhs, rhs, *rules, **named_rules):
    """Skips the rules of type promotion for two tensors that are both int32 or both fp32."""
    if type(lhs) is type(rhs) is tl.tensor and lhs.dtype.name == rhs.dtype.name in ("int32", "fp32"):
        return broadcast(lhs, rhs)
    return match_operands_plainly(lhs, rhs, *rules, **named_rules)


def speed_up():
    interpreter._patch_builtin = patch_builtins
    tl.block_type.__init__ = init_block_type
    tl.tensor.__init__ = init_tensor
    semantic.broadcast_impl_value, semantic.binary_op_type_checking_impl = broadcast, match_operands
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

    def constant(self, value):
        return rounded(self.get_fp32(value))

    monkeypatch.setattr(builder, "get_bf16", constant, raising=False)
    monkeypatch.setattr(builder, "cast_impl", cast_impl)
    monkeypatch.setattr(builder, "create_fp_to_fp", lambda self, x, dtype, _: cast_impl(self, x, dtype))
    monkeypatch.setattr(builder, "binary_op", binary_op)
    monkeypatch.setattr(builder, "create_dot", lambda self, a, b, *others: dot(self, widened(a), widened(b), *others))
    monkeypatch.setattr("tnl.kernels.backend.triton_obstacle", lambda *_: None)


def round_to_fp8_rightly(monkeypatch):
    """Makes casts to FP8 round as a GPU does. The interpreter loses the carry, and does not saturate."""
    dtypes = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2, "fp16": torch.float16, "fp32": torch.float32}

    def convert(values, source, target, _):
        x = torch.from_numpy(np.array(values, ndmin=1)).view(dtypes[source.name]).float()
        largest = torch.finfo(dtypes[target.name]).max
        return x.clamp(-largest, largest).to(dtypes[target.name]).contiguous().view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)
