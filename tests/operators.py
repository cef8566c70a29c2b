"""Calls of operators as data, so that ours and FBGEMM's can make the same ones. `cases/` lists them."""

import contextlib
import importlib
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass
class Case:
    operator: str
    #: Makes the positional arguments on the CPU, from torch's seed. A tensor that requires a gradient gets one.
    arguments: Callable[[], tuple]
    keywords: dict = field(default_factory=dict)
    #: Tells an operator's cases apart.
    label: str = ""
    #: The devices on which FBGEMM has the operator and is right. Its results must then equal ours.
    peer: tuple = ("cpu", "cuda")
    #: Whether FBGEMM's gradients are compared too.
    peer_gradients: bool = True
    #: Relative and absolute, for floating-point results.
    tolerance: float = 0.0
    #: The positions of the arguments that stay on the CPU when the rest are on a GPU.
    on_host: tuple = ()
    #: Whether the results on a GPU equal those on the CPU.
    same_on_devices: bool = True
    #: Whether the arguments may have gaps.
    any_strides: bool = True
    #: Whether the operator exists only on GPUs.
    needs_gpu: bool = False
    #: Whether its schema lets it have a shape function.
    traceable: bool = True

    @property
    def name(self):
        return f"{self.operator}-{self.label}" if self.label else self.operator

    def call(self, device, change=lambda tensor: tensor):
        """The operator's name, arguments and keywords, with each tensor moved and then passed through `change`."""

        def place(value, where):
            return tree_map_only(
                torch.Tensor, lambda t: change(t.detach().to(where)).requires_grad_(t.requires_grad), value
            )

        torch.manual_seed(0)
        arguments = [place(value, "cpu" if i in self.on_host else device) for i, value in enumerate(self.arguments())]
        return self.operator, tuple(arguments), place(self.keywords, device)


def all_cases():
    modules = pkgutil.iter_modules([str(Path(__file__).with_name("cases"))])
    return [case for module in modules for case in importlib.import_module(f"cases.{module.name}").CASES]


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def evaluate(operator, arguments, keywords, gradients=True):
    """A call's results, its arguments afterwards, and their gradients, all on the CPU."""
    results = getattr(torch.ops.fbgemm, operator)(*arguments, **keywords)
    found = {"results": tree_leaves(results), "arguments": tensors(arguments)}
    inputs = [tensor for tensor in tensors(arguments) if tensor.requires_grad]
    if inputs and gradients:
        outputs = [tensor for tensor in tensors(results) if tensor.requires_grad]
        generator = torch.Generator().manual_seed(1)
        seeds = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
        found["gradients"] = list(torch.autograd.grad(outputs, inputs, seeds))
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu().clone(), found)


def evaluate_all(calls):
    def attempt(call):
        try:
            return evaluate(*call)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    return {name: attempt(call) for name, call in calls.items()}


def schemas(names):
    """The arguments and results of those of these operators that are registered."""

    def describe(schema):
        arguments = [(a.name, str(a.type), a.has_default_value(), repr(a.default_value)) for a in schema.arguments]
        return arguments, [str(result.type) for result in schema.returns]

    known = [name for name in names if hasattr(torch.ops.fbgemm, name)]
    return {name: describe(getattr(torch.ops.fbgemm, name).default._schema) for name in known}


if __name__ == "__main__":
    import fbgemm_gpu.quantize

    # Only this import registers those operators. On a GPU it needs Triton.
    with contextlib.suppress(ImportError):
        import fbgemm_gpu.sll
    # FBGEMM's CPU build leaves this library for its users to load.
    for library in Path(fbgemm_gpu.__file__).parent.glob("*embedding_inplace_ops.so"):
        torch.ops.load_library(str(library))
    function, given = torch.load(sys.argv[1])
    torch.save(globals()[function](*given), sys.argv[1])
