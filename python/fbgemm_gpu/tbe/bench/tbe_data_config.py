"""A benchmark's tables and traffic."""

import dataclasses
import warnings

from ._records import Fields, Record, require_at_least
from .tbe_data_config_param_models import BatchParams, IndicesParams, PoolingParams

__all__ = ["BatchParams", "IndicesParams", "PoolingParams", "TBEDataConfig"]


@dataclasses.dataclass(frozen=True)
class TBEDataConfig(Record):
    """`T` features with `E` rows of dim `D`. `Es`, `Ds` and `indices_params_list` are for each, and prevail."""

    T: int
    E: int
    D: int
    mixed_dim: bool
    weighted: bool
    batch_params: BatchParams
    indices_params: IndicesParams
    pooling_params: PoolingParams
    use_cpu: bool = False
    Es: list[int] | None = None
    Ds: list[int] | None = None
    max_indices: int | None = None
    embedding_specs: list[tuple[int, int]] | None = None
    feature_table_map: list[int] | None = None
    indices_params_list: list[IndicesParams] | None = None

    def __post_init__(self) -> None:
        self.validate()

    @staticmethod
    def complex_fields() -> Fields:
        """The fields that are records themselves, with their classes."""
        return {"batch_params": BatchParams, "indices_params": IndicesParams, "pooling_params": PoolingParams}

    @classmethod
    def from_dict(cls, data: Fields) -> "TBEDataConfig":
        """Keys that are no fields are passed over, with a warning."""
        known = {field.name for field in dataclasses.fields(cls)}
        if unknown := sorted(data.keys() - known):
            warnings.warn(f"a TBEDataConfig has no fields {unknown}", stacklevel=2)
        fields = {name: data[name] for name in data.keys() & known}
        for name, kind in cls.complex_fields().items():
            if isinstance(fields.get(name), dict):
                fields[name] = kind.from_dict(fields[name])
        if per_feature := fields.get("indices_params_list"):
            parsed = (IndicesParams.from_dict(own) if isinstance(own, dict) else own for own in per_feature)
            fields["indices_params_list"] = list(parsed)
        if specs := fields.get("embedding_specs"):
            fields["embedding_specs"] = [tuple(spec) for spec in specs]
        return cls(**fields)

    def validate(self) -> "TBEDataConfig":
        require_at_least(1, T=self.T, E=self.E, D=self.D, Es=self.Es, Ds=self.Ds)
        per_feature = {
            "Es": self.Es,
            "Ds": self.Ds,
            "Bs": self.batch_params.Bs,
            "Ls": self.pooling_params.Ls,
            "indices_params_list": self.indices_params_list,
        }
        for name, values in per_feature.items():
            if values is not None and len(values) != self.T:
                raise ValueError(f"`{name}` must have {self.T} entries, but has {len(values)}")
        if self.Es and self.Ds and self.max_indices not in (None, sum(self.Es) - 1):
            raise ValueError(f"`max_indices` must be one less than the sum of `Es`, but is {self.max_indices}")
        self.batch_params.validate()
        self.pooling_params.validate()
        for indices in [self.indices_params, *(self.indices_params_list or [])]:
            indices.validate()
        return self

    def variable_B(self) -> bool:
        return self.batch_params.sigma_B is not None

    def variable_L(self) -> bool:
        return self.pooling_params.sigma_L is not None
