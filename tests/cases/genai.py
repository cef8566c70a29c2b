from collections.abc import Callable
from dataclasses import dataclass

import torch
from operators import Case

ops = torch.ops.fbgemm
BF16, FP8, E8M0 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu
M, N, K = 8, 64, 256


@dataclass
class GenAi(Case):
    """FBGEMM has these only in its GenAI build, which `test_genai.py` compares with."""

    #: How far FBGEMM's results may be from ours, by their norm. `None` if it has no right answer on Hopper.
    distance: float | None = 0.0
    #: Keeps the part of the results that FBGEMM defines.
    defined: Callable = lambda results: results


def case(operator, arguments, distance=0.0, label="", **options):
    return GenAi(operator, arguments, label=label, peer=(), distance=distance, same_on_devices=False, **options)


def product(operator, arguments, distance=0.005, **options):
    return case(operator, arguments, distance, **options)


def normal(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def fp8(*shape):
    return normal(*shape, dtype=FP8)


def scales(*shape, dtype=torch.float32):
    return (torch.rand(shape) + 0.5).to(dtype)


def codes(*shape, dtype=torch.int8):
    return torch.randint(256, shape, dtype=torch.uint8).view(dtype)


def powers(*shape):
    return torch.randint(125, 130, shape, dtype=torch.uint8).view(E8M0)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def sizes():
    return torch.tensor([3, 0, 5])


def bound():
    return torch.tensor([2.0])


def rows(width=256):
    """Rows of many sizes, with one of zeros."""
    values = torch.randn(12, width) * torch.logspace(-4, 3, 12)[:, None]
    values[3] = 0
    return values.to(BF16)


def rowwise(*stack):
    return fp8(*stack, M, K), fp8(*stack, N, K), scales(*stack, M), scales(*stack, N)


def listed(*tensors):
    return tuple([part.clone() for part in tensor] for tensor in tensors)


def int4(*stack, x=None):
    return normal(*(stack if x is None else x), M, K), codes(*stack, N, K // 2), *(normal(*stack, 2, N) for _ in "sz")


def by_tables(*stack):
    w, tables = ops.preshuffle_i4(codes(*stack, N, K // 2), scales(*stack, 2, N, dtype=FP8))
    return fp8(M, K), w, scales(M), scales(*stack, N), tables


def picks():
    return normal(5, 1024), ints(4, 0, 4, 2), ints(1, 0, 2, 2), normal(5, 3)


def routed(results):
    """FBGEMM leaves an expert's tokens in any order, and the ends of the lists unwritten."""
    counts, experts, tokens = results
    return [counts, (experts * 1000 + tokens)[: counts[-1]].sort().values]


def counts():
    return torch.tensor([[1, 2, 0, 3], [2, 1, 2, 1]], dtype=torch.int32)


MOE = [
    case("gather_along_first_dim", lambda: (normal(9, 1024), ints(8, 0, 0, 3))),
    case("scatter_add_along_first_dim", lambda: (normal(9, 1024), normal(4, 1024), ints(8, 0, 0, 3)), 0.005),
    case("scatter_add_dense_tokens", lambda: (normal(9, 1024), normal(4, 1024), ints(8, 0, 0, 3), ints(3)), 0.005),
    case(
        "scatter_add_padded_tokens",
        lambda: (normal(2, 8, 1024), ints(1, 2, 0, 3), ints(3, 0, 1, 2, 3, 3, 1, 0), normal(4, 1024)),
        0.005,
    ),
    case("gather_scale_dense_tokens", picks),
    # FBGEMM's schemas of this and of `split_shuffling` do not fit their functions, which `HELPERS` calls instead.
    case("gather_scale_quant_dense_tokens", lambda: (*picks(), bound()), None),
    case("silu_mul", lambda: (normal(5, 1024), normal(5, 1024), ints(4)), 0.001, defined=lambda r: [r[0][:4]]),
    case("silu_mul_quant", lambda: (normal(5, 1024), normal(5, 1024)), 0.01),
    case("index_shuffling", lambda: (torch.randn(50, 16),), defined=routed),
    case("index_shuffling", lambda: (torch.randn(50, 16), 4, 12, ints(30), 4), label="part", defined=routed),
    case("combine_shuffling", lambda: (normal(12, 1024), counts())),
    case(
        "combine_shuffling",
        lambda: (normal(16, 1024), counts(), 1, 3),
        label="part",
        defined=lambda r: [r[0][:5], r[1]],
    ),
    case(
        "combine_shuffling",
        lambda: (normal(16, 1024), counts(), 1, 3, True),
        label="padded",
        defined=lambda r: [r[0][:5], r[1]],
    ),
    case("split_shuffling", lambda: (normal(16, 1024), counts(), 1, 3), None),
]

QUANTIZERS = [
    case("quantize_fp8_per_row", lambda: (rows().view(2, 6, -1),)),
    case("quantize_fp8_per_row", lambda: (rows(), None, bound(), torch.float8_e5m2), label="e5m2"),
    case("quantize_fp8_per_col", lambda: (rows(),)),
    case("quantize_fp8_per_tensor", lambda: (rows(), None, bound())),
    case("quantize_fp8_per_tensor", lambda: (rows(), torch.tensor([5])), label="part"),
    case("get_fp8_per_tensor_scale", lambda: (rows(),)),
    case("quantize_fp8_per_tensor_fixed_scale", lambda: (rows(), scales(1))),
    case("per_tensor_quantize_i8", lambda: (normal(1024) * 200, 3.3)),
    case("per_tensor_dynamic_quantize_i8", lambda: (normal(1024),), 0.01),
    case("silu_mul_quantize_i8", lambda: (normal(M, K), normal(M, K), 0.02), 0.002),
    case("fake_quantize_nvfp4_per_tensor", lambda: (normal(M, K), None, None, bound()), 0.03),
    case("scaled_fp4_quant", lambda: (codes(M, K // 2), normal(M, K), codes(128, K // 16), scales(1)), None),
    case("preshuffle_i4", lambda: (codes(48, 128), normal(2, 48))),
    case("preshuffle_i4", lambda: (codes(48, 128), fp8(2, 48)), label="fp8"),
]

PRODUCTS = [
    product("f8f8bf16", lambda: (fp8(M, K), fp8(N, K), scales(1))),
    product("f8f8bf16_lite", lambda: (fp8(4, K), fp8(N, K), scales(1))),
    product("f8f8bf16_tensorwise", lambda: (fp8(M, K), fp8(N, K), 0.3, False)),
    product("f8f8bf16_cublas", lambda: (fp8(M, K), fp8(N, K), scales(1), scales(1))),
    product("f8f8bf16_rowwise", lambda: (fp8(2, 4, K), *rowwise()[1:], normal(N))),
    product("f8f8bf16_rowwise_out", lambda: (*rowwise(), normal(M, N))),
    product("f8f8bf16_rowwise_batched", lambda: (*rowwise(3), scales(3, N))),
    product("f8f8bf16_rowwise_batched", lambda: (*rowwise(3), None, True, normal(3, M, N)), label="out"),
    product("f8f8bf16_rowwise_grouped", lambda: listed(*rowwise(3))),
    product("f8f8bf16_rowwise_grouped_cat", lambda: listed(*rowwise(3))),
    product("f8f8bf16_rowwise_grouped_dynamic", lambda: (*rowwise(3), sizes())),
    product("f8f8bf16_rowwise_grouped_stacked", lambda: (fp8(M, K), fp8(3, N, K), scales(M), scales(3, N), sizes())),
    product("f8f8bf16_blockwise", lambda: (fp8(M, K), fp8(256, K), scales(1, 2), scales(2, 2))),
    product("f8f8bf16_groupwise", lambda: (fp8(M, K), fp8(256, K), scales(2, M), scales(2, 2))),
    product(
        "f8f8bf16_groupwise_grouped", lambda: (fp8(32, K), fp8(3, 256, K), scales(32, 2), scales(3, 2, 2), 4 * sizes())
    ),
    product("i8i8bf16", lambda: (codes(M, K), codes(N, K), 0.01)),
    product("i8i8bf16_dynamic", lambda: (codes(M, K), codes(N, K), scales(1))),
    product("bf16i4bf16_rowwise", int4),
    product("bf16i4bf16_rowwise_batched", lambda: (*int4(3)[:2], scales(6, N), scales(6, N))),
    product("bf16i4bf16_shuffled", int4),
    # FBGEMM gives each row its first group's scale.
    product("bf16i4bf16_shuffled_batched", lambda: int4(3), None),
    product("bf16i4bf16_shuffled_batched", lambda: (*int4(3)[:2], normal(3, 1, N), normal(3, 1, N)), label="one"),
    # FBGEMM ignores the zero points.
    product("bf16i4bf16_shuffled_grouped", lambda: (*int4(3, x=()), sizes().int()), None),
    product(
        "bf16i4bf16_shuffled_grouped",
        lambda: (*int4(3, x=())[:3], normal(3, 2, N) * 0, sizes().int()),
        label="symmetric",
    ),
    # FBGEMM rounds the weights to FP8.
    product("f8i4bf16_rowwise", lambda: (fp8(M, K), codes(N, K // 2), scales(M), scales(2, N), scales(2, N)), 0.04),
    product("f8i4bf16_shuffled", by_tables),
    product("f8i4bf16_shuffled_grouped", lambda: (*by_tables(3), sizes().int())),
    product("bf16bf16bf16_grouped", lambda: listed(normal(3, M, K), normal(3, N, K))),
    product("bf16bf16bf16_grouped_cat", lambda: listed(normal(3, M, K), normal(3, N, K))),
    product("bf16bf16bf16_grouped_dynamic", lambda: (normal(3, M, K), normal(3, N, K), sizes())),
    product("bf16bf16bf16_grouped_stacked", lambda: (normal(M, K), normal(3, N, K), sizes())),
    product("bf16bf16bf16_grouped_grad", lambda: (normal(M, K), normal(3, K, N).mT, sizes(), None, 8)),
    product("bf16bf16bf16_grouped_wgrad", lambda: (normal(M, 32), normal(M, N), sizes())),
    product(
        "bf16bf16bf16_grouped_wgrad",
        lambda: (normal(M, 32), normal(M, N), sizes(), scales(3, 32, N), True),
        label="adds",
    ),
    product("bf16_fast_gemv", lambda: (normal(2, 1024), normal(32, 1024))),
    product("bf16fp8bf16_fast_gemv", lambda: (normal(2, 1024), fp8(32, 1024), scales())),
    # FBGEMM gives every batch the first one's scales.
    product(
        "fp8fp8bf16_fast_gemv",
        lambda: (fp8(3, 2, 1024), fp8(3, 32, 1024), scales(2).repeat(3, 1), scales(32).repeat(3, 1), True),
    ),
    # FBGEMM has these only for Blackwell.
    product(
        "f8f8bf16_conv",
        lambda: (fp8(2, 3, 4, 5, 16), fp8(8, 2, 3, 3, 16), scales(1), [0, 1, 1], [1, 2, 1], [1, 1, 2]),
        None,
    ),
    product("f4f4bf16", lambda: (codes(M, 64), codes(N, 64), powers(128, 4), powers(128, 4)), None),
    product(
        "f4f4bf16_grouped_stacked",
        lambda: (
            codes(M, 32),
            codes(3, N, 32),
            fp8(256, 4),
            fp8(3, 128, 4),
            sizes(),
            scales(3),
            ints(0, 128, 128, 256),
            False,
        ),
        None,
    ),
    product(
        "f4f4bf16_grouped_mm",
        lambda: (codes(M, 64), codes(N, 64).T, powers(128, 8), powers(128, 8), ints(32, 128)),
        None,
    ),
    product(
        "mx8mx8bf16_grouped_mm",
        lambda: (fp8(M, 128), fp8(2, N, 128).mT, powers(256, 4), powers(2, 512), ints(3, 8)),
        None,
    ),
]


def helper(module, function, arguments, distance=0.0, label="", **keywords):
    return case(f"fbgemm_gpu.experimental.{module}.{function}", arguments, distance, label, keywords=keywords)


def blocks():
    return fp8(M, K), fp8(N, K), scales(1, 2), scales(1, 2), 128, 128, 128


FP8_GEMM, FP4, PREPARE = "gemm.triton_gemm.fp8_gemm", "gemm.triton_gemm.fp4_quantize", "gen_ai.quantize"
#: Python functions, by their full names. Triton's quotients are approximate, which moves some codes by one.
HELPERS = [
    helper("gen_ai.moe", "gather_scale_quant_dense_tokens", lambda: (*picks(), bound()), 0.01, "function"),
    helper("gen_ai.moe", "split_shuffling", lambda: (normal(16, 1024), counts(), 1, 3, False, True), label="part"),
    helper("gen_ai.moe", "split_shuffling", lambda: (normal(16, 1024), counts(), 1, 3, True, True), label="padded"),
    helper(
        "gen_ai.moe",
        "grouped_gemm",
        lambda: (normal(M, K), normal(3 * 128, K), sizes().int()),
        0.005,
        _use_warp_specialization=False,
    ),
    helper(FP8_GEMM, "quantize_fp8_row", lambda: (rows().view(2, 6, -1), bound(), torch.tensor([2, 5])), 0.01),
    helper(FP8_GEMM, "quantize_fp8_row", lambda: (rows(100),), 0.01, "aligned", align_rows_to=16),
    helper(FP8_GEMM, "quantize_fp8_block", lambda: (rows(), 8, 64), 0.01, k_major=False),
    helper(FP8_GEMM, "quantize_fp8_group", lambda: (normal(32, K),), 0.01, m_sizes=4 * sizes()),
    helper(FP8_GEMM, "quantize_fp8_group", lambda: (normal(32, K),), 0.01, "transposed", k_major=False),
    helper(FP8_GEMM, "quantize_fp8_group", lambda: (normal(32, K),), 0.01, "both", m_sizes=4 * sizes(), k_major=False),
    helper(FP8_GEMM, "to_mxfp8", lambda: (rows(),)),
    helper(FP8_GEMM, "dequantize_fp8_row", lambda: (fp8(M, K), scales(M))),
    helper(FP8_GEMM, "dequantize_fp8_block", lambda: (fp8(M, K), scales(2, 4), 4, 64), 0.005),
    helper(FP8_GEMM, "scale_fp8_row", lambda: (normal(M, N), scales(M), scales(N)), 0.005),
    helper(FP8_GEMM, "matmul_fp8_row", lambda: (*rowwise(), scales(N)), 0.005, tma_persistent=False),
    helper(FP8_GEMM, "matmul_fp8_block", blocks, 0.005),
    helper(FP4, "triton_quantize_mx4_unpack", lambda: (normal(128, 128),), None),
    helper(FP4, "mega_fp4_quantize_kernel", lambda: (sizes(), normal(M, 64), scales(3)), None),
    helper(FP4, "mega_fp4_unpack", lambda: (sizes(), codes(M, 36, dtype=torch.uint8)), None),
    helper(FP4, "calculate_group_max", lambda: (normal(M, K), torch.tensor([3, 1, 4])), 1e-6),
    helper(FP4, "fused_single_block_cumsum_and_segmented_arange", lambda: (sizes(), M)),
    helper(PREPARE, "pack_int4", lambda: (codes(M, K) >> 4,)),
    helper(PREPARE, "int4_row_quantize", lambda: (normal(N, 200),)),
    helper(PREPARE, "int4_row_quantize_zp", lambda: (normal(N, 200),), 0.02),
    helper(PREPARE, "quantize_int4_preshuffle", lambda: (normal(2, N, K), 128, "bf16", False)),
    helper(PREPARE, "quantize_int4_preshuffle", lambda: (normal(2, N, K),), 0.1, "fp8"),
    helper(PREPARE, "shuffle_slice", lambda: (codes(N, K // 2), 0, 32, 32, "bf16"), label="rows"),
    helper(PREPARE, "shuffle_slice", lambda: (codes(N, K // 2), 0, 32, 32), label="fp8"),
]

CASES = MOE + QUANTIZERS + PRODUCTS
