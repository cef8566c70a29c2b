"""The Python interfaces of attention over ragged sequences. The crate's tests cover the kernels' masks and shapes."""

import runpy
import sys
from pathlib import Path

import fbgemm_gpu
import pytest
import torch
from fbgemm_gpu.experimental import hstu
from torch.nn.functional import silu

LENGTHS = [5, 0, 19, 8]
CAUSAL = (-1, 0)


def offsets_of(lengths, device):
    return torch.tensor([0, *lengths], device=device).cumsum(0).int()


def draw(*shape, device, dtype=torch.float32):
    return torch.randn(*shape, device=device).to(dtype).requires_grad_()


def batch(device, dtype=torch.float32, lengths=LENGTHS, dim=8):
    return [draw(sum(lengths), 2, dim, device=device, dtype=dtype) for _ in range(3)], offsets_of(lengths, device)


def causal(b, i, j):
    return j <= i


def reference(q, k, v, bias=None, *, weigh, sees=causal, lengths=LENGTHS, queries=None):
    """`weigh` takes a sequence's scores before alpha, and where they are visible."""
    outputs = []
    for b, (own_q, own_k, own_v) in enumerate(
        zip(q.split(queries or lengths), k.split(lengths), v.split(lengths), strict=True)
    ):
        n, first = len(own_k), len(own_k) - len(own_q)
        scores = torch.einsum("ihd,jhd->hij", own_q, own_k) + (0 if bias is None else bias[b, :, first:n, :n])
        visible = sees(b, torch.arange(first, n, device=q.device)[:, None], torch.arange(n, device=q.device))
        outputs.append(torch.einsum("hij,jhd->ihd", weigh(scores, visible), own_v))
    return torch.cat(outputs)


def hstu_weights(alpha, divisor):
    return lambda scores, visible: silu(alpha * scores) * visible / divisor


def softmax_weights(scale):
    return lambda scores, visible: (scale * scores).masked_fill(~visible, -torch.inf).softmax(-1)


def with_gradients(function, inputs):
    output = function(*inputs)
    seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return output, *torch.autograd.grad(output, inputs, seed.to(output))


def assert_agree(ours, plain, inputs):
    """Weights and results are each rounded once, so the error's norm stays below one unit of the type."""
    expected = with_gradients(plain, [tensor.detach().double().requires_grad_() for tensor in inputs])
    found = with_gradients(ours, inputs)
    unit = max(torch.finfo(found[0].dtype).eps, 2**-19)
    for got, due in zip(found, expected, strict=True):
        assert got.shape == due.shape
        assert (got.double() - due).norm() <= unit * due.norm()


def varlen(offsets, longest=20, **options):
    def call(q, k, v, rab=None):
        lengths = (offsets, offsets, None, None, longest, longest, -1)
        settings = {"window_size": CAUSAL, "alpha": 0.25, "rab": rab, "has_drab": rab is not None} | options
        return hstu.hstu_attn_varlen_func(q, k, v, *lengths, **settings)

    return call


def plain_hstu(**options):
    return lambda *inputs: reference(*inputs, **{"weigh": hstu_weights(0.25, 20)} | options)


