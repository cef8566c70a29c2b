"""Times attention over ragged sequences beside cuDNN's causal attention, and prints a Markdown table.

    python benches/attention.py

cuDNN takes only equal lengths, so it gets as many tokens and as many pairs of a query and a key. Its softmax has the
same matrix products as HSTU's activation.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from fbgemm_gpu.experimental.hstu import hstu_attn_varlen_func
from side_by_side import microseconds
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention, silu

HEADS = 4
CAUSAL = (-1, 0)


@dataclass(frozen=True)
class Shape:
    sequences: int
    longest: int
    dim: int
    ragged: bool = False

    def __str__(self) -> str:
        return f"{self.sequences} x {'up to ' if self.ragged else ''}{self.longest} x {self.dim}"

    def lengths(self) -> Tensor:
        return torch.randint(1 if self.ragged else self.longest, self.longest + 1, (self.sequences,), device="cuda")

    def operands(self, *tokens: int) -> list[Tensor]:
        size = (*tokens, HEADS, self.dim)
        return [torch.randn(size, dtype=torch.bfloat16, device="cuda").requires_grad_() for _ in range(3)]


SHAPES = [
    Shape(32, 512, 128),
    Shape(32, 4096, 128),
    Shape(32, 4096, 256),
    Shape(128, 1024, 64),
    Shape(512, 1024, 128, ragged=True),
    Shape(2048, 200, 128, ragged=True),
]


def hstu(shape: Shape, offsets: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    lengths = (offsets, offsets, None, None, shape.longest, shape.longest, shape.longest)
    return hstu_attn_varlen_func(q, k, v, *lengths, window_size=CAUSAL, alpha=shape.dim**-0.5)


def cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True)


def check(shape: Shape, offsets: Tensor, operands: list[Tensor]) -> None:
    """Compares the last sequence's output and gradients with those of plain PyTorch in FP32."""
    start = int(offsets[-2])
    q, k, v = (operand[start:].float().transpose(0, 1) for operand in operands)
    expected = (silu(q @ k.mT * shape.dim**-0.5).tril() @ v / shape.longest).transpose(0, 1)
    found = hstu(shape, offsets, *operands)[start:].float()
    gradient = torch.randn_like(found)
    ours, due = ([output, *torch.autograd.grad(output, operands, gradient)] for output in (found, expected))
    for name, result, reference in zip(("output", "dq", "dk", "dv"), ours, due, strict=True):
        if not (result - reference).float().norm() <= 0.02 * reference.float().norm():
            raise SystemExit(f"{shape}: {name} differs from the reference")


def time_passes(attend: Callable[..., Tensor], operands: list[Tensor]) -> dict[str, float]:
    output = attend(*operands)
    gradient = torch.randn_like(output)
    return {
        "forward": microseconds(lambda _: attend(*operands), "cuda"),
        "backward": microseconds(lambda _: torch.autograd.grad(output, operands, gradient, retain_graph=True), "cuda"),
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an NVIDIA GPU.")
    torch.manual_seed(0)
    print("| Sequences x length x dim | Pass | cuDNN, µs | fbgemm-rs, µs | Speed-up |\n|---|---|---|---|---|")
    ratios: dict[str, list[float]] = {}
    for shape in SHAPES:
        lengths = shape.lengths()
        offsets = pad(lengths.cumsum(0), (1, 0)).int()
        tokens = int(offsets[-1])
        operands = shape.operands(tokens)
        check(shape, offsets, operands)
        ours = time_passes(partial(hstu, shape, offsets), operands)
        equal_length = round(int(lengths.square().sum()) / tokens)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            theirs = time_passes(cudnn, shape.operands(round(tokens / equal_length), equal_length))
        for name, time in ours.items():
            ratios.setdefault(name, []).append(theirs[name] / time)
            print(f"| {shape} | {name} | {theirs[name]:.0f} | {time:.0f} | {ratios[name][-1]:.2f}x |", flush=True)
    for name, found in ratios.items():
        print(f"| geometric mean | {name} | | | {statistics.geometric_mean(found):.2f}x |")


if __name__ == "__main__":
    main()
