import torch

from .genai import FP8, case, codes, ints, normal

POSITIONS = (0, 16, 299)


def headers(*shape, scale, shift):
    pairs = torch.stack([scale * (0.5 + torch.rand(shape)), shift + 0.3 * torch.rand(shape)], dim=-1)
    return pairs.half().view(torch.uint8).flatten(-2)


def rows(logical, groups=1, shape=(3, 300, 1), width=128, apart=False):
    """Keys or values in BF16 (0), FP8 (1) or INT4 (2), and their headers."""
    if logical == 0:
        return normal(*shape, width), None
    if logical == 1:
        front = headers(*shape, 1, scale=0.01, shift=0)
        back = (100 * torch.randn(*shape, width)).clamp(-448, 448).to(FP8).view(torch.uint8)
    else:
        front, back = headers(*shape, groups, scale=0.25, shift=-2), codes(*shape, width // 2, dtype=torch.uint8)
    return (back, front.view(torch.int32)) if apart else (torch.cat([front, back], dim=-1), None)


def attention(logical, groups=1, heads=8, apart=False, scale=128**-0.5):
    (keys, key_headers), (values, value_headers) = (rows(logical, groups, apart=apart) for _ in range(2))
    return (normal(3, 1, heads, 128), keys, values, ints(*POSITIONS), scale), (key_headers, value_headers)


# FBGEMM's kernels without tensor cores flatten the highest weights, so they are compared where all are equal.
def splitk(logical, groups=1, heads=8, tensor_cores=True):
    def arguments():
        return *attention(logical, groups, heads, scale=128**-0.5 * tensor_cores)[0], 4, groups, tensor_cores, logical

    label = f"{logical}-{groups}-{heads}-{tensor_cores}"
    return case("gqa_attn_splitk", arguments, 0.01, label, defined=lambda results: results[:1])


def mqa(logical, groups=1, apart=False, scale=0.0):
    def arguments():
        common, scales = attention(logical, groups, apart=apart, scale=scale)
        return *common, groups, logical, *scales

    return case("mqa_attn", arguments, None if scale else 0.01, f"{logical}-{groups}-{apart}")


def paged():
    keys, values = (rows(2, shape=(1, 96, 2), width=64)[0] for _ in range(2))
    return normal(2, 1, 6, 64), keys, values, ints(40, -1), 0.125


CASES = [
    case("mqa_attn", paged, None, "paged", keywords={"block_tables": ints(2, 0, 1, 1).view(2, 2), "page_size": 32}),
    splitk(0),
    splitk(0, heads=20),
    splitk(1),
    splitk(2),
    splitk(2, groups=4),
    splitk(0, tensor_cores=False),
    splitk(2, tensor_cores=False),
    mqa(0),
    mqa(1),
    mqa(1, apart=True, scale=0.1),
    mqa(2),
    mqa(2, groups=4),
    mqa(2, groups=8),
]
