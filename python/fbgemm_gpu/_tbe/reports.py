"""What a module tells its statistics reporter. Nothing here waits for a GPU."""

from torch import Tensor
from torch.nn import Module

from ..runtime_monitor import TBEStatsReporter


def call_sizes(indices: Tensor, output: Tensor) -> dict[str, int]:
    return {
        "fwd_input_size": indices.nbytes,
        "fwd_input_count": indices.numel(),
        "fwd_output_size": output.nbytes,
        "fwd_output_count": output.numel(),
    }


def memory_usage(module: Module) -> dict[str, int]:
    """That of a module whose tables are its own tensors."""
    held = {**dict(module.named_buffers()), **dict(module.named_parameters())}
    return {
        "total_hbm_usage": sum(t.nbytes for name, t in held.items() if t.is_cuda and not name.endswith("_uvm")),
        "total_uvm_usage": sum(t.nbytes for name, t in held.items() if name.endswith("_uvm")),
    }


def report(reporter: TBEStatsReporter, step: int, tbe_id: str, amounts: dict[str, int]) -> None:
    for name, amount in amounts.items():
        reporter.report_data_amount(step, f"tbe.{name}", amount, tbe_id=tbe_id)
