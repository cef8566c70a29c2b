"""Quantizes a small Llama through a real client, generates with it and compiles it.

Run it as `clients_scenario.py DEVICE RECIPE[+compile]...`, with a release of torchao on the path, and with the
companion `mslk` for the releases that call MSLK.
"""

import copy
import sys
import tempfile
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode

#: The relative error of one linear layer: two operands with 3 bits of mantissa, or normal weights in 16 steps.
FP8_ERROR, INT4_ERROR = 0.04, 0.12
#: The linear layers on a path through the model. Their errors add up as independent ones do.
DEPTH = 5


class Calls(TorchDispatchMode):
    """Records the operators that run on plain tensors. MSLK's count as their namesakes."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if types:
            return NotImplemented
        self.names.add(function.name().replace("mslk::", "fbgemm::"))
        return function(*arguments, **keywords or {})


def distance(found, expected):
    assert found.shape == expected.shape and found.dtype == expected.dtype
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def llama(device):
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=1, eos_token_id=None, **sizes)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).to(device, torch.bfloat16).eval()


def by_torchao(make_config):
    def quantize(model):
        import torchao.quantization as ao

        quantized = copy.deepcopy(model)
        config = make_config(ao)
        # Inductor would otherwise tune each of its own kernels, which is slow.
        config.set_inductor_config = False
        ao.quantize_(quantized, config)
        return quantized

    return quantize


def by_transformers(model):
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        options = {"quantization_config": transformers.FbgemmFp8Config(), "device_map": "cuda", "dtype": torch.bfloat16}
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


#: For each recipe, how to quantize, the error of a layer, and operators that must run.
MODELS = {
    "fp8": (
        by_torchao(lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())),
        FP8_ERROR,
        {"triton::quantize_fp8_row", "fbgemm::f8f8bf16_rowwise"},
    ),
    "int4": (by_torchao(lambda ao: ao.Int4WeightOnlyConfig()), INT4_ERROR, {"fbgemm::bf16i4bf16_rowwise"}),
    "int4-shuffled": (
        by_torchao(lambda ao: ao.Int4WeightOnlyConfig(int4_packing_format="preshuffled")),
        INT4_ERROR,
        {"fbgemm::bf16i4bf16_shuffled"},
    ),
    "fp8-int4": (
        by_torchao(lambda ao: ao.Float8DynamicActivationInt4WeightConfig()),
        INT4_ERROR,
        {"fbgemm::f8i4bf16_shuffled"},
    ),
    "transformers": (by_transformers, FP8_ERROR, {"fbgemm::quantize_fp8_per_row", "fbgemm::f8f8bf16_rowwise"}),
}


def check_model(recipe, device, compiles):
    quantize, layer_error, operators = MODELS[recipe]
    model = llama(device)
    quantized = quantize(model)
    prompt = torch.randint(512, (2, 9), device=device)
    with Calls() as calls:
        logits = quantized(prompt).logits
    assert operators <= calls.names, calls.names
    error = distance(logits, model(prompt).logits)
    assert 0 < error < layer_error * DEPTH**0.5, error

    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = quantized.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=6, **options)
    expected = model(generated.sequences[:, :-1]).logits[:, -6:].float()
    assert distance(torch.stack(generated.logits, 1), expected) < layer_error * DEPTH**0.5

    if compiles:
        compiled = torch.compile(quantized, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
        # Fused kernels round less often, which moves some FP8 codes.
        assert distance(compiled(prompt, use_cache=False).logits, logits) < FP8_ERROR * DEPTH**0.5
    return error


def check_convolution(device, compiles):
    import torchao.quantization as ao
    from torchao.quantization.quantize_.common import KernelPreference

    layers = [torch.nn.Conv3d(32, 48, 3, padding=1, bias=False), torch.nn.Conv3d(48, 32, 3, stride=2, bias=False)]
    model = torch.nn.Sequential(*layers).to(device, torch.bfloat16, memory_format=torch.channels_last_3d)
    x = torch.randn(2, 32, 5, 9, 7).to(device, torch.bfloat16, memory_format=torch.channels_last_3d)
    expected = model(x)
    config = ao.Float8DynamicActivationFloat8WeightConfig(
        granularity=ao.PerTensor(), kernel_preference=KernelPreference.MSLK
    )
    ao.quantize_(model, config, filter_fn=lambda module, name: isinstance(module, torch.nn.Conv3d))
    with Calls() as calls:
        found = model(x)
    assert {"triton::quantize_fp8_tensor", "fbgemm::f8f8bf16_conv"} <= calls.names, calls.names
    assert found.is_contiguous(memory_format=torch.channels_last_3d)
    error = distance(found, expected)
    assert 0 < error < FP8_ERROR * 2**0.5, error
    if compiles:
        assert distance(torch.compile(model, fullgraph=True)(x), found) < FP8_ERROR
    return error


def check_nvfp4(device, compiles):
    """torchao's own quantizer is the reference for the one that it takes from MSLK."""
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    x = torch.randn(200, 256).to(device, torch.bfloat16)
    options = {"per_tensor_scale": per_tensor_amax_to_scale(x.abs().max()), "is_swizzled_scales": True}

    def quantize(x):
        return NVFP4Tensor.to_nvfp4(x, use_triton_kernel=True, **options)

    ours = (torch.compile(quantize, fullgraph=True) if compiles else quantize)(x)
    theirs = NVFP4Tensor.to_nvfp4(x, **options)
    # The two multiply in another order, so a value that is at a tie may go either way.
    assert (ours.scale.view(torch.uint8).flatten() != theirs.scale.view(torch.uint8).flatten()).float().mean() < 0.01
    assert (ours.qdata != theirs.qdata).float().mean() < 0.01
    return distance(ours.dequantize(torch.bfloat16), x)


if __name__ == "__main__":
    device, *requests = sys.argv[1:]
    for request in requests:
        recipe, _, compiles = request.partition("+")
        start = time.monotonic()
        torch.manual_seed(0)
        torch.compiler.reset()
        with torch.no_grad():
            if recipe in MODELS:
                error = check_model(recipe, device, bool(compiles))
            else:
                error = {"convolution": check_convolution, "nvfp4": check_nvfp4}[recipe](device, bool(compiles))
        print(f"{request}: off by {error:.3f}, in {time.monotonic() - start:.0f} s", flush=True)
