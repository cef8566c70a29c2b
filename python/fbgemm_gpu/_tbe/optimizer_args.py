"""An optimizer's settings under the names of FBGEMM's attribute `optimizer_args`."""

from typing import Any, NamedTuple

from .definitions import GradSumDecay, WeightDecayMode
from .optimizer import DECAY_MODES, RATE_MODES

_CHANGEABLE = ("eps", "beta1", "beta2", "weight_decay")
_WITH_DEFINITION = {
    "counter": WeightDecayMode.COUNTER,
    "cow_clip": WeightDecayMode.COWCLIP,
    "global_decay": WeightDecayMode.DECOUPLE_GLOBAL,
}


class OptimizerArgs(NamedTuple):
    """A setting that has no effect on the optimizer may have its default."""

    stochastic_rounding: bool
    gradient_clipping: bool
    max_gradient: float
    max_norm: float
    eps: float
    beta1: float
    beta2: float
    weight_decay: float
    weight_decay_mode: int
    eta: float
    momentum: float
    counter_halflife: int
    adjustment_iter: int
    adjustment_ub: float
    learning_rate_mode: int
    grad_sum_decay: int
    tail_id_threshold: float
    is_tail_id_thresh_ratio: int
    total_hash_size: int
    weight_norm_coefficient: float
    lower_bound: float
    regularization_mode: int
    use_rowwise_bias_correction: bool
    ar_alpha: float
    ema_beta: float
    min_shrinkage: float


def of_settings(settings: dict[str, Any], rows: int) -> OptimizerArgs:
    counter = settings.get("counter", {})
    cow_clip = settings.get("cow_clip", {})
    rmsprop = settings.get("rmsprop", {})
    decay_mode = DECAY_MODES.index(settings["weight_decay_mode"])
    regularization = next((int(mode) for name, mode in _WITH_DEFINITION.items() if name in settings), decay_mode)
    max_gradient = settings["max_gradient"]
    return OptimizerArgs(
        stochastic_rounding=settings["stochastic_rounding"],
        gradient_clipping=max_gradient is not None,
        max_gradient=1.0 if max_gradient is None else max_gradient,
        max_norm=settings["max_norm"] or 0.0,
        eps=settings["eps"],
        beta1=settings["beta1"],
        beta2=settings["beta2"],
        weight_decay=settings["weight_decay"],
        weight_decay_mode=regularization if "global_decay" in settings else decay_mode,
        eta=settings["eta"],
        momentum=settings["momentum"],
        counter_halflife=(counter or cow_clip).get("half_life", -1),
        adjustment_iter=counter.get("adjustment_step", -1),
        adjustment_ub=counter.get("adjustment_bound", 1.0),
        learning_rate_mode=RATE_MODES.index(counter.get("rate_mode", "equal")) - 1,
        grad_sum_decay=int(GradSumDecay.NO_DECAY),
        tail_id_threshold=counter.get("tail_threshold", 0),
        is_tail_id_thresh_ratio=int(counter.get("tail_is_ratio", False)),
        total_hash_size=rows,
        weight_norm_coefficient=cow_clip.get("coefficient", 0.0),
        lower_bound=cow_clip.get("lower_bound", 0.0),
        regularization_mode=regularization,
        use_rowwise_bias_correction=settings.get("rowwise_bias_correction", False),
        ar_alpha=rmsprop.get("alpha", 0.0),
        ema_beta=rmsprop.get("beta", 0.99),
        min_shrinkage=rmsprop.get("min_shrinkage", 0.1),
    )


def changes(before: OptimizerArgs, after: OptimizerArgs) -> dict[str, float]:
    """What `update_hyper_parameters` must get to turn the one into the other."""
    changed = {name: new for name, old in before._asdict().items() if (new := getattr(after, name)) != old}
    if fixed := [name for name in changed if name not in _CHANGEABLE]:
        raise NotImplementedError(
            f"`optimizer_args` can change only in {', '.join(_CHANGEABLE)}, but `{fixed[0]}` is now {changed[fixed[0]]}"
        )
    return changed
