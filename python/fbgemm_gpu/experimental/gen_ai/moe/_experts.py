"""The weights of the experts."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

#: By a weight's name: a function of its empty tensor that gives its values, or its FP8 codes and their scales.
InitMethods = Mapping[str, Callable[[Tensor], Tensor | tuple[Tensor, Tensor]]]
Built = TypeVar("Built", bound="Experts")
Part = TypeVar("Part")


class ScaledParameter(torch.nn.Parameter):
    """Weights without a gradient. FP8 ones have a scale for each output."""

    def __new__(cls, data: Tensor, scale: Tensor | None = None) -> "ScaledParameter":
        return Tensor._make_subclass(cls, data, False)

    def __init__(self, data: Tensor, scale: Tensor | None = None) -> None:
        self._scale = scale

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self.data, self._scale)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ScaledParameter":
        return type(self)(self.data.clone(), None if self._scale is None else self._scale.clone())

    @property
    def weights(self) -> Tensor:
        return self.data

    @property
    def is_scaled(self) -> bool:
        return self._scale is not None

    @property
    def scales(self) -> Tensor:
        if self._scale is None:
            raise RuntimeError(f"these weights of {self.dtype} have no scales")
        return self._scale

    @scales.setter
    def scales(self, s: Tensor) -> None:
        self._scale = s


def init_params(key: str, param: ScaledParameter, init_methods: InitMethods) -> None:
    """Fills a parameter by its method, or else with Kaiming's uniform distribution."""
    if key not in init_methods:
        torch.nn.init.kaiming_uniform_(param)
        return
    made = init_methods[key](param.data)
    if isinstance(made, Tensor):
        param.data = made
    else:
        param.data, param.scales = made


def new_parameter(key: str, shape: tuple[int, ...], dtype: torch.dtype, methods: InitMethods | None) -> ScaledParameter:
    parameter = ScaledParameter(torch.empty(shape, dtype=dtype))
    init_params(key, parameter, methods or {})
    return parameter


def built(part: Part | None) -> Part:
    if part is None:
        raise RuntimeError("the layer has no weights until `build` is called")
    return part


def _stacked(*parts: ScaledParameter, transposed: bool) -> ScaledParameter:
    """The parts' outputs one after another, as the rows of the GEMMs' `w`."""
    kinds = {(part.dtype, part.is_scaled) for part in parts}
    if len(kinds) > 1:
        raise ValueError(f"`init_methods` must give both inner weights one type, with scales or without, not {kinds}")
    rows = torch.cat([part.weights.mT if transposed else part.weights for part in parts], -2)
    scales = torch.cat([part.scales for part in parts], -1) if parts[0].is_scaled else None
    return ScaledParameter(rows.contiguous(), scales)


def _loaded(key: str, given: Tensor, own: Tensor, metadata: Mapping[str, Any]) -> Tensor:
    if given.shape != own.shape:
        raise RuntimeError(f"{key} must have shape {list(own.shape)}, but has {list(given.shape)}")
    return given if metadata.get("assign_to_params_buffers") else own.copy_(given)


class Experts(torch.nn.Module, metaclass=abc.ABCMeta):
    """SwiGLU layers. Each of `mp_size` model-parallel ranks has its share of `hidden_dim`.

    Scales move with their weights, and are in `state_dict` as `_w13_scales` and `_w2_scales`.
    """

    def __init__(self, dim: int, hidden_dim: int, mp_size: int = 1) -> None:
        super().__init__()
        if hidden_dim % mp_size:
            raise ValueError(f"`hidden_dim` must be a multiple of the {mp_size} ranks, but is {hidden_dim}")
        self.dim = dim
        self.hidden_dim = hidden_dim
        self.divide_factor = mp_size
        self.dtype = torch.get_default_dtype()
        self._w13: ScaledParameter | None = None
        self._w2: ScaledParameter | None = None

    @abc.abstractmethod
    def build(self: Built, init_methods: InitMethods | None = None) -> Built:
        """Makes the weights, on the default device."""

    @property
    def w13(self) -> ScaledParameter:
        """The rows that go through SiLU, and then those that multiply them."""
        return built(self._w13)

    @property
    def w2(self) -> ScaledParameter:
        return built(self._w2)

    @property
    def is_fp8_rowwise(self) -> bool:
        return self.w13.dtype == torch.float8_e4m3fn

    def _weights(self) -> list[tuple[str, ScaledParameter]]:
        return [(name, own) for name, own in (("_w13", self._w13), ("_w2", self._w2)) if own is not None]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Experts":
        for name, parameter in self._weights():
            if parameter.is_scaled:
                # As integers, the codes and scales follow a change of device, but not one of type.
                codes = fn(parameter.weights.view(torch.uint8)).view(parameter.dtype)
                scales = fn(parameter.scales.float().view(torch.int32)).view(torch.float32)
                setattr(self, name, ScaledParameter(codes, scales))
            else:
                setattr(self, name, ScaledParameter(fn(parameter.weights)))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({f"{prefix}{name}_scales": own.scales for name, own in self._weights() if own.is_scaled})

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool, missing_keys: list[str], *rest: Any
    ) -> None:
        before = self._weights()
        for name, parameter in before:
            key = f"{prefix}{name}_scales"
            if parameter.is_scaled and key in state_dict:
                parameter.scales = _loaded(key, state_dict.pop(key), parameter.scales, local_metadata)
            elif parameter.is_scaled:
                missing_keys.append(key)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing_keys, *rest)
        for name, parameter in before:
            # Under `assign=True`, torch has put a plain parameter here.
            if getattr(self, name) is not parameter:
                setattr(self, name, ScaledParameter(getattr(self, name).data, parameter._scale))


class RoutedExperts(Experts):
    """This rank's experts. `init_methods` may have `moe_w_in_eDF`, `moe_w_swiglu_eDF` and `moe_w_out_eFD`."""

    def __init__(self, num_local_experts: int, dim: int, hidden_dim: int, mp_size: int = 1) -> None:
        super().__init__(dim, hidden_dim, mp_size)
        self.num_local_experts = num_local_experts

    def build(self, init_methods: InitMethods | None = None) -> "RoutedExperts":
        count = self.num_local_experts
        hidden = self.hidden_dim // self.divide_factor
        first = new_parameter("moe_w_in_eDF", (count, self.dim, hidden), self.dtype, init_methods)
        second = new_parameter("moe_w_out_eFD", (count, hidden, self.dim), self.dtype, init_methods)
        gate = new_parameter("moe_w_swiglu_eDF", (count, self.dim, hidden), self.dtype, init_methods)
        self._w13 = _stacked(first, gate, transposed=True)
        self._w2 = _stacked(second, transposed=True)
        return self


class SharedExperts(Experts):
    """The expert of every token. `init_methods` may have `w_in_shared_FD`, `w_swiglu_FD` and `w_out_shared_DF`."""

    def build(self, init_methods: InitMethods | None = None) -> "SharedExperts":
        hidden = self.hidden_dim // self.divide_factor
        first = new_parameter("w_in_shared_FD", (hidden, self.dim), self.dtype, init_methods)
        second = new_parameter("w_out_shared_DF", (self.dim, hidden), self.dtype, init_methods)
        gate = new_parameter("w_swiglu_FD", (hidden, self.dim), self.dtype, init_methods)
        self._w13 = _stacked(first, gate, transposed=False)
        self._w2 = _stacked(second, transposed=False)
        return self
