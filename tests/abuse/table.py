"""A valid call of every operator: those of `cases/`, and those that other operators and the modules make."""

import copy
import dataclasses
import functools
import importlib
import json
import os
import re
import tempfile
from collections.abc import Callable

import cache_scenario
import inference_scenario
import operators
import pruning_scenario
import tables
import torch
from cases import genai, jagged
from fbgemm_gpu import quantize_utils
from fbgemm_gpu._serving import files as checkpoints
from fbgemm_gpu.experimental import hstu
from fbgemm_gpu.tbe.cache.kv_embedding_ops_inference import KVEmbeddingInference
from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags
from tables import tbe
from torch.utils._python_dispatch import TorchDispatchMode

from .memory import SANITIZED

ops = torch.ops.fbgemm


@dataclasses.dataclass
class Entry:
    #: With its namespace.
    operator: str
    #: Gives the arguments and keywords on a device, and what must stay alive for their handles.
    call: Callable
    label: str = ""
    needs_gpu: bool = False
    tolerance: float = 0.0
    same_on_devices: bool = True
    #: Whether the CPU must refuse the calls that a GPU refuses, and no others.
    twin_on_cpu: bool = True
    #: Whether a call can change what the next one gives.
    stateful: bool = False
    #: Whether it adds in any order outside torch's deterministic mode.
    any_order: bool = False
    #: Whether it writes rows by index. Where two indices are equal, a GPU may leave any mix of their rows.
    scatters: bool = False
    #: The place of a result that each device lays out in its own way.
    opaque: int | None = None
    #: A pattern of changes that are valid requests for a great deal of work or of the host's memory.
    skips: str | None = None
    #: Whether even the unchanged call is an error.
    refused: bool = False
    #: The arguments that it writes although FBGEMM's schema does not say so.
    writes: tuple = ()

    @property
    def name(self):
        return f"{self.operator}-{self.label}" if self.label else self.operator


class Intercept(TorchDispatchMode):
    """Stops a program at its first call of an operator. The exception's frames keep its objects alive."""

    class Met(BaseException):
        pass

    def __init__(self, operator):
        super().__init__()
        self.operator = operator

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.name() == self.operator:
            self.found = arguments, keywords or {}
            raise self.Met
        return function(*arguments, **keywords or {})


def made_by(program, names, **options):
    def entry(operator):
        def call(device):
            torch.manual_seed(0)
            try:
                with Intercept(operator) as intercept:
                    program(device)
            except Intercept.Met as met:
                return *intercept.found, met
            raise AssertionError(f"{operator} was not called")

        return Entry(operator, call, **{"tolerance": 1e-4, "twin_on_cpu": not options.get("needs_gpu"), **options})

    return [entry(name if "::" in name else f"fbgemm_rs::{name}") for name in names.split()]


def direct(name, arguments, **options):
    return Entry(name, lambda device: (arguments(device), {}, None), **options)


def of_case(case):
    options = {name: getattr(case, name) for name in ("label", "needs_gpu", "tolerance", "same_on_devices")}
    options |= {"twin_on_cpu": not case.needs_gpu, "any_order": "scatter_add" in case.operator}
    options["skips"] = "axis . vast$" if case.name in STREAMING else None
    # It hands its tensors back unread, and the judge would read one without storage.
    if case.operator == "all_to_one_device":
        options["skips"] = "freed"
    # Its stochastic rounding takes other noise at each call.
    options["stateful"] = case.name == "quantize_mx-4"
    options["scatters"] = re.search("emb_inplace_update|_qkv_", case.operator) is not None
    writes = WRITTEN_UNMARKED.get(case.operator, ())
    return Entry(f"fbgemm::{case.operator}", lambda device: (*case.call(device)[1:], None), writes=writes, **options)


def cases_named(name):
    return [case for case in CASES + genai.HELPERS if name in (case.name, case.operator.rpartition(".")[2])]


