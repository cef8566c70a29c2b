import torch

from .attention import rows
from .genai import BF16, FP8, case, normal, ops

SEQUENCES, POSITIONS = 2, 4
PAGES = {"block_tables": [[3, 0], [1, 2]], "page_size": 2}
STRETCH = {"rope_scaling": True, "old_context_len": 4096, "scaling_factor": 8.0, "hi_freq_factor": 16.0}


def positional(operator, named):
    """Lists of numbers become tensors, and the schema gives what is not named."""
    named = {name: torch.tensor(v, dtype=torch.int32) if isinstance(v, list) else v for name, v in named.items()}
    arguments = tuple(named.pop(a.name, a.default_value) for a in getattr(ops, operator).default._schema.arguments)
    assert not named
    return arguments


def empty_cache(form, heads=2, width=128, paged=False, groups=1):
    """The arguments of a cache in "bf16", "int4", "fp8", "fp8-apart" or "fp8-per-head"."""
    shape = (1, SEQUENCES * POSITIONS, heads) if paged else (SEQUENCES, POSITIONS, heads)
    row = {"int4": 4 * groups + width // 2, "fp8": 4 + width}.get(form, width)
    named = {"cache_logical_dtype_int": {"bf16": 0, "int4": 2}.get(form, 1), "num_groups": groups}
    for part in "KV":
        named[f"cache_{part}"] = torch.zeros(
            *shape, row, dtype={"bf16": BF16, "fp8-per-head": FP8}.get(form, torch.uint8)
        )
        if form == "fp8-apart":
            named[f"qparam_{part.lower()}"] = torch.zeros(*shape, 1, dtype=torch.int32)
        if form == "fp8-per-head":
            named[f"qparam_{part.lower()}"] = 0.02 + 0.1 * torch.rand(SEQUENCES, heads)
    return named | (PAGES if paged else {})


def ending_in_extremes(tokens, groups):
    """FBGEMM quantizes an element by the range of those from it on, so it is right only for rows like these."""
    heads = normal(tokens, 2, groups, 128 // groups)
    heads[..., -2], heads[..., -1] = -6, 7
    return heads.flatten(2)


def writer(operator, form, label="", paged=False, groups=1, more=dict, distance=0.002, **options):
    def arguments():
        tokens = 3 if "prefill" in operator else 2
        named = {"XQ": normal(tokens, 4, 128), **{name: ending_in_extremes(tokens, groups) for name in ("XK", "XV")}}
        named |= {"varseq_batch": [0, 0, 1], "varseq_seqpos": [1, 2, 3]} if tokens == 3 else {"seqpos": [3, 1]}
        named |= {} if operator.startswith("nope") else {"theta": 10000.0}
        named |= {"gamma": 0.8, "scale_base": 65536.0, "exponent_offset": 100.0} if "xpos" in operator else {}
        return positional(operator, named | empty_cache(form, paged=paged, groups=groups) | more())

    return case(operator, arguments, distance, label=f"{form}-{label}".rstrip("-"), **options)


def per_head_options(**more):
    return lambda: {"amax_qkv": torch.zeros(SEQUENCES, 8), "k_norm": True, **more}


def without(*places):
    return lambda results: [result for at, result in enumerate(results) if at not in places]


def quantize_per_head(known):
    named = empty_cache("fp8-per-head", heads=1)
    del named["cache_logical_dtype_int"], named["num_groups"]
    named |= {
        "amax": 4 + torch.rand(SEQUENCES, 6),
        "XQKV": normal(3, 6 * 128),
        "XQ_O": torch.zeros(3, 4, 128, dtype=FP8),
    }
    named |= {"varseq_seqpos": [0, 1, 3], "varseq_batch": [0, 0, 1], "is_precalculated_qparam": known, "B": SEQUENCES}
    return positional("quantize_qkv_per_head", named)


def dequantizer(logical, groups=1, apart=False, paged=False):
    operator = "dequantize_int4_cache" if logical == 2 else "dequantize_fp8_cache"

    def arguments():
        shape = (1, SEQUENCES * POSITIONS, 2) if paged else (SEQUENCES, POSITIONS, 2)
        (keys, of_keys), (values, of_values) = (rows(logical, groups, shape, apart=apart) for _ in range(2))
        named = {"cache_K": keys, "cache_V": values, "kv_seqlen": [3, 4], "qparam_k": of_keys, "qparam_v": of_values}
        return positional(operator, named | ({"num_groups": groups} if logical == 2 else PAGES if paged else {}))

    return case(operator, arguments, 0.002, label=f"{groups}{'-apart' * apart}{'-paged' * paged}")


FAR = {"varseq_seqpos": [100_000, 7, 9000], "varseq_cache_seqpos": [0, 3, 2]}
FAR_DECODING = {"seqpos": [100_000, 9000], "cache_seqpos": [2, 0], "batch": [1, 0]}
# With a scale per head, FBGEMM returns memory that it has not written. So it does for padding.
NO_RESULT = {"defined": without(0)}

CASES = [
    writer("rope_qkv_varseq_prefill", "bf16", more=lambda: FAR | STRETCH | {"write_k_back": True}),
    writer("rope_qkv_varseq_prefill", "fp8", paged=True, more=lambda: {"k_norm": True, "write_k_back": True}),
    writer("rope_qkv_varseq_prefill", "int4"),
    writer(
        "rope_qkv_varseq_prefill",
        "fp8-per-head",
        more=per_head_options(kv_quant_scale_precomputed=torch.tensor([False, False, True])),
        **NO_RESULT,
    ),
    writer("rope_qkv_decoding", "fp8-apart", paged=True),
    writer("rope_qkv_decoding", "bf16", more=lambda: FAR_DECODING | STRETCH),
    writer("rope_qkv_decoding", "bf16", "queries", more=lambda: {"XK": None, "XV": None, "update_kv": False}),
    writer("rope_qkv_decoding", "bf16", "padded", more=lambda: {"actual_batch_size": torch.tensor([1])}, **NO_RESULT),
    writer("nope_qkv_varseq_prefill", "int4", paged=True, distance=0),
    writer("nope_qkv_varseq_prefill", "fp8", distance=0),
    writer("nope_qkv_varseq_prefill", "bf16", more=lambda: {"varseq_seqpos": [1, -1, 3]}, distance=0, **NO_RESULT),
    writer("nope_qkv_decoding", "fp8-per-head", more=per_head_options(), **NO_RESULT),
    writer("nope_qkv_decoding", "int4", groups=4, distance=0),
    writer("nope_qkv_decoding", "bf16", paged=True, distance=0),
    writer("xpos_qkv_varseq_prefill", "bf16", more=lambda: FAR | STRETCH),
    writer("xpos_qkv_varseq_prefill", "fp8-apart"),
    writer("xpos_qkv_decoding", "int4", paged=True),
    case("quantize_qkv_per_head", lambda: quantize_per_head(torch.tensor([False, False, True]))),
    case("quantize_qkv_per_head", lambda: quantize_per_head(None), label="queries"),
    dequantizer(2),
    dequantizer(2, groups=4),
    dequantizer(1),
    dequantizer(1, apart=True, paged=True),
]
