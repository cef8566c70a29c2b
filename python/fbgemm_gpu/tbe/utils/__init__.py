"""Made-up batches for tests and benchmarks, and the rows of inference tables."""

from .common import get_device, round_up, to_device
from .offsets import b_indices, get_table_batched_offsets_from_dense
from .quantize import dequantize_embs, fake_quantize_embs, quantize_embs
from .requests import TBERequest, generate_requests, generate_requests_for_grouped_tables

__all__ = [
    "TBERequest",
    "b_indices",
    "dequantize_embs",
    "fake_quantize_embs",
    "generate_requests",
    "generate_requests_for_grouped_tables",
    "get_device",
    "get_table_batched_offsets_from_dense",
    "quantize_embs",
    "round_up",
    "to_device",
]