def under(case_name, names):
    """The private operators that a case's call, or its gradient, ends in."""
    case = cases_named(case_name)[0]

    def program(device):
        name, arguments, keywords = case.call(device)
        module, _, function = name.rpartition(".")
        if module:
            return getattr(importlib.import_module(module), function)(*arguments, **keywords)
        return operators.evaluate(name, arguments, keywords)

    options = {"needs_gpu": case.needs_gpu, "same_on_devices": case.same_on_devices}
    return made_by(program, names, tolerance=max(case.tolerance, 1e-5), **options)


def by_name(listed):
    """Entries for the other private operators: `x` and `x_backward` are found under the first case of `x`."""
    private = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fbgemm_rs::")}
    for operator in sorted(private - {entry.operator for entry in listed}):
        public = operator.removeprefix("fbgemm_rs::").removesuffix("_backward")
        if cases_named(public):
            yield from under(public, operator)


def training(make=tables.split, **options):
    def program(device):
        module = make(device, **options)
        module.prefetch(**tables.batch(module, 0)) if "locations" in options else None
        for seed in range(options.get("gradient_accumulation_steps", 1)):
            tables.step(module, seed, weighted=True)
        with torch.no_grad():
            module(**tables.batch(module, 0))
        module.flush()

    return program


def stored(device):
    folder = tempfile.TemporaryDirectory()
    module = SSDTableBatchedEmbeddingBags(tables.SHAPES, None, 1, folder.name)
    batch = tables.batch(tables.split(device), 0, weighted=True)
    module.prefetch(batch["indices"], batch["offsets"])
    module(**batch).sum().backward()
    module.split_embedding_weights()[0][0].full_tensor()
    module._store.write(0, None, torch.tensor([1, 9]), torch.ones(2, 8))
    ids, times, counts = module._existing(0)
    torch.ops.fbgemm_rs.stored_retain(module._store.native.handle, 0, ids, times, counts)
    torch.ops.fbgemm_rs.stored_add_scores(module._store.native.handle, 0, ids, counts)
    module.get_changes()


def checkpointed(device):
    folder = tempfile.TemporaryDirectory()
    path = f"{folder.name}/tables"
    module, _ = inference_scenario.build("cpu", [tbe.SparseType.INT8], [16])
    writer = checkpoints.Writer(path, {"plan": json.loads(module._plan)})
    writer.write(0, module.split_embedding_weights(False)[0][0].to(device))
    writer.finish()
    checkpoints.Checkpoint(path).read(0, range(2, 5), as_bytes=False)


def serving(location=None, **options):
    def program(device):
        types = [tbe.SparseType.INT8, tbe.SparseType.INT4]
        module, _ = inference_scenario.build(device, types, [16, 24], **options)
        if location:
            module = type(module)([(*spec[:4], location) for spec in module.embedding_specs], cache_sets=1)
            module.fill_random_weights()
        batch = inference_scenario.batch(device, 2)
        module.prefetch(*batch[:2]), module(*batch)
        torch.ops.fbgemm_rs.tbe_inference(module._plan, module._storage(), *batch)
        module.embedding_inplace_update_internal([1, 1], [4, 2], module.split_embedding_weights(False)[1][0][:2] + 1)

    return program


def growing(device):
    plain, _ = inference_scenario.build(device, [tbe.SparseType.INT8], [16])
    module, rows = (
        KVEmbeddingInference(plain.embedding_specs, device=device),
        plain.split_embedding_weights(False)[0][0],
    )
    module.embedding_inplace_update_per_table(0, torch.arange(len(rows)), rows, 10)
    module(*inference_scenario.batch(device, 1))
    copy.deepcopy(module)
    folder = tempfile.TemporaryDirectory()
    module.apply_changes(SSDTableBatchedEmbeddingBags([(3, 16)], None, 1, folder.name).get_changes())


def checked_batch(device):
    indices, offsets = tables.batch(tables.split(device), 0).values()
    return torch.tensor([30, 4, 100], device=device), indices, offsets, 1, torch.zeros(1, device=device).long()


