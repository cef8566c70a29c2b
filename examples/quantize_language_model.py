"""Quantizes the linear layers of a small language model to FP8 and to INT4, and reports its perplexity.

    pip install . transformers
    python examples/quantize_language_model.py [--text FILE] [--device cuda]

The model comes from Hugging Face. The default text is the part of Python's manual that every Python carries.
"""

import argparse
import copy
import importlib
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from fbgemm_gpu.experimental.gen_ai.quantize import int4_row_quantize_zp, pack_int4
from torch import Tensor, nn

ops = torch.ops.fbgemm


class Fp8Linear(nn.Module):
    """Weights and activations in FP8, with a scale for each row."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.codes, self.scales = map(nn.Buffer, ops.quantize_fp8_per_row(weight))
        self.bias = bias

    def forward(self, x: Tensor) -> Any:
        codes, scales = ops.quantize_fp8_per_row(x)
        return ops.f8f8bf16_rowwise(codes, self.codes, scales, self.scales, self.bias).to(x.dtype)


class Int4Linear(nn.Module):
    """Weights of 4 bits, with a scale and a zero point for every 64, and BF16 activations."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        codes, scales, zeros = int4_row_quantize_zp(weight, group_size=64)
        self.codes, self.scales, self.zeros = map(nn.Buffer, (pack_int4(codes), scales.bfloat16(), zeros.bfloat16()))
        self.bias = bias

    def forward(self, x: Tensor) -> Any:
        y = ops.bf16i4bf16_rowwise(x.bfloat16(), self.codes, self.scales, self.zeros).to(x.dtype)
        return y if self.bias is None else y + self.bias


def replace_linear_layers(module: nn.Module, kind: type[Fp8Linear | Int4Linear]) -> None:
    layer: Any
    for name, layer in module.named_children():
        if isinstance(layer, nn.Linear):
            setattr(module, name, kind(layer.weight.detach(), layer.bias))
        # GPT-2's linear layers go by this name, and keep their weights transposed.
        elif type(layer).__name__ == "Conv1D":
            setattr(module, name, kind(layer.weight.detach().T, layer.bias))
        else:
            replace_linear_layers(layer, kind)


@torch.no_grad()
def perplexity(model: nn.Module, tokens: Tensor) -> float:
    surprise, windows = 0.0, [window for window in tokens.split(512) if len(window) > 1]
    for window in windows:
        surprise += nn.functional.cross_entropy(model(window[None]).logits[0, :-1], window[1:], reduction="sum").item()
    return math.exp(surprise / sum(len(window) - 1 for window in windows))


def megabytes(module: nn.Module) -> float:
    """Of all but the embeddings."""
    parts = [part for part in module.modules() if not isinstance(part, nn.Embedding)]
    return sum(t.nbytes for part in parts for t in (*part.parameters(False), *part.buffers(False))) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to measure on")
    parser.add_argument("--tokens", type=int, default=4096, help="how many of its tokens")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    text = (
        options.text.read_text("utf-8", "replace")
        if options.text
        else " ".join(topics["execmodel"].split() + topics["types"].split())
    )

    transformers = importlib.import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids[: options.tokens], device=options.device)
    if len(tokens) < 2:
        parser.error("the text must have at least two tokens")
    original = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    print(f"{options.model} on {len(tokens)} tokens\n{'weights':<8}{'MB':>8}{'perplexity':>12}")
    for name, kind in [("FP32", None), ("FP8", Fp8Linear), ("INT4", Int4Linear)]:
        model = copy.deepcopy(original)
        # The output layer shares the embeddings' weights, and stays as it is.
        if kind:
            replace_linear_layers(model.base_model, kind)
        print(f"{name:<8}{megabytes(model.base_model):>8.1f}{perplexity(model, tokens):>12.2f}")


if __name__ == "__main__":
    main()
