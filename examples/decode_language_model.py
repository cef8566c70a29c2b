"""Decodes with GPT-2 on fbgemm-rs's paged key-value cache and attention, and compares the logits with the model's own.

    pip install . transformers
    python examples/decode_language_model.py [--prompt TEXT ...] [--device cuda]

The model comes from Hugging Face. All but its attention runs as it is, in FP32. The tolerances come from the cache's
format: they are twice the errors that rounding to it causes in plain PyTorch, on the same model and tokens.
"""

import argparse
import importlib
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import fbgemm_gpu.experimental.gen_ai  # noqa: F401
import torch
from torch import Tensor

ops = torch.ops.fbgemm

PAGE_SIZE = 16
FP8_MAX = 448
INT4_MAX = 15
PROMPTS = [
    "The quickest way to learn a new language is",
    "In 1905, a clerk at the patent office in Bern wrote four papers that",
]


@dataclass
class Format:
    name: str
    #: The operators' `cache_logical_dtype_int` and `num_groups`.
    logical: int
    groups: int

    def round(self, heads: Tensor) -> Tensor:
        """Keys or values as this format holds them, in plain PyTorch."""
        if self.name == "BF16":
            return heads.bfloat16().float()
        groups = heads.unflatten(-1, (self.groups, -1))
        low, high = groups.aminmax(dim=-1, keepdim=True)
        if self.name == "FP8":
            scale = ((high - low) / (2 * FP8_MAX)).clamp(min=1e-8)
            shift = (high + low) / 2
            codes = ((groups - shift) / scale).to(torch.float8_e4m3fn).float()
        else:
            scale = ((high - low) / INT4_MAX).clamp(min=1e-8)
            shift = low
            codes = ((groups - shift) / scale).round()
        stored: Tensor = codes * scale.half() + shift.half()
        return stored.flatten(-2)


FORMATS = [Format("BF16", logical=0, groups=1), Format("FP8", logical=1, groups=1), Format("INT4", logical=2, groups=4)]


class Decoder:
    """GPT-2 with a cache for `sequences` of up to `length` tokens."""

    def __init__(self, model: Any, form: Format, sequences: int, length: int) -> None:
        self.model = model
        pages = math.ceil(length / PAGE_SIZE)
        heads = model.config.n_head
        head_dim = model.config.n_embd // heads
        row = [head_dim, 4 + head_dim, 4 * form.groups + head_dim // 2][form.logical]
        shape = (len(model.transformer.h), 2, 1, sequences * pages * PAGE_SIZE, heads, row)
        self.cache = torch.zeros(shape, dtype=torch.uint8 if form.logical else torch.bfloat16, device=model.device)
        # A server would hand out pages as sequences grow.
        self.pages = torch.randperm(sequences * pages, dtype=torch.int32, device=model.device).view(sequences, pages)
        self.options = {"cache_logical_dtype_int": form.logical, "num_groups": form.groups, "page_size": PAGE_SIZE}

    def __call__(self, tokens: Tensor, positions: Tensor, sequences: Tensor | None = None) -> Any:
        """The logits after each token. Without `sequences` there is one token of each."""
        body = self.model.transformer
        options = {**self.options, "block_tables": self.pages}
        x = body.wte(tokens) + body.wpe(positions)
        for block, (keys, values) in zip(body.h, self.cache, strict=True):
            q, k, v = block.attn.c_attn(block.ln_1(x)).view(len(x), 3, keys.shape[2], -1).unbind(1)
            # GPT-2 has added its positions already. Llama would call `rope_qkv_...` here.
            if sequences is None:
                q = ops.nope_qkv_decoding(q, k, v, keys, values, positions, **options)
            else:
                q = ops.nope_qkv_varseq_prefill(q, k, v, keys, values, sequences, positions, **options)
            # Each token of a prompt attends as a sequence of its own, which has the prompt's pages and ends at it.
            own = options if sequences is None else {**options, "block_tables": self.pages[sequences]}
            mixed = ops.mqa_attn(q[:, None].bfloat16(), keys, values, positions, q.shape[-1] ** -0.5, **own)
            x = x + block.attn.c_proj(mixed.flatten(1).float())
            x = x + block.mlp(block.ln_2(x))
        return self.model.lm_head(body.ln_f(x))


def decode(model: Any, form: Format, prompts: list[list[int]], count: int) -> list[tuple[Tensor, Tensor]]:
    """Each prompt with its `count` likeliest next tokens, and the logits after every one of those tokens."""
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=model.device)
    decoder = Decoder(model, form, len(prompts), int(lengths.max()) + count)
    tokens = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    positions = torch.cat([torch.arange(len(prompt), device=model.device) for prompt in prompts])
    logits = list(decoder(torch.cat(tokens), positions, torch.repeat_interleave(lengths)).split(lengths.tolist()))
    for step in range(count):
        chosen = torch.stack([own[-1].argmax() for own in logits])
        tokens = [torch.cat(pair) for pair in zip(tokens, chosen.split(1), strict=True)]
        logits = [torch.cat(pair) for pair in zip(logits, decoder(chosen, lengths + step).split(1), strict=True)]
    return list(zip(tokens, logits, strict=True))


