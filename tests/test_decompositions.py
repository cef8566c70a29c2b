"""Some operators have a native kernel for plain calls, and a decomposition in Python for tracing. The two agree."""

import fbgemm_gpu  # noqa: F401
import operators
import pytest
import torch
from conftest import needs_script
from operators import evaluate
from torch import tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

ops = torch.ops.fbgemm
CASES = [
    case
    for case in operators.all_cases()
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"fbgemm::{case.operator}", "Python")
]


class Record(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names.add(function.name())
        return function(*arguments, **keywords or {})


def as_bytes(found):
    return tree_map_only(
        torch.Tensor, lambda own: (str(own.dtype), own.shape, own.flatten().view(torch.uint8).tolist()), found
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_native_kernel_equals_the_decomposition(case, device):
    if case.needs_gpu and device == "cpu":
        pytest.skip("the operator needs a GPU")
    call = case.call(device)
    with Record() as record:
        decomposed = evaluate(*call)
    assert f"fbgemm::{case.operator}" not in record.names
    assert as_bytes(evaluate(*case.call(device))) == as_bytes(decomposed)
    # As in a C++ program, no kernel in Python comes first here.
    with torch.inference_mode():
        assert as_bytes(evaluate(*case.call(device), False)["results"]) == as_bytes(decomposed["results"])


ARITHMETIC = {
    "jagged_dense_elementwise_add": [1],
    "jagged_dense_elementwise_add_jagged_output": [3],
    "jagged_dense_dense_elementwise_add_jagged_output": [3, 3],
    "jagged_dense_elementwise_mul": [3],
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "types", [(torch.half, torch.float), (torch.float, torch.bfloat16), (torch.half, torch.bfloat16)]
)
@pytest.mark.parametrize("name", ARITHMETIC)
def test_gradients_pass_through_promotion_and_broadcasting(name, types, compiled, device):
    offsets = [tensor([0, 2, 2, 5], device=device)]
    values = torch.randn(5, 4, device=device).to(types[0]).requires_grad_()
    padded = [torch.randn(segments, 3, 4, device=device).to(types[1]).requires_grad_() for segments in ARITHMETIC[name]]

    def direct(values, *padded):
        return tree_leaves(getattr(ops, name)(values, offsets, *padded))[0]

    def by_hand(values, *padded):
        return direct(values.float(), *(own.float().expand(3, 3, 4) for own in padded))

    def with_gradients(function):
        output = function(values, *padded)
        return output, torch.autograd.grad(output.square().sum(), [values, *padded])

    torch.compiler.reset()
    function = torch.compile(direct, backend="aot_eager", fullgraph=True) if compiled else direct
    assert_close(with_gradients(function), with_gradients(by_hand), rtol=0, atol=0)


class Model(torch.nn.Module):
    def forward(self, dense, offsets, rows):
        values, same = ops.dense_to_jagged(dense, [offsets], rows.size(0))
        values = ops.jagged_dense_elementwise_mul(values + rows, same, dense)[0]
        weights = ops.jagged_softmax(values, offsets, dense.size(1))[0]
        pooled = ops.jagged_dense_elementwise_add(weights, [offsets], dense).square().sum(1)
        constant = pooled.detach()
        merged = ops.merge_pooled_embeddings([constant, constant.half()], pooled.size(0), pooled.device, 1)
        return ops.all_to_one_device([pooled], pooled.device)[0], ops.sum_reduce_to_one([merged, merged], pooled.device)


def exported(model, inputs):
    dynamic = {0: torch.export.Dim.DYNAMIC}
    return torch.export.export(model, inputs, dynamic_shapes=[dynamic] * 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda model, inputs: torch.jit.script(model), id="script", marks=needs_script),
        pytest.param(
            lambda model, _: torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True), id="compile"
        ),
        pytest.param(lambda model, inputs: exported(model, inputs).module(), id="export"),
        pytest.param(lambda model, inputs: exported(model, inputs).run_decompositions().module(), id="decomposed"),
    ],
)
def test_a_graph_gives_the_results_and_gradients_of_eager_calls(convert, device):
    def inputs(*offsets):
        dense = torch.randn(len(offsets) - 1, 6, 8, device=device, requires_grad=True)
        return dense, tensor(offsets, device=device), torch.randn(offsets[-1], 8, device=device)

    def with_gradient(model, own):
        outputs = model(*own)
        return outputs, torch.autograd.grad(outputs[0].sum(), own[0])

    converted = convert(Model(), inputs(0, 2, 2, 7))
    other = inputs(0, 1, 4, 4, 9, 11)
    assert_close(with_gradient(converted, other), with_gradient(Model(), other))


def test_meta_tensors_get_shapes_and_gradients():
    dense = torch.empty(3, 6, 8, device="meta", requires_grad=True)
    pooled, summed = Model()(dense, torch.empty(4, dtype=torch.long, device="meta"), torch.empty(7, 8, device="meta"))
    assert (summed.shape, summed.dtype) == ((3, 16), torch.float32)
    assert torch.autograd.grad(pooled.sum(), dense)[0].shape == dense.shape
