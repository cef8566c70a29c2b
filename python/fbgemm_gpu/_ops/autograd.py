"""The dispatcher's autograd kernel for an operator with a gradient.

`torch.library.register_autograd` does the same, but walks every argument as a tree at each call. That takes several
times as long as a small operator does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

#: Takes the context, all arguments with their defaults, and the result.
Save = Callable[[Any, tuple[Any, ...], Any], None]

_below_autograd, _AFTER_AUTOGRAD = torch._C._AutoDispatchBelowAutograd, torch._C._after_autograd_keyset
_TENSORS = torch.ListType.ofTensors()


def kernel(operator: Any, save: Save, backward: Callable[..., Any]) -> Callable[..., Any]:
    """`backward` takes the context and the results' gradients, and returns a tuple of those of the first arguments.

    The gradient of a list is a list. `ctx.needed` has the positions of the arguments that require a gradient.
    """
    schema = operator._schema
    defaults = tuple(argument.default_value for argument in schema.arguments)
    lists = {at for at, argument in enumerate(schema.arguments) if argument.type == _TENSORS}
    returns_list = [result.type for result in schema.returns] == [_TENSORS]

    def forward(ctx: Any, call: tuple[Any, ...], *leaves: Tensor) -> Any:
        keys, arguments, ctx.places = call
        with _below_autograd():
            result = operator.redispatch(keys & _AFTER_AUTOGRAD, *arguments)
        ctx.needed = {at for at, _ in ctx.places}
        # The dispatcher drops the last arguments if they have their defaults.
        save(ctx, arguments + defaults[len(arguments) :], result)
        return tuple(result) if returns_list else result

    def of_leaves(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        found = backward(ctx, list(gradients)) if returns_list else backward(ctx, *gradients)
        padded = (*found, *[None] * len(defaults))
        return None, *(
            padded[at] if item is None or padded[at] is None else padded[at][item] for at, item in ctx.places
        )

    methods = {"forward": staticmethod(forward), "backward": staticmethod(of_leaves)}
    function: Any = type(schema.name.rpartition("::")[2], (torch.autograd.Function,), methods)

    def dispatch(keys: Any, *arguments: Any) -> Any:
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
            return operator.redispatch(keys & _AFTER_AUTOGRAD, *arguments)
        places: list[tuple[int, int | None]] = []
        for at, argument in enumerate(arguments):
            if at in lists:
                places += [(at, item) for item, tensor in enumerate(argument) if tensor.requires_grad]
            elif isinstance(argument, Tensor) and argument.requires_grad:
                places.append((at, None))
        leaves = [arguments[at] if item is None else arguments[at][item] for at, item in places]
        result = function.apply((keys, arguments, places), *leaves)
        return list(result) if returns_list else result

    return dispatch
