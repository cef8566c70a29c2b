"""What a module tells its statistics reporter."""

from torch import Tensor
from torch.nn import Module

from ..runtime_monitor import TBEStatsReporter


def report_forward(reporter: TBEStatsReporter, step: int, module: Module, indices: Tensor, output: Tensor) -> None:
    """Reports a call's sizes and the module's memory, if this step is due. Nothing waits for a GPU."""
    if not reporter.should_report(step):
        return
    held = {**dict(module.named_buffers()), **dict(module.named_parameters())}
    amounts = {
        "fwd_input_size": indices.nbytes,
        "fwd_input_count": indices.numel(),
        "fwd_output_size": output.nbytes,
        "fwd_output_count": output.numel(),
        "total_hbm_usage": sum(t.nbytes for name, t in held.items() if t.is_cuda and not name.endswith("_uvm")),
        "total_uvm_usage": sum(t.nbytes for name, t in held.items() if name.endswith("_uvm")),
    }
    for name, amount in amounts.items():
        reporter.report_data_amount(step, f"tbe.{name}", amount, tbe_id=str(module.uuid))
