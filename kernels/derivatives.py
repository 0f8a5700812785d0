"""Defines our ops so that a derivative which they lack is an error. Left to itself, PyTorch takes it for zero.

The ops have first derivatives in reverse mode. They have none in forward mode, and most have no second ones.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .backend import NAMESPACE


def define_op(
    name: str, *, fake: Callable, mutates: tuple[str, ...] = ()
) -> Callable[[Callable], torch.library.CustomOpDef]:
    """Returns a decorator that makes a function a `torch.library` op, which `torch.compile` keeps whole.

    The op refuses forward mode. It also refuses a gradient until it is given one by `register_autograd`, so the op of
    a backward pass refuses second derivatives.

    Args:
        name: the op's name within our namespace.
        fake: takes the op's arguments and returns empty results of the right shapes, for tracing.
        mutates: the arguments that the op writes to.
    """

    def decorate(function: Callable) -> torch.library.CustomOpDef:
        op = torch.library.custom_op(f"{NAMESPACE}::{name}", _guarded(function, name), mutates_args=mutates)
        op.register_fake(_guarded(fake, name))  # or a derivative that is being compiled would be traced as zero
        if not mutates:  # PyTorch takes no gradient formula for an op that writes to an argument
            op.register_autograd(lambda *_: _no_second_derivative(name))
        return op

    return decorate


def needs_dispatcher(x: Tensor) -> bool:
    """Returns whether a compiler, a transform, a dispatch mode or a tensor subclass must see the ops called on x."""
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
    )


def refuse_forward_mode(name: str) -> None:
    """Raises while any forward-mode derivative is being taken: an op cannot see which of its inputs have tangents."""
    if forward_ad._current_level >= 0:  # the transforms of torch.func enter a level too
        raise NotImplementedError(
            f"{name} has no forward-mode derivative, so it cannot run under torch.func.jvp, jacfwd or forward_ad. "
            "Use reverse mode: backward() or torch.autograd.grad."
        )


def refuse_differentiated_backward(name: str) -> None:
    """Raises if the backward pass of an `autograd.Function`, which calls this, is itself being differentiated."""
    refuse_forward_mode(name)
    if torch.is_grad_enabled():  # in a backward pass, only under create_graph=True
        _no_second_derivative(name)


def refuse_gradient(name: str, x: Tensor) -> None:
    """Raises if an input for which no gradient is computed asks for one."""
    if x.requires_grad:
        raise ValueError(f"{name} gets no gradient, but requires one. Detach it.")


def _no_second_derivative(name: str) -> NoReturn:
    raise NotImplementedError(f"{name} has no second derivative. Take its gradient without create_graph=True.")


def _guarded(function: Callable, name: str) -> Callable:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        refuse_forward_mode(name)
        return function(*args, **kwargs)

    return guarded
