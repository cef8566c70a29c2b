"""Translates FBGEMM's optimizer arguments into the native optimizer's settings."""

import json
from typing import Any

from .. import _native
from .._unsupported import require_defaults
from ..split_embedding_configs import EmbOptimType
from .definitions import (
    CounterBasedRegularizationDefinition,
    CowClipDefinition,
    EmainplaceModeDefinition,
    GlobalWeightDecayDefinition,
    GradSumDecay,
    WeightDecayMode,
)

# The native algorithm, and its momentum slots: their names in `get_optimizer_state`, and whether they are row-wise.
_ALGORITHMS: dict[EmbOptimType, tuple[str, dict[str, bool]]] = {
    EmbOptimType.NONE: ("sgd", {}),
    EmbOptimType.EXACT_SGD: ("sgd", {}),
    EmbOptimType.LARS_SGD: ("lars_sgd", {"momentum_buffer": False}),
    EmbOptimType.EXACT_ADAGRAD: ("adagrad", {"sum": False}),
    EmbOptimType.EXACT_ROWWISE_ADAGRAD: ("rowwise_adagrad", {"sum": True}),
    EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD: ("rowwise_adagrad", {"sum": True}),
    EmbOptimType.ADAM: ("adam", {"exp_avg": False, "exp_avg_sq": False}),
    EmbOptimType.LAMB: ("lamb", {"exp_avg": False, "exp_avg_sq": False}),
    EmbOptimType.PARTIAL_ROWWISE_ADAM: ("partial_rowwise_adam", {"exp_avg": False, "exp_avg_sq": True}),
    EmbOptimType.PARTIAL_ROWWISE_LAMB: ("partial_rowwise_lamb", {"exp_avg": False, "exp_avg_sq": True}),
}
# In the order of `CounterWeightDecayMode`, whose first three are those of `WeightDecayMode`, and of `LearningRateMode`.
_DECAY_MODES = ["none", "l2", "decoupled", "adagrad_w"]
_RATE_MODES = ["equal", "favor_rare", "favor_frequent", "count_only"]


def decay_settings(
    mode: WeightDecayMode,
    counter: CounterBasedRegularizationDefinition | None,
    cow_clip: CowClipDefinition | None,
    global_decay: GlobalWeightDecayDefinition | None,
) -> dict[str, Any]:
    """Three of the modes have a definition, and each of those needs its own and no other."""
    definitions = {
        WeightDecayMode.COUNTER: ("counter_based_regularization", counter),
        WeightDecayMode.COWCLIP: ("cowclip_regularization", cow_clip),
        WeightDecayMode.DECOUPLE_GLOBAL: ("global_weight_decay", global_decay),
    }
    for own, (name, definition) in definitions.items():
        if (mode == own) != (definition is not None):
            raise ValueError(
                f"`{name}` must be given if and only if `weight_decay_mode` is {own.name}, which is {mode.name}"
            )
    if counter is not None:
        require_defaults(grad_sum_decay=(counter.grad_sum_decay, GradSumDecay.NO_DECAY))
        return {
            "weight_decay_mode": _DECAY_MODES[counter.counter_weight_decay_mode],
            "counter": {
                "half_life": int(counter.counter_halflife),
                "adjustment_step": int(counter.adjustment_iter),
                "adjustment_bound": counter.adjustment_ub,
                "rate_mode": _RATE_MODES[counter.learning_rate_mode + 1],
                "tail_threshold": counter.tail_id_threshold.val,
                "tail_is_ratio": bool(counter.tail_id_threshold.is_ratio),
                "refresh_interval": max(0, int(counter.max_counter_update_freq)),
            },
        }
    if cow_clip is not None:
        return {
            "weight_decay_mode": _DECAY_MODES[cow_clip.counter_weight_decay_mode],
            "cow_clip": {
                "half_life": int(cow_clip.counter_halflife),
                "coefficient": cow_clip.weight_norm_coefficient,
                "lower_bound": cow_clip.lower_bound,
            },
        }
    if global_decay is not None:
        settings = {"start_step": int(global_decay.start_iter), "lower_bound": global_decay.lower_bound}
        return {"weight_decay_mode": "decoupled", "global_decay": settings}
    return {"weight_decay_mode": _DECAY_MODES[mode]}


class Optimizer:
    """An optimizer's settings as operators take them, and the state that it needs."""

    def __init__(self, kind: EmbOptimType, average: EmainplaceModeDefinition | None, settings: dict[str, Any]) -> None:
        if kind not in _ALGORITHMS:
            names = ", ".join(known.name for known in _ALGORITHMS)
            raise NotImplementedError(f"`optimizer` must be one of {names}, but is {kind!r}")
        algorithm, moments = _ALGORITHMS[kind]
        settings = {"algorithm": algorithm, **settings}
        if kind == EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD:
            average = average or EmainplaceModeDefinition()
            steps = {"interval": int(average.step_ema), "start_step": int(average.step_start)}
            settings["moving_average"] = {**steps, "coefficient": average.step_ema_coef}
        elif average is not None:
            raise ValueError(f"`emainplace_mode` needs EMAINPLACE_ROWWISE_ADAGRAD, but `optimizer` is {kind.name}")
        # Naming the decay that an algorithm has anyway changes nothing.
        built_in = "decoupled" if len(moments) == 2 else "l2" if kind == EmbOptimType.LARS_SGD else "none"
        if settings["weight_decay_mode"] == built_in:
            settings["weight_decay_mode"] = "none"
        self.settings: dict[str, Any] = {}
        self.change(**settings)

        self.counts = "counter" in settings or "cow_clip" in settings
        self.decays_globally = "global_decay" in settings
        self.has_periodic_work = "counter" in settings or "moving_average" in settings
        self.uses_step = len(moments) == 2 or self.counts or self.decays_globally or self.has_periodic_work
        #: The prefix of each state's buffers, its name in `get_optimizer_state`, and whether it is row-wise.
        self.states = [(f"momentum{i + 1}", name, rowwise) for i, (name, rowwise) in enumerate(moments.items())]
        if self.counts or self.decays_globally:
            self.states.append(("prev_iter", "prev_iter", True))
        if self.counts or settings["rowwise_bias_correction"]:
            self.states.append(("row_counter", "row_counter", True))

    def change(self, **settings: Any) -> None:
        """Replace some settings. Nothing changes if the result is invalid."""
        changed = {**self.settings, **settings}
        description = json.dumps(changed, separators=(",", ":"), default=float)
        _native.check_optimizer(description)
        self.settings, self.description = changed, description
        self.max_gradient: float | None = changed["max_gradient"]
