import torch
from operators import Case

ops = torch.ops.fbgemm
CPU, CUDA, BOTH = ("cpu",), ("cuda",), ("cpu", "cuda")
HALF, BF16 = torch.float16, torch.bfloat16


def rows(dtype=torch.float32, width=48, count=19):
    """Rows of many sizes, with a constant one."""
    values = torch.randn(count, width) * torch.logspace(-3, 3, count)[:, None]
    values[count // 2] = 1.5
    return values.to(dtype)


def int8(width=48):
    return ops.FloatToFused8BitRowwiseQuantized(rows(width=width))


def nbit(bits):
    return ops.FloatToFusedNBitRowwiseQuantizedSBHalf(rows(), bits)


def padded(*widths, count=3):
    return torch.cat([ops.FloatToPaddedFP8RowwiseQuantized(rows(width=w, count=count), True, 16) for w in widths], 1)


def every_byte():
    return torch.arange(256, dtype=torch.uint8).view(8, 32)


def case(operator, arguments, peer=BOTH, label="", **options):
    return Case(operator, arguments, label=str(label), peer=peer, **options)


CASES = [
    # The two devices add different numbers to a row's range.
    case("FloatToFused8BitRowwiseQuantized", lambda: (rows(),), same_on_devices=False),
    case(
        "FloatToFused8BitRowwiseQuantized",
        lambda: (rows(width=1000, count=30).view(2, 15, -1),),
        label="wide",
        same_on_devices=False,
    ),
    case("FloatToFused8BitRowwiseQuantized", lambda: (rows(width=7),), CPU, "odd", same_on_devices=False),
    case("HalfToFused8BitRowwiseQuantized", lambda: (rows(HALF),), same_on_devices=False),
    case("FloatOrHalfToFused8BitRowwiseQuantized", lambda: (rows(HALF),), same_on_devices=False),
    case("FloatOrHalfToFused8BitRowwiseQuantized", lambda: (rows(BF16),), CUDA, "bf16", same_on_devices=False),
    case(
        "FloatToFused8BitRowwiseQuantizedOut", lambda: (torch.zeros(19, 56).byte(), rows()), CPU, same_on_devices=False
    ),
    case("Fused8BitRowwiseQuantizedToFloat", lambda: (int8(),)),
    case("Fused8BitRowwiseQuantizedToFloat", lambda: (int8(7),), CPU, "odd"),
    case("Fused8BitRowwiseQuantizedToHalf", lambda: (int8(),)),
    case("Fused8BitRowwiseQuantizedToBfloat16", lambda: (int8(),), CPU),
    case("Fused8BitRowwiseQuantizedToFloatOut", lambda: (torch.zeros(19, 48), int8()), CPU),
    case("Fused8BitRowwiseQuantizedToFloatOrHalf", lambda: (int8(), 1)),
    case("Fused8BitRowwiseQuantizedToFloatOrHalf", lambda: (int8().roll(8, 1), 0, False), CPU, "first"),
    case("Fused8BitRowwiseQuantizedToFloatOrHalf", lambda: (nbit(8).roll(4, 1), 0, False, False), BOTH, "halves"),
    case(
        "Fused8BitRowwiseQuantizedToFloatMixedDim",
        lambda: (torch.cat([int8(8), int8(120), int8(16)], 1), torch.tensor([0, 16, 144, 168]).int(), 0),
        CUDA,
    ),
    *(case("FloatToFusedNBitRowwiseQuantizedSBHalf", lambda b=b: (rows(), b), label=b) for b in (2, 4, 8)),
    case("HalfToFusedNBitRowwiseQuantizedSBHalf", lambda: (rows(HALF), 4)),
    case("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf", lambda: (rows(HALF, 640), 8)),
    case(
        "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalfWithRowwiseMinMax",
        lambda: (rows(), 4, torch.rand(19, 2) * torch.tensor([-9.0, 9.0])),
        CPU,
    ),
    *(case("FusedNBitRowwiseQuantizedSBHalfToFloat", lambda b=b: (nbit(b), b), label=b) for b in (2, 4, 8)),
    case("FusedNBitRowwiseQuantizedSBHalfToHalf", lambda: (nbit(4), 4)),
    case("FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf", lambda: (nbit(2), 2, 1)),
    case("FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf", lambda: (nbit(4).roll(4, 1), 4, 0, False), CUDA, "first"),
    case("FusedNBitRowwiseQuantizedSBHalfFrontToFloatOrHalf", lambda: (nbit(4).roll(4, 1), 4, 0), ()),
    *(case("FloatToFP8RowwiseQuantized", lambda f=f: (rows(count=50), f), CUDA, f) for f in (True, False)),
    *(
        case("FP8RowwiseQuantizedToFloat", lambda f=f: (ops.FloatToFP8RowwiseQuantized(rows(), f), f, int(f)), CUDA, f)
        for f in (True, False)
    ),
    case("FloatToPaddedFP8RowwiseQuantized", lambda: (rows(width=70), True, 16), CUDA),
    case("FloatToPaddedFP8RowwiseQuantized", lambda: (rows(width=64), False, 16), CUDA, "whole"),
    case("FloatToPaddedFP8RowwiseQuantized", lambda: (torch.randn(70), True, 16), CUDA, "flat"),
    case("PaddedFP8RowwiseQuantizedToFloat", lambda: (padded(70, 5), True, 16), CUDA),
    case("PaddedFP8RowwiseQuantizedToFloat", lambda: (padded(21, 32, 9)[0], True, 16, 62, 5), CUDA, "flat"),
    case("FloatToHFP8Quantized", lambda: (rows(), 4, 7, 448.0)),
    case("FloatToHFP8Quantized", lambda: (rows() / 100, 5, 31, 0.875), label="e5"),
    case("HFP8QuantizedToFloat", lambda: (every_byte(), 4, 7)),
    case("HFP8QuantizedToFloat", lambda: (every_byte(), 5, 31), label="e5"),
    case("FloatToMSFPQuantized", lambda: (rows(), 20, 8, 7, 127, 1e-30, 100.0), CUDA),
    case("FloatToMSFPQuantized", lambda: (rows(), 16, 4, 3, 7, 1e-3, 240.0), CUDA, "narrow"),
    case("MSFPQuantizedToFloat", lambda: (rows(), 8, 7, 127), CUDA),
    case("FloatToBfloat16Quantized", lambda: (torch.cat([rows().flatten(), 1 + torch.arange(8) / 256]),)),
    case("Bfloat16QuantizedToFloat", lambda: (rows(BF16).view(HALF),)),
    *(case("quantize_mx", lambda m=m: (rows(width=80), 8, 2, 3, 6.0, 32, m), label=m) for m in (None, 0, 1, 4)),
    Case("quantize_mx_cuda", lambda: (rows(width=64).flatten(), 8, 2, 3, 6.0, 32), peer=()),
    Case("dequantize_mx_cuda", lambda: (ops.quantize_mx(rows(), 8, 2, 3, 6.0, 16).flatten(), 16, 5), peer=()),
    case("dequantize_mx", lambda: (ops.quantize_mx(rows(), 8, 2, 3, 6.0, 16), 16)),
]
