"""Translates FBGEMM's optimizer arguments into the native optimizer's settings."""

import json
import math
import warnings
import zlib
from typing import Any

import torch

from .. import _native
from ..split_embedding_configs import EmbOptimType, SparseType
from .definitions import (
    CounterBasedRegularizationDefinition,
    CowClipDefinition,
    EmainplaceModeDefinition,
    EnsembleModeDefinition,
    GlobalWeightDecayDefinition,
    GradSumDecay,
    StepMode,
    WeightDecayMode,
)
from .plan import type_name

_ALGORITHMS = {
    EmbOptimType.NONE: "sgd",
    EmbOptimType.EXACT_SGD: "sgd",
    EmbOptimType.LARS_SGD: "lars_sgd",
    EmbOptimType.EXACT_ADAGRAD: "adagrad",
    EmbOptimType.EXACT_ROWWISE_ADAGRAD: "rowwise_adagrad",
    EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD: "rowwise_adagrad",
    EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD: "rowwise_adagrad",
    EmbOptimType.ROWWISE_RMSPROP_AR: "rowwise_rmsprop",
    EmbOptimType.ADAM: "adam",
    EmbOptimType.LAMB: "lamb",
    EmbOptimType.PARTIAL_ROWWISE_ADAM: "partial_rowwise_adam",
    EmbOptimType.PARTIAL_ROWWISE_LAMB: "partial_rowwise_lamb",
}
#: The name of `momentum1` in `get_optimizer_state`, unless it is "exp_avg".
_FIRST_MOMENTS = {"lars_sgd": "momentum_buffer", "adagrad": "sum", "rowwise_adagrad": "sum", "rowwise_rmsprop": "sum"}
_STATE_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# In the order of `CounterWeightDecayMode`, whose first three are those of `WeightDecayMode`, and of `LearningRateMode`.
DECAY_MODES = ["none", "l2", "decoupled", "adagrad_w"]
RATE_MODES = ["equal", "favor_rare", "favor_frequent", "count_only"]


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
        if GradSumDecay(counter.grad_sum_decay) != GradSumDecay.NO_DECAY:
            warnings.warn("`grad_sum_decay` has no effect: the sum of squares never decays, as in FBGEMM", stacklevel=3)
        return {
            "weight_decay_mode": DECAY_MODES[counter.counter_weight_decay_mode],
            "counter": {
                "half_life": int(counter.counter_halflife),
                "adjustment_step": int(counter.adjustment_iter),
                "adjustment_bound": counter.adjustment_ub,
                "rate_mode": RATE_MODES[counter.learning_rate_mode + 1],
                "tail_threshold": counter.tail_id_threshold.val,
                "tail_is_ratio": bool(counter.tail_id_threshold.is_ratio),
                "refresh_interval": max(0, int(counter.max_counter_update_freq)),
            },
        }
    if cow_clip is not None:
        return {
            "weight_decay_mode": DECAY_MODES[cow_clip.counter_weight_decay_mode],
            "cow_clip": {
                "half_life": int(cow_clip.counter_halflife),
                "coefficient": cow_clip.weight_norm_coefficient,
                "lower_bound": cow_clip.lower_bound,
            },
        }
    if global_decay is not None:
        settings = {"start_step": int(global_decay.start_iter), "lower_bound": global_decay.lower_bound}
        return {"weight_decay_mode": "decoupled", "global_decay": settings}
    return {"weight_decay_mode": DECAY_MODES[mode]}


def moving_average_settings(mode: EmainplaceModeDefinition) -> dict[str, Any]:
    return {"interval": int(mode.step_ema), "start_step": int(mode.step_start), "coefficient": mode.step_ema_coef}


def ensemble_settings(mode: EnsembleModeDefinition) -> dict[str, Any]:
    return {
        "average_interval": int(mode.step_ema),
        "swap_interval": int(mode.step_swap),
        "start_step": int(mode.step_start),
        "coefficient": mode.step_ema_coef,
        "resets": StepMode(int(mode.step_mode)) == StepMode.NONE,
    }


def average_settings(
    kind: EmbOptimType, moving: EmainplaceModeDefinition | None = None, ensemble: EnsembleModeDefinition | None = None
) -> dict[str, Any]:
    """Two optimizers have a definition, which no other takes."""
    for name, definition, own in (
        ("emainplace_mode", moving, EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD),
        ("ensemble_mode", ensemble, EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD),
    ):
        if definition is not None and kind != own:
            raise ValueError(f"`{name}` needs {own.name}, but `optimizer` is {kind.name}")
    if kind == EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD:
        return {"moving_average": moving_average_settings(moving or EmainplaceModeDefinition())}
    if kind == EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD:
        return {"ensemble": ensemble_settings(ensemble or EnsembleModeDefinition())}
    return {}


def _state_settings(settings: dict[str, Any], dtypes: dict[str, SparseType]) -> dict[str, str]:
    """Frameworks name both moments whatever the optimizer, so one that it lacks is left out."""
    if unknown := sorted(dtypes.keys() - {"momentum1", "momentum2"}):
        raise ValueError(
            f"the keys of `optimizer_state_dtypes` must be momentum1 or momentum2, but one is {unknown[0]!r}"
        )
    slots = {slot for slot, _ in _native.OptimizerFacts(_describe(settings)).states}
    if "ensemble" in settings:
        # As in FBGEMM, only an ensemble's average takes the type.
        slots.remove("momentum1")
    chosen = {slot: dtype for slot, dtype in dtypes.items() if slot in slots and dtype != SparseType.FP32}
    return {f"{slot}_dtype": type_name("optimizer_state_dtypes", dtype) for slot, dtype in sorted(chosen.items())}