def test_fbgemms_function_takes_contexts_targets_and_a_bias(device):
    inputs, offsets = batch(device)
    contexts, targets = [1, 0, 3, 2], [2, 0, 5, 0]

    def sees(b, i, j):
        history = LENGTHS[b] - targets[b]
        in_group = (j <= i) & ((i - history) // 2 == (j - history) // 2)
        return torch.where(j < history, (j <= i) | (i < contexts[b]), in_group)

    counts = {"num_contexts": offsets.new_tensor(contexts), "num_targets": offsets.new_tensor(targets)}
    ours = varlen(offsets, target_group_size=2, **counts)
    assert_agree(ours, plain_hstu(sees=sees), [*inputs, draw(4, 1, 20, 20, device=device)])


@pytest.mark.parametrize("biased", [False, True])
def test_the_packed_function_agrees(device, biased):
    offsets = offsets_of(LENGTHS, device)

    def ours(qkv, rab=None):
        lengths = (offsets, offsets, None, None, 19, 19, 20)
        return hstu.hstu_attn_qkvpacked_func(qkv, *lengths, window_size=CAUSAL, alpha=0.25, rab=rab, has_drab=biased)

    inputs = [draw(32, 3, 2, 8, device=device), *[draw(4, 2, 19, 19, device=device)] * biased]
    assert_agree(ours, lambda qkv, *rab: plain_hstu()(*qkv.unbind(1), *rab), inputs)


@pytest.mark.parametrize("learned", [False, True])
def test_hstu_mha_takes_its_masks_and_scales(device, learned):
    inputs, offsets = batch(device)
    targets = [1, 0, 4, 2]
    scales = torch.rand(32, device=device).requires_grad_(learned)

    def sees(b, i, j):
        last = LENGTHS[b] - targets[b] - 1
        p, r = (i - 1).clamp(0, max(last, 0)), (j - 1).clamp(0, max(last, 0))
        return ((i == j) | (p > r)) & ((p - r <= 3) | (p >= last - 2)) | (p == 0) & (r < last)

    def ours(q, k, v, scales=scales):
        return hstu.hstu_mha(
            20, 0.25, q, k, v, offsets.long(), True, 0.0, True, offsets.new_tensor(targets), scales, 3, 2, 2
        )

    def plain(q, k, v, scales=scales):
        return reference(q, k, v, weigh=hstu_weights(0.25, 1), sees=sees) * scales[:, None, None]

    assert_agree(ours, plain, inputs + [scales] * learned)


@pytest.mark.parametrize("other", [8.0, 0.0])
def test_learned_scales_stay_in_the_range_of_fp16(device, other):
    inputs, offsets = batch(device, torch.float16)
    scales = torch.full((32, 1), 8.0, device=device)
    scales[1::2] = other

    def ours(q, k, v, scales):
        return hstu.hstu_mha(16384, 0.25, q, k, v, offsets, attn_scale=scales)

    def plain(q, k, v, scales):
        return reference(q, k, v, weigh=hstu_weights(0.25, 1)) * scales.view(-1, 1, 1)

    fixed = ours(*inputs, scales)
    assert_agree(ours, plain, [*inputs, scales.requires_grad_()])
    assert torch.equal(ours(*inputs, scales), fixed)


def test_one_learned_scale_is_that_of_every_token(device):
    """Its gradient is a sum whose terms cancel, so the terms' sizes bound its error, and not its own size."""
    inputs, offsets = batch(device, torch.float16)

    def results(shape):
        scales = torch.full(shape, 8.0, device=device, requires_grad=True)
        return with_gradients(
            lambda q, k, v, scales: hstu.hstu_mha(16384, 0.25, q, k, v, offsets, attn_scale=scales), [*inputs, scales]
        )

    *found, total = results(())
    *expected, terms = results((32, 1))
    assert all(map(torch.equal, found, expected))
    assert total.shape == ()
    assert (total - terms.double().sum()).abs() <= len(terms) * torch.finfo(torch.float32).eps * terms.abs().sum()


def test_delta_hstu_mha_gives_the_last_rows(device):
    (q, k, v), offsets = batch(device, lengths=[5, 9])
    mask = {"num_targets": offsets.new_tensor([1, 2]), "max_attn_len": 3, "contextual_seq_len": 2}
    last = [2, 3, 4, 11, 12, 13]
    whole = hstu.hstu_mha(20, 0.25, q, k, v, offsets, **mask)
    torch.testing.assert_close(hstu.delta_hstu_mha(20, 0.25, q[last], k, v, offsets, **mask), whole[last])


def test_softmax_attention_has_gradients_through_its_log_sums(device):
    inputs, offsets = batch(device)

    def ours(q, k, v):
        output, lse = hstu.ragged_attention(q, k, v, offsets, causal=True, divisor=3, return_lse=True)
        return 3 * output * lse.exp().T[:, :, None]

    assert_agree(ours, plain_hstu(weigh=lambda scores, visible: (scores * 8**-0.5).exp() * visible), inputs)


@pytest.mark.parametrize("tied", [False, True])
def test_one_query_pools_each_history(device, tied):
    offsets = offsets_of(LENGTHS, device)

    def plain(q, k, v=None):
        rows = [tensor[:, None] for tensor in (q, k, k if tied else v)]
        return reference(*rows, weigh=softmax_weights(1.0), sees=lambda b, i, j: j >= 0, queries=[1] * 4)[:, 0]

    inputs = [draw(4, 8, device=device), draw(32, 8, device=device), *[draw(32, 3, device=device)] * (not tied)]
    assert_agree(
        lambda q, k, v=None: hstu.single_query_attention(q, k, k if tied else v, offsets, scale=1.0), plain, inputs
    )


def test_the_backward_operator_fills_slices_of_one_matrix(device):
    inputs, offsets = batch(device)
    grad = torch.randn(32, 2, 8, device=device)
    expected = torch.autograd.grad(varlen(offsets)(*inputs), inputs, grad)
    q, k, v = (tensor.detach() for tensor in inputs)

    def backward(*destinations):
        lengths = (offsets, offsets, None, None, 20, 20, -1)
        return torch.ops.fbgemm.hstu_varlen_bwd_80(grad, q, k, v, *lengths, *destinations, None, None, 1, *CAUSAL, 0.25)

    for axis in (1, 2):
        slices = torch.stack([torch.ones_like(q)] * 4, axis).unbind(axis)
        *found, drab = backward(*slices[1:])
        assert drab is None and all(got is given for got, given in zip(found, slices[1:], strict=True))
        torch.testing.assert_close(slices, (torch.ones_like(q), *expected), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="`dq` overlaps `dv`"):
        backward(slices[0], slices[1], slices[0])


def test_pages_give_what_plain_keys_give(device):
    (q, k, v), offsets = batch(device, lengths=[7])
    cache = torch.stack([k[:6].view(2, 3, 2, 8), v[:6].view(2, 3, 2, 8)], 1).flip(0).detach()
    ints = offsets.new_tensor
    paging = {"kv_cache": cache, "page_offsets": ints([0, 2]), "page_ids": ints([1, 0]), "last_page_lens": ints([3])}
    lengths = (ints([0, 2]), offsets, None, None, 2, 7, 20, None, ints([1]))
    found = hstu.hstu_attn_varlen_func(q[5:], k[5:], v[5:], *lengths, 1, CAUSAL, 0.25, **paging)
    torch.testing.assert_close(found, varlen(offsets)(q, k, v)[5:])
    with pytest.raises(RuntimeError, match="pages have no backward pass"):
        found.sum().backward()


def test_autocast_chooses_the_type(device):
    inputs, offsets = batch(device, dim=64)
    with torch.autocast(device, torch.bfloat16):
        found = with_gradients(varlen(offsets), inputs)
        query = torch.nn.functional.linear(inputs[0][:4], torch.eye(64, device=device))
        assert hstu.single_query_attention(query, inputs[1], inputs[1], offsets).dtype == torch.float32
    expected = with_gradients(varlen(offsets), [tensor.bfloat16() for tensor in inputs])
    torch.testing.assert_close(found, (expected[0], *(gradient.float() for gradient in expected[1:])), rtol=0, atol=0)


class Everything(torch.nn.Module):
    def forward(self, qkv, offsets):
        q, k, v = qkv.unbind(1)
        lengths = (offsets, offsets, None, None, q.shape[0], q.shape[0], -1)
        first = hstu.hstu_attn_qkvpacked_func(qkv, *lengths, window_size=CAUSAL)
        second = (
            hstu.hstu_mha(20, 0.25, q, k, first, offsets) + torch.ops.fbgemm.hstu_varlen_fwd_90(q, k, v, *lengths)[0]
        )
        third = hstu.ragged_attention(q, k, second, offsets, causal=True)
        return hstu.single_query_attention(q[:4], third, third, offsets)


def test_compiled_and_exported_programs_take_other_lengths(device):
    model = Everything()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    example = (torch.randn(32, 3, 2, 8, device=device), offsets_of(LENGTHS, device))
    exported = torch.export.export(model, example, dynamic_shapes=({0: torch.export.Dim("tokens", min=5)}, None))
    for lengths in (LENGTHS, [1, 2, 30, 4]):
        qkv, offsets = draw(sum(lengths), 3, 2, 8, device=device), offsets_of(lengths, device)
        expected = with_gradients(lambda qkv: model(qkv, offsets), [qkv])  # noqa: B023
        for program in (compiled, exported.module()):
            found = with_gradients(lambda qkv: program(qkv, offsets), [qkv])  # noqa: B023
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


class ScaledByTheLongest(torch.nn.Module):
    def forward(self, qkv, offsets):
        longest = offsets.diff().max().item()
        lengths = (offsets, offsets, None, None, longest, longest, longest)
        q, k, v = qkv.unbind(1)
        first = hstu.hstu_attn_qkvpacked_func(qkv, *lengths)
        second = hstu.hstu_attn_varlen_func(q, k, first, *lengths)
        return torch.ops.fbgemm.hstu_varlen_fwd_80(q, second, v, *lengths)[0]


def test_a_traced_program_may_read_its_divisor_from_a_tensor():
    model = ScaledByTheLongest()
    qkv = torch.randn(32, 3, 2, 8)
    exported = torch.export.export(model, (qkv, offsets_of(LENGTHS, "cpu")))
    offsets = offsets_of([8] * 4, "cpu")
    for program in (exported.module(), torch.compile(model, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(program(qkv, offsets), model(qkv, offsets))


def test_autocast_breaks_no_compiled_graph(device):
    (q, k, v), offsets = batch(device)

    def model(q, k, v):
        encoded = hstu.hstu_mha(20, 0.25, q, k, v, offsets)
        return hstu.single_query_attention(q[:4], encoded, encoded, offsets)

    with torch.autocast(device, torch.bfloat16):
        found = torch.compile(model, fullgraph=True, backend="aot_eager")(q, k, v)
        expected = model(q, k, v)
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found, expected)


def test_a_cuda_graph_follows_new_offsets(gpu):
    inputs, offsets = batch(gpu, torch.bfloat16, [200, 56, 100], dim=64)
    grad = torch.randn_like(inputs[0])

    def step():
        output = varlen(offsets)(*inputs)
        return output.detach(), *torch.autograd.grad(output, inputs, grad)

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    offsets.copy_(offsets_of([0, 290, 9], gpu))
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)
    assert all(result[:299].any() and not result[299:].any() for result in captured)


@pytest.mark.parametrize("softmax", [False, True])
def test_long_and_ragged_sequences(gpu, softmax):
    lengths = [3000, 1, 0, 1025, *range(0, 400, 3)]
    inputs, offsets = batch(gpu, torch.bfloat16, lengths, dim=128)
    ours = (lambda *qkv: hstu.ragged_attention(*qkv, offsets, causal=True)) if softmax else varlen(offsets)
    weigh = softmax_weights(128**-0.5) if softmax else hstu_weights(0.25, 20)
    assert_agree(ours, plain_hstu(weigh=weigh, lengths=lengths), inputs)


def test_errors_use_the_callers_names(any_device, strict):
    device = "cpu" if any_device == "emulator" else any_device
    (q, k, v), offsets = batch(device)
    with pytest.raises(RuntimeError, match=r"hstu_mha: `seq_offsets\[4\]` must be at most 31, but is 32"):
        hstu.hstu_mha(20, 1.0, q[1:], k[1:], v[1:], offsets)
    with pytest.raises(RuntimeError, match="hstu_attn_varlen_func: `quant_mode` must be -1, since FP8 is left out"):
        varlen(offsets, quant_mode=0)(q, k, v)
    with pytest.raises(RuntimeError, match="`kv_cache` must be given with `page_ids`"):
        varlen(offsets, page_ids=offsets)(q, k, v)
    with pytest.raises(ValueError, match="hstu_mha: `contextual_seq_len` must be 0 unless the mask is causal"):
        hstu.hstu_mha(20, 1.0, q, k, v, offsets, causal=False, contextual_seq_len=2)
    with pytest.raises(RuntimeError, match=r"`q` must be 3-dimensional, but is of shape \[4, 8\]"):
        hstu.single_query_attention(q[:4, 0], k, v, offsets)


def test_autograd_refuses_changed_offsets_and_second_derivatives():
    inputs, offsets = batch("cpu")
    output = varlen(offsets)(*inputs).sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(output, inputs, create_graph=True)[0].sum().backward()
    offsets[1] = 4
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()


def test_the_packed_function_refuses_second_derivatives():
    qkv = draw(32, 3, 2, 8, device="cpu")
    offsets = offsets_of(LENGTHS, "cpu")
    output = hstu.hstu_attn_qkvpacked_func(qkv, offsets, offsets, None, None, 20, 20).sum()
    (gradient,) = torch.autograd.grad(output, qkv, create_graph=True)
    assert torch.equal(gradient, torch.autograd.grad(output, qkv, retain_graph=True)[0])
    with pytest.raises(RuntimeError, match="no second derivative"):
        (output + gradient.square().sum()).backward()


def test_the_name_hstu_is_ours_only_if_no_package_has_it(monkeypatch, tmp_path):
    def fresh_import():
        try:
            return __import__("hstu.hstu_ops_gpu")
        finally:
            del sys.modules["hstu"], sys.modules["hstu.hstu_ops_gpu"]

    monkeypatch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if "_Alias" not in repr(finder)])
    guard = runpy.run_path(str(Path(fbgemm_gpu.__file__).parents[1] / "_fbgemm_rs_guard.py"))
    assert guard["_Alias"] in sys.meta_path
    assert fresh_import().hstu_attn_varlen_func is hstu.hstu_attn_varlen_func
    (tmp_path / "hstu").mkdir()
    (tmp_path / "hstu/__init__.py").write_text("theirs = True")
    (tmp_path / "hstu/hstu_ops_gpu.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert fresh_import().theirs