def evicting(device):
    identities, stamps = ops.create_zch_buffer(24, True, torch.device(device))
    ids, ones = torch.arange(40, device=device) * 7, torch.ones(40, dtype=torch.int32, device=device)
    parts = {"local_sizes": ones.long() * 12, "offsets": ids % 2 * 12}
    ops.zero_collision_hash(ids, identities, 6, metadata=stamps, input_metadata=ones, eviction_threshold=5, **parts)


def mx4(device):
    quantize_utils.mx4_to_fp32(quantize_utils.fp32_to_mx4(torch.randn(3, 64, device=device)))


def moved(arguments):
    return lambda device: [own.to(device) if isinstance(own, torch.Tensor) else own for own in arguments()]


def on_memory(name, *rest):
    """An operator on managed memory. Changed arguments are ordinary tensors, which it must tell from that."""
    arguments = moved(lambda: (torch.ones(4, 3), *rest))
    refused = re.match("uvm_to|uvm_mem|cuda_mem", name) is not None
    return direct(f"fbgemm::{name}", arguments, skips=r"sizes: .* \d{8,10}\b", refused=refused, **ONLY_ONCE)


@functools.cache
def group_of_one():
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    buffer = ops.car_tensor()
    ops.car_init(0, 1, buffer, [ops.car_ipc_handle(buffer)], buffer, [ops.car_ipc_handle(buffer)])
    ops.nccl_comm_init_rank(1, 0, ops.nccl_get_unique_id())


def collective(name, arrange=lambda target, source: (target, source), **options):
    def arguments(device):
        group_of_one()
        return arrange(torch.zeros(2, 8, device=device), torch.randn(2, 8, device=device))

    return direct(f"fbgemm::{name}", arguments, needs_gpu=True, twin_on_cpu=False, **options)


CASES = operators.all_cases()
#: These read an expanded tensor where it lies, however vast it is.
STREAMING = {"get_fp8_per_tensor_scale", "fake_quantize_nvfp4_per_tensor", "quantize_fp8_per_tensor-part"}


def attending(device):
    qkv = torch.randn(9, 3, 2, 8).to(device).requires_grad_()
    q, k, v = qkv.unbind(1)
    offsets = torch.tensor([0, 3, 9], device=device)
    hstu.ragged_attention(q, k, v, offsets, causal=True).sum().backward()
    hstu.single_query_attention(q[:2], k, v, offsets).sum().backward()
    hstu.hstu_attn_qkvpacked_func(qkv, offsets, offsets, None, None, 6, 6).sum().backward()


def gating(device):
    values, gate = torch.randn(2, 5, 16).to(device).requires_grad_()
    weight, bias = torch.randn(2, 16).to(device)
    hstu.gated_norm(values, gate, weight, bias, groups=2, concat=True, dropout=0.25).sum().backward()


WRITTEN_UNMARKED = {"lengths_range_out": ("output",), "zero_collision_hash": ("identities", "metadata", "runtime_meta")}
DECAY = {
    "optimizer": "EXACT_ROWWISE_ADAGRAD",
    "weight_decay": 0.1,
    "weight_decay_mode": tbe.WeightDecayMode.DECOUPLE_GLOBAL,
    "global_weight_decay": tbe.GlobalWeightDecayDefinition(),
}
COUNTER = {
    "optimizer": "EXACT_ROWWISE_ADAGRAD",
    "weight_decay_mode": tbe.WeightDecayMode.COUNTER,
    "counter_based_regularization": tbe.CounterBasedRegularizationDefinition(),
}
AVERAGE = {"optimizer": "EMAINPLACE_ROWWISE_ADAGRAD", "emainplace_mode": tbe.EmainplaceModeDefinition(step_ema=1)}
CACHED = {"locations": ["MANAGED_CACHING", "DEVICE", "MANAGED"], "cache_sets": 1}
ONLY_ONCE = {"needs_gpu": True, "twin_on_cpu": False, "stateful": True}
#: These make a group. Spoilt arguments would name addresses and other processes' memory, so `test_collectives.py`
#: gives them chosen bad ones.
LEFT_OUT = {f"fbgemm::{name}" for name in ("car_init", "nccl_init", "nccl_comm_init_rank", "nccl_get_unique_id")}
#: It only hands its arguments to `fbgemm_rs::product`.
LEFT_OUT |= {"fbgemm::f4f4bf16.use_mx"}