def _describe(settings: dict[str, Any]) -> str:
    return json.dumps(settings, separators=(",", ":"), default=float)


class Optimizer:
    """An optimizer's settings as operators take them, and the state that it needs."""

    def __init__(
        self,
        kind: EmbOptimType,
        average: EmainplaceModeDefinition | None,
        settings: dict[str, Any],
        ensemble: EnsembleModeDefinition | None = None,
        state_dtypes: dict[str, SparseType] | None = None,
    ) -> None:
        if kind not in _ALGORITHMS:
            names = ", ".join(known.name for known in _ALGORITHMS)
            raise NotImplementedError(f"`optimizer` must be one of {names}, but is {kind!r}")
        algorithm = _ALGORITHMS[kind]
        settings = {"algorithm": algorithm, **settings, **average_settings(kind, average, ensemble)}
        self._has_warned = False
        self._drop_unused_mode(settings)
        if settings["max_gradient"] == math.inf:
            settings["max_gradient"] = None
        if state_dtypes:
            settings.update(_state_settings(settings, state_dtypes))
        self._warn(self._set(settings))

    def _drop_unused_mode(self, settings: dict[str, Any]) -> None:
        """As in FBGEMM, only row-wise Adagrad has a choice of weight decay."""
        algorithm = settings["algorithm"]
        mode = settings["weight_decay_mode"]
        if algorithm == "rowwise_adagrad" or mode not in ("l2", "decoupled"):
            return
        settings["weight_decay_mode"] = "none"
        built_in = "decoupled" if algorithm.endswith(("adam", "lamb")) else "l2" if algorithm == "lars_sgd" else mode
        if mode != built_in and settings["weight_decay"]:
            self._warn(f"`weight_decay_mode` has no effect: the decay of {algorithm} is {built_in}, as in FBGEMM")

    def __getstate__(self) -> dict[str, Any]:
        return {"settings": self.settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._has_warned = self._set(state["settings"]) is not None

    def _set(self, settings: dict[str, Any]) -> str | None:
        """Returns what to say of a setting without effect. Nothing changes if the settings are invalid."""
        description = _describe(settings)
        facts = _native.OptimizerFacts(description)
        self.settings = settings
        self.description = description
        self.counts = facts.counts
        self.uses_step = facts.uses_step
        self.corrects_by_step = facts.corrects_by_step
        self.decays_globally = "global_decay" in settings
        self.averages = "moving_average" in settings or "ensemble" in settings
        is_adagrad_w = "counter" in settings and settings["weight_decay_mode"] == "adagrad_w"
        #: Whether `get_optimizer_state`, and so TorchRec's checkpoint, has the step.
        self.shows_step = self.decays_globally or "rmsprop" in settings or is_adagrad_w
        self._rounds_state = facts.rounds_state
        #: The numbers that can change during training, as kernels read them.
        self.hyper_parameters = facts.hyper_parameters
        names = {
            "momentum1": _FIRST_MOMENTS.get(settings["algorithm"], "exp_avg"),
            "momentum2": "sparse_ema" if "ensemble" in settings else "exp_avg_sq",
        }
        #: The prefix of each state's buffers, its name in `get_optimizer_state`, and whether it is row-wise.
        self.states = [(slot, names.get(slot, slot), rowwise) for slot, rowwise in facts.states]
        return facts.warning

    def state_dtype(self, slot: str) -> torch.dtype:
        return _STATE_TYPES[self.settings.get(f"{slot}_dtype", "f32")]

    def _warn(self, warning: str | None) -> None:
        if warning is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(warning, stacklevel=4)

    def change(self, numbers: dict[str, float]) -> None:
        """Replace some hyper-parameters. Nothing changes if any is unknown or invalid."""
        changes: dict[str, Any] = dict(numbers)
        nested = {}
        if "lower_bound" in changes and self.decays_globally:
            nested["global_decay"] = {**self.settings["global_decay"], "lower_bound": changes.pop("lower_bound")}
        if unknown := sorted(changes.keys() - {"eps", "beta1", "beta2", "weight_decay"}):
            raise NotImplementedError(f"this optimizer has no hyper-parameter {unknown[0]!r} that can be changed")
        self._warn(self._set({**self.settings, **changes, **nested}))

    def first_counter(self, fingerprint: int, dtype: torch.dtype) -> int | None:
        """Where the counter of the rounding noise starts, or None if rows of this type and their state get none.

        It follows `torch.manual_seed` without drawing from its generator.
        """
        if (dtype == torch.float32 and not self._rounds_state) or not self.settings["stochastic_rounding"]:
            return None
        return zlib.crc32((torch.initial_seed() ^ fingerprint).to_bytes(8, "little"))


def missing_step_error() -> RuntimeError:
    return RuntimeError(
        "the optimizer's moments have been loaded, but its step number has not, and updates would be wrong without it: "
        "call `set_optimizer_step` with the number of updates so far, on the module or on TorchRec's fused optimizer"
    )