def logits_of(model: Any, texts: Sequence[Tensor]) -> Tensor:
    return torch.cat([model(tokens[None]).logits[0] for tokens in texts])


def logits_with_rounding(model: Any, form: Format, texts: Sequence[Tensor]) -> Tensor:
    """The model's logits with keys and values rounded to the format, and queries and attention's output to BF16."""

    def round_qkv(_module: Any, _inputs: Any, qkv: Tensor) -> Tensor:
        q, k, v = qkv.unflatten(-1, (3, model.config.n_head, -1)).unbind(-3)
        return torch.stack([q.bfloat16().float(), form.round(k), form.round(v)], dim=-3).flatten(-3)

    def round_output(_module: Any, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].bfloat16().float()

    with ExitStack() as hooks:
        for block in model.transformer.h:
            hooks.enter_context(block.attn.c_attn.register_forward_hook(round_qkv))
            hooks.enter_context(block.attn.c_proj.register_forward_pre_hook(round_output))
        return logits_of(model, texts)


def largest(errors: Tensor) -> float:
    return float(errors.abs().max())


def spread(errors: Tensor) -> float:
    """The largest standard deviation at a position. What all its logits have in common changes no probability."""
    return float(errors.std(1).max())


@torch.no_grad()
def report(model: Any, tokenizer: Any, form: Format, prompts: list[list[int]], count: int) -> bool:
    """Prints the texts and the errors, and says whether those are within the tolerances."""
    texts, logits = zip(*decode(model, form, prompts, count), strict=True)
    exact = logits_of(model, texts)
    errors = torch.cat(logits) - exact
    # The operators may add as much error as the format has by itself.
    allowed = 2 * (logits_with_rounding(model, form, texts) - exact)
    print(
        f"{form.name} cache: largest error {largest(errors):.2f} of {largest(allowed):.2f}, "
        f"spread {spread(errors):.3f} of {spread(allowed):.3f}"
    )
    print(*(f"  {tokenizer.decode(tokens)!r}" for tokens in texts), sep="\n")
    return largest(errors) <= largest(allowed) and spread(errors) <= spread(allowed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder of a GPT-2 model")
    parser.add_argument("--prompt", nargs="+", default=PROMPTS, help="texts to go on from, in one batch")
    parser.add_argument("--tokens", type=int, default=24, help="how many to add to each")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    transformers = importlib.import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.GPT2LMHeadModel.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    prompts = tokenizer(options.prompt).input_ids
    most = model.config.n_positions
    if not all(0 < len(prompt) <= len(prompt) + options.tokens <= most for prompt in prompts):
        parser.error(f"each prompt must have a token, and with --tokens more at most {most}")
    failed = [form.name for form in FORMATS if not report(model, tokenizer, form, prompts, options.tokens)]
    if failed:
        raise SystemExit(f"the logits are beyond the tolerance for {' and '.join(failed)}")


if __name__ == "__main__":
    main()