ENTRIES = [
    *map(of_case, CASES),
    *under("permute_2D_sparse_data-gradient", "permute_2D_backward"),
    *made_by(attending, "attention attention_backward attention_backward_into attention_pool attention_pool_backward"),
    *under("index_select_dim0", "index_select_backward"),
    *under("batch_index_select_dim0", "batch_index_select_backward"),
    *under("batch_index_select_dim0_tensor", "batch_index_select_tensor_backward"),
    *under("permute_pooled_embs_auto_grad", "permute_pooled_embs_backward"),
    *under("pack_segments", "unpack_segments"),
    *made_by(gating, "gated_norm gated_norm_backward"),
    *under("sll_jagged2_to_padded_dense", "squares_from_padded"),
    *under("sll_array_jagged_bmm_jagged_out", "squares_scores squares_product"),
    *under("sll_dense_jagged_cat_jagged_out", "split_2D_jagged"),
    direct(
        "fbgemm_rs::concat_2D_jagged", moved(lambda: (torch.randn(19, 4), torch.randn(12, 4), jagged.offsets(), None))
    ),
    *under("zero_collision_hash-finding", "zch_find"),
    *under("quantize_fp8_group", "quantize_fp8"),
    *under("int4_row_quantize", "quantize_int4"),
    *under("triton_quantize_mx4_unpack", "quantize_mx"),
    *under("mega_fp4_quantize_kernel", "locate_rows"),
    *(dataclasses.replace(entry, scatters=True) for entry in under("mega_fp4_quantize_kernel", "quantize_nvfp4")),
    *under("mega_fp4_unpack", "swizzle_scales"),
    *under("calculate_group_max", "nvfp4_global_scales"),
    direct("fbgemm_rs::quantize_fp8_above", moved(lambda: (genai.rows(), True, 0.5, genai.bound(), genai.ints(9)))),
    *under("dequantize_fp8_block", "rescale"),
    *under("bf16bf16bf16_grouped_stacked", "product"),
    *under("f8f8bf16_rowwise_batched-out", "product_into"),
    *made_by(evicting, "zch_take"),
    *made_by(mx4, "quantize_mx4 dequantize_mx4"),
    *made_by(training(optimizer="ADAM"), "tbe_lookup tbe_sample_weights_gradient tbe_update"),
    *made_by(training(optimizer="ADAM"), "tbe_forward", opaque=1),
    # It takes each batch's shape from its gradient, which autograd vouches for. With another, each device stays inside.
    *made_by(training(gradient_accumulation_steps=2), "tbe_update_accumulated", same_on_devices=False),
    *made_by(training(tables.dense), "tbe_dense_gradient"),
    *made_by(training(optimizer="NONE", shapes=[(30, 8)] * 2), "tbe_sparse_gradient"),
    *made_by(training(**DECAY), "tbe_forward", label="decayed", opaque=1),
    *made_by(training(**COUNTER), "tbe_update", label="counted"),
    *made_by(training(**AVERAGE), "tbe_average"),
    direct("fbgemm_rs::prepare_lookup", moved(lambda: (torch.zeros(1), True))),
    *made_by(training(**CACHED), "cache_bind cache_flush tbe_prefetch tbe_forward", label="cached", **ONLY_ONCE),
    *made_by(training(**CACHED), "tbe_sample_weights_gradient tbe_update", label="cached", **ONLY_ONCE),
    *made_by(stored, "tbe_prefetch tbe_forward tbe_sample_weights_gradient tbe_update", label="stored", stateful=True),
    *made_by(stored, "stored_read stored_write stored_rows stored_retain", stateful=True),
    *made_by(stored, "stored_add_scores stored_changes", stateful=True),
    *made_by(checkpointed, "checkpoint_write checkpoint_read", stateful=True),
    *made_by(serving(), "tbe_inference tbe_inference_counting"),
    *made_by(serving(), "tbe_update_rows", scatters=True),
    *made_by(serving(index_remapping=[inference_scenario.remapping()] * 2), "tbe_remap tbe_remap_rows"),
    *made_by(serving(tbe.EmbeddingLocation.MANAGED_CACHING), "cache_inference_prefetch cache_inference", **ONLY_ONCE),
    *made_by(
        growing, "growing_update growing_lookup growing_read growing_rows growing_retain growing_apply", stateful=True
    ),
    # The way that a row takes in its set is left open.
    *made_by(cache_scenario.filled, " ".join(f"fbgemm::{n}" for n in sorted(cache_scenario.OPERATORS)), **ONLY_ONCE),
    direct("fbgemm::reset_weight_momentum", moved(lambda: pruning_scenario.reset_arguments(False))),
    direct(
        "fbgemm::reset_weight_momentum",
        moved(lambda: pruning_scenario.reset_arguments(True)),
        label="cached",
        needs_gpu=True,
        twin_on_cpu=False,
    ),
    direct("fbgemm::bounds_check_indices", checked_batch),
    direct("fbgemm::copy_to_shared", moved(lambda: [torch.ones(4).int()]), needs_gpu=True, twin_on_cpu=False),
    direct("fbgemm::tbe_estimate_indices_distribution", lambda device: [torch.randint(30, (200,))]),
    direct("fbgemm::check_feature_gate_key", lambda device: ("TBE_V2",)),
    direct("fbgemm::zipf_cuda", lambda device: (1.5, 100, 7)),
    on_memory("new_unified_tensor", [3, 5], True),
    *(on_memory(f"new_{kind}_tensor", [3, 5]) for kind in ("host_mapped", "managed", "vanilla_managed")),
    *map(on_memory, ["uvm_storage", "is_uvm_tensor", "uvm_to_cpu", "uvm_to_cpu_clone", "uvm_mem_advice_dont_fork"]),
    on_memory("uvm_to_device_d", torch.device("cpu")),
    on_memory("uvm_to_device", torch.ones(1)),
    on_memory("cuda_mem_advise", 1),
    on_memory("cuda_mem_prefetch_async", None),
    *map(collective, ["one_shot_car_allreduce", "two_shot_car_allreduce", "car_reducescatter"]),
    *map(collective, ["nccl_allgather", "nccl_allreduce", "nccl_reducescatter"]),
    collective("nccl_alltoall", lambda target, source: ([target], [source])),
    collective("nccl_alltoall_single", lambda target, source: (target, source, 1)),
    collective("nccl_broadcast", lambda target, source: (source, target, 0)),
    collective("nccl_one2many", lambda target, source: ([0], [source]), refused=True),
    collective("nccl_many2one", lambda target, source: ([target], [0]), refused=True),
    collective("car_ipc_handle", lambda target, source: (source,), refused=True),
    collective("car_tensor", lambda target, source: (), stateful=True),
]
ENTRIES += list(by_name(ENTRIES))


def chosen(device, patterns=()):
    """The entries that a device can run: those with one of the patterns in their name, or each operator's first."""
    entries = [entry for entry in ENTRIES if device != "cpu" or not entry.needs_gpu]
    entries = [entry for entry in entries if any(pattern in entry.name for pattern in patterns or [""])]
    # Under compute-sanitizer NCCL is very slow to start. The crate's own tests run there instead.
    entries = [entry for entry in entries if not (SANITIZED and re.search("nccl_|car_", entry.operator))]
    if not os.environ.get("FBGEMM_RS_FULL"):
        entries = list({entry.operator: entry for entry in reversed(entries)}.values())[::-1]
    return [entry if device != "cpu" else dataclasses.replace(entry, twin_on_cpu=False) for entry in entries]
