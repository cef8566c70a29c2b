"""The GenAI operators, which need a GPU and FBGEMM's distribution `fbgemm-gpu-genai`."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from .call import Call, operator


def start(device: str) -> Callable[..., Tensor]:
    """Registers the operators, and returns a maker of random tensors of a type and shape."""
    import_module("fbgemm_gpu.experimental.gen_ai")
    return lambda dtype, *shape: torch.randn(shape, dtype=torch.bfloat16, device=device).to(dtype)


def gemm(device: str) -> Iterator[Call]:
    normal, fp8, bf16, fp32 = start(device), torch.float8_e4m3fn, torch.bfloat16, torch.float32
    yield operator("quantize_fp8_per_row", normal(bf16, 16384, 8192))
    for m in (16, 128, 2048, 8192):
        n, k = 16384 if m <= 128 else 8192, 8192
        operands = normal(fp8, m, k), normal(fp8, n, k), normal(fp32, m), normal(fp32, n)
        yield operator("f8f8bf16_rowwise", *operands, label=f"m{m}")
        if m in (16, 2048):
            codes = torch.empty(n, k // 2, dtype=torch.int8, device=device).random_(-128, 128)
            groups = [normal(bf16, k // 128, n) / 16 for _ in ("scales", "zeros")]
            yield operator("bf16i4bf16_rowwise", normal(bf16, m, k), codes, *groups, label=f"m{m}")
    tokens = torch.tensor([0, 64, 1000, 300, 24, 512, 1900, 296], device=device).repeat(2)
    operands = normal(fp8, 8192, 5120), normal(fp8, 16, 4096, 5120), normal(fp32, 8192), normal(fp32, 16, 4096)
    yield operator("f8f8bf16_rowwise_grouped_stacked", *operands, tokens)


def stored(rows: Tensor, logical: int) -> Tensor:
    """A cache's rows in BF16 (0), FP8 (1) or INT4 (2). Quantized rows start with a scale and a shift."""
    if logical == 0:
        return rows
    if logical == 1:
        header, codes = (1.0, 0.0), rows.to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        nibbles = (2 * rows + 8).round().clamp(0, 15).to(torch.uint8)
        header, codes = (0.5, -4.0), nibbles[..., ::2] + 16 * nibbles[..., 1::2]
    front = rows.new_tensor(header, dtype=torch.float16).view(torch.uint8)
    return torch.cat([front.expand(*rows.shape[:-1], 4), codes], dim=-1)


def attention(device: str) -> Iterator[Call]:
    normal = start(device)
    for batch, length, splits in [(64, 8192, 8), (4, 16384, 64)]:
        query, keys, values = (normal(torch.bfloat16, batch, *shape, 128) for shape in [(1, 8), *[(length, 1)] * 2])
        last = torch.full((batch,), length - 1, dtype=torch.int32, device=device)
        for name, logical in [("", 0), ("-fp8", 1), ("-int4", 2)]:
            arguments = query, stored(keys, logical), stored(values, logical), last, 128**-0.5, splits, 1, True, logical
            call = operator("gqa_attn_splitk", *arguments, label=f"b{batch}{name}")
            yield call._replace(result=torch.ops.fbgemm.gqa_attn_splitk(*arguments)[0])
        yield in_torch(query, keys, values)


def in_torch(*tensors: Tensor) -> Call:
    """PyTorch's own attention, which is the same beside either package."""
    query, keys, values = (tensor.transpose(1, 2) for tensor in tensors)
    attend = torch.nn.functional.scaled_dot_product_attention
    return Call(f"torch-b{len(query)}", lambda _: attend(query, keys, values, enable_gqa=True))


def kv_cache(device: str) -> Iterator[Call]:
    """64 sequences of 2048 positions, with 32 query heads and 8 key heads of 128 elements."""
    normal, numbers = start(device), torch.arange(16384, dtype=torch.int32, device=device)
    for logical, name in enumerate(["bf16", "fp8", "int4"]):
        cache = [stored(normal(torch.bfloat16, 64, 2048, 8, 128), logical) for _ in ("keys", "values")]
        if logical > 0:
            yield operator(f"dequantize_{name}_cache", *cache, torch.full_like(numbers[:64], 2048))
        for kind, positions in [("decoding", [numbers[:64]]), ("varseq_prefill", [numbers // 2048, numbers % 2048])]:
            heads = [normal(torch.bfloat16, len(positions[0]), count, 128) for count in (32, 8, 8)]
            yield operator(
                f"rope_qkv_{kind}", *heads, *cache, *positions, 1e4, label=name, cache_logical_dtype_int=logical
            )


def other_products(device: str) -> Iterator[Call]:
    """The other formats, at 8192 features and a depth of 8192."""
    normal, fp8, bf16, fp32 = start(device), torch.float8_e4m3fn, torch.bfloat16, torch.float32
    codes = partial(torch.randint, -128, 128, dtype=torch.int8, device=device)
    w, packed, groups = normal(fp8, 8192, 8192), codes((8192, 4096)), [normal(bf16, 64, 8192) / 16 for _ in range(2)]
    tables = torch.ops.fbgemm.preshuffle_i4(packed, normal(fp8, 64, 8192))
    for m in (16, 128, 2048):
        x, of_rows, product = normal(fp8, m, 8192), normal(fp32, m), partial(operator, label=f"m{m}")
        yield product("f8f8bf16_blockwise", x, w, normal(fp32, -(-m // 128), 64), normal(fp32, 64, 64))
        yield product("f8f8bf16_groupwise", x, w, normal(fp32, 64, m), normal(fp32, 64, 64))
        yield product("f8f8bf16_rowwise", x, w, of_rows, normal(fp32, 8192))
        yield product("f8f8bf16_rowwise", x, w, of_rows, normal(fp32, 8192), None, False, label=f"promoted-m{m}")
        yield product("f8f8bf16_tensorwise", x, w, 0.5)
        yield product("i8i8bf16", codes((m, 8192)), codes((8192, 8192)), 0.5)
        yield product("bf16i4bf16_rowwise", normal(bf16, m, 8192), packed, *groups)
        yield product("bf16i4bf16_shuffled", normal(bf16, m, 8192), packed, *groups)
        # FBGEMM rounds these weights to E4M3, which changes each by up to one part in 16.
        yield product("f8i4bf16_rowwise", x, packed, of_rows, *groups)._replace(tolerance=1 / 16)
        yield product("f8i4bf16_shuffled", x, tables[0], of_rows, normal(fp32, 8192), tables[1])


def moe(device: str) -> Iterator[Call]:
    normal = start(device)
    for tokens in (128, 16384):
        rows, sums = normal(torch.bfloat16, tokens, 5120), normal(torch.bfloat16, tokens, 5120)
        picks = torch.randint(tokens, (tokens,), dtype=torch.int32, device=device)
        yield operator("gather_along_first_dim", rows, picks, label=str(tokens))
        scatter = operator("scatter_add_along_first_dim", sums, rows, picks, label=str(tokens))
        scatter.run(0)
        yield scatter._replace(result=sums.clone())
