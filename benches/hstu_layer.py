"""Times a training step of `HSTULayer` beside the same layer in padded PyTorch, and prints a Markdown table.

Both are in BF16 on a GPU, and share their parameters. Lengths are uniform from 1 to the longest. A step is the forward
and the backward pass, and its memory is the peak above that of the inputs and the parameters.
"""

import argparse
import sys
from collections.abc import Callable

import torch
from fbgemm_gpu.experimental.hstu import HSTULayer
from side_by_side import microseconds
from torch import Tensor
from torch.nn import functional
from workloads.call import offsets_of


def padded_layer(layer: HSTULayer, x: Tensor) -> Tensor:
    """On [sequences, length, width]. The padding comes last, so the causal mask hides it."""
    normed = functional.layer_norm(x, x.shape[2:], layer.input_norm_weight, layer.input_norm_bias, layer.eps)
    u, *others = layer.uvqk(normed).chunk(4, dim=2)
    v, q, k = (part.unflatten(2, (layer.num_heads, -1)).transpose(1, 2) for part in others)
    weights = functional.silu((layer.alpha * q) @ k.mT).tril()
    attended = (weights @ v).transpose(1, 2).flatten(2) / layer.max_seq_len
    gate = functional.silu(u)
    normed = functional.layer_norm(attended, u.shape[2:], layer.output_norm_weight, layer.output_norm_bias, layer.eps)
    parts = functional.dropout(torch.cat([gate, attended, gate * normed], dim=2), layer.dropout, layer.training)
    output: Tensor = x + layer.output(parts)
    return output


def peak_bytes(call: Callable[[int], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(0)
    return torch.cuda.max_memory_allocated() - before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"width": 512, "heads": 4, "head-size": 128, "sequences": 512, "longest": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.set_default_device(options.device)
    torch.set_default_dtype(torch.bfloat16 if options.device == "cuda" else torch.float32)
    torch.manual_seed(0)

    layer = HSTULayer(options.width, options.heads, options.head_size, max_seq_len=options.longest, dropout=0.1)
    lengths = torch.randint(1, options.longest + 1, (options.sequences,))
    offsets = offsets_of(lengths)
    is_real = torch.arange(options.longest) < lengths[:, None]
    padded_x, padded_gradient = torch.randn(2, options.sequences, options.longest, options.width) * is_real[..., None]
    x, gradient = padded_x[is_real].requires_grad_(), padded_gradient[is_real]
    padded_x.requires_grad_()

    def padded(_: int) -> tuple[Tensor, ...]:
        return torch.autograd.grad(padded_layer(layer, padded_x), [*layer.parameters(), padded_x], padded_gradient)

    def ours(_: int) -> tuple[Tensor, ...]:
        return torch.autograd.grad(layer(x, offsets), [*layer.parameters(), x], gradient)

    # Without dropout the parameters' gradients agree.
    layer.eval()
    pairs = zip(ours(0)[:-1], padded(0)[:-1], strict=True)
    error = max(float((found - expected).float().norm() / expected.float().norm()) for found, expected in pairs)
    layer.train()

    print("| Layer | Step, ms | Memory, MB |\n|---|---|---|")
    for name, step in {"padded PyTorch": padded, "`HSTULayer`": ours}.items():
        memory = f"{peak_bytes(step) / 1e6:.0f}" if options.device == "cuda" else "not measured"
        print(f"| {name} | {microseconds(step, options.device) / 1e3:.1f} | {memory} |", flush=True)
    print(f"\nThe gradients differ by at most {error:.2%}.")
    return 0 if error < 0.03 else 1


if __name__ == "__main__":
    sys.exit(main())
