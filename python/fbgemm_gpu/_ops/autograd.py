"""The dispatcher's autograd kernel for an operator with a gradient.

`torch.library.register_autograd` does the same, but walks every argument as a tree at each call. That takes several
times as long as a small operator does. So whatever the schema settles is worked out here once, and a call passes
through as few of torch's Python layers as it can.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

#: Takes the context, all arguments with their defaults, and the result.
SetupContext = Callable[[Any, tuple[Any, ...], Any], None]
#: For the position of each argument that requires a gradient: None, or those of its items if it is a list.
Needed = dict[int, list[int] | None]

#: The dispatch keys after autograd, by the bits of all of a call's. Making a key set takes longer than finding one.
_AFTER_AUTOGRAD: dict[int, Any] = {}
_below_autograd = torch._C._AutoDispatchBelowAutograd
_any_requires_grad = torch._C._any_requires_grad
_is_under_functorch = torch._C._are_functorch_transforms_active
_is_grad_enabled = torch.is_grad_enabled
_TENSOR_LIST = torch.ListType.ofTensors()
_OPTIONAL_TENSOR = torch.OptionalType.ofTensor()


def kernel(
    operator: Any, setup_context: SetupContext, backward: Callable[..., Any], returns_offsets: bool
) -> Callable[..., Any]:
    """`backward` takes the context and the results' gradients, and returns a tuple of those of the first arguments.

    The gradient of a list is a list. `ctx.needed` has the positions of the arguments that require a gradient.
    With `returns_offsets`, the second result is the second argument, and both functions see only the first result.
    """
    schema = operator._schema
    redispatch = operator._handle.redispatch_boxed
    defaults = tuple(argument.default_value for argument in schema.arguments)
    returns_list = [result.type for result in schema.returns] == [_TENSOR_LIST]
    #: The position of each argument with tensors, and whether it is a list.
    candidates = [
        (position, argument.type == _TENSOR_LIST)
        for position, argument in enumerate(schema.arguments)
        if argument.type == _TENSOR_LIST or argument.type.isSubtypeOf(_OPTIONAL_TENSOR)
    ]

    def forward(ctx: Any, call: tuple[Any, tuple[Any, ...], Needed], *leaves: Tensor) -> Any:
        keys, arguments, ctx.needed = call
        result = redispatch(keys, *arguments)
        if returns_offsets:
            result = result[0]
        # The dispatcher drops the last arguments if they have their defaults.
        setup_context(ctx, arguments + defaults[len(arguments) :], result)
        return tuple(result) if returns_list else result

    def of_leaves(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        if returns_list:
            gradients = (list(gradients),)
        if _is_grad_enabled() or is_dynamo_compiling():
            found = backward(ctx, *gradients)
        else:
            # The operators that it calls then skip their own kernels of this kind.
            with _below_autograd():
                found = backward(ctx, *gradients)
        results: list[Tensor | None] = [None]
        for position, items in ctx.needed.items():
            gradient = found[position] if position < len(found) else None
            if items is None:
                results.append(gradient)
            else:
                results += [None if gradient is None else gradient[item] for item in items]
        return tuple(results)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(of_leaves)}
    function: Any = type(schema.name.rpartition("::")[2], (torch.autograd.Function,), methods)
    # What `function.apply` ends in. Its Python layer serves only functorch.
    apply = super(torch.autograd.Function, function).apply

    def dispatch(all_keys: Any, *arguments: Any) -> Any:
        if (keys := _AFTER_AUTOGRAD.get(all_keys.raw_repr())) is None:
            keys = _AFTER_AUTOGRAD[all_keys.raw_repr()] = all_keys & torch._C._after_autograd_keyset
        if not (_is_grad_enabled() and _any_requires_grad(*arguments)):
            return redispatch(keys, *arguments)
        needed: Needed = {}
        leaves = []
        for position, is_list in candidates:
            argument = arguments[position] if position < len(arguments) else None
            if argument is None:
                continue
            if is_list:
                if _any_requires_grad(argument):
                    needed[position] = items = [item for item, tensor in enumerate(argument) if tensor.requires_grad]
                    leaves += [argument[item] for item in items]
            elif argument.requires_grad:
                needed[position] = None
                leaves.append(argument)
        result = (function.apply if _is_under_functorch() else apply)((keys, arguments, needed), *leaves)
        if returns_offsets:
            return result, arguments[1]
        return list(result) if returns_list else result

    return dispatch
