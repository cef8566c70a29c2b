"""Reads a `TBEDataConfig` from a file or from a command's options."""

import ast
import enum
from pathlib import Path
from typing import Any

import torch

from ._records import DISTRIBUTIONS, Command, with_options
from .tbe_data_config import BatchParams, IndicesParams, PoolingParams, TBEDataConfig

__all__ = ["TBEDataConfigHelperText", "TBEDataConfigLoader"]


class TBEDataConfigHelperText(enum.Enum):
    """The help of the loader's options."""

    TBE_CONFIG = "A JSON or YAML file, in place of the other --tbe options"
    TBE_NUM_TABLES = "The number of features"
    TBE_NUM_EMBEDDINGS = "The rows of a table"
    TBE_EMBEDDING_DIM = "The embedding dim"
    TBE_MIXED_DIM = "Draw each table's dim at random"
    TBE_WEIGHTED = "Give each index a weight"
    TBE_BATCH_SIZE = "The samples in a batch"
    TBE_BATCH_VBE_SIGMA = "The spread of variable batch sizes"
    TBE_BATCH_VBE_DIST = "The distribution of variable batch sizes"
    TBE_BATCH_VBE_RANKS = "The ranks that have a batch size of their own"
    TBE_INDICES_HITTERS = "The shares of the hottest rows, such as 0.1,0.05"
    TBE_INDICES_ZIPF = "q and s of the other rows' Zipf law"
    TBE_INDICES_DTYPE = "The bits of an index"
    TBE_OFFSETS_DTYPE = "The bits of an offset"
    TBE_POOLING_SIZE = "The indices in a bag"
    TBE_POOLING_VL_SIGMA = "The spread of variable bag lengths"
    TBE_POOLING_VL_DIST = "The distribution of variable bag lengths"
    TBE_EMBEDDING_SPECS = "The rows and dim of each table, such as [(100, 8), (50, 4)]"
    TBE_FEATURE_TABLE_MAP = "The table of each feature, such as 0,0,1"


_HELP = {member.name.removeprefix("TBE_").lower(): member.value for member in TBEDataConfigHelperText} | {
    "num_embeddings_list": "The rows of each feature's table, such as 100,50",
    "embedding_dim_list": "The dim of each feature, such as 8,4",
    "batch_sizes_list": "The batch size of each feature, such as 512,256",
    "max_indices": "The last row of all tables together",
}
#: The type and the default of each option.
_OPTIONS: dict[str, tuple[Any, Any]] = {
    "config": (str, None),
    "num_tables": (int, 32),
    "num_embeddings": (int, 100_000),
    "num_embeddings_list": (str, None),
    "embedding_dim": (int, 128),
    "embedding_dim_list": (str, None),
    "mixed_dim": (bool, False),
    "weighted": (bool, False),
    "max_indices": (int, None),
    "batch_size": (int, 512),
    "batch_sizes_list": (str, None),
    "batch_vbe_sigma": (int, None),
    "batch_vbe_dist": (list(DISTRIBUTIONS), None),
    "batch_vbe_ranks": (int, None),
    "indices_hitters": (str, ""),
    "indices_zipf": ((float, float), (0.1, 0.1)),
    "indices_dtype": (["32", "64"], "64"),
    "offsets_dtype": (["32", "64"], "64"),
    "pooling_size": (int, 20),
    "pooling_vl_sigma": (int, None),
    "pooling_vl_dist": (list(DISTRIBUTIONS), None),
    "embedding_specs": (str, None),
    "feature_table_map": (str, None),
}


def _integers(text: str | None) -> list[int] | None:
    return None if text is None else [int(word) for word in text.split(",")]


def _mean(numbers: list[int] | None, otherwise: int) -> int:
    return sum(numbers) // len(numbers) if numbers else otherwise


def _shapes(text: str | None) -> list[tuple[int, int]] | None:
    """Each tuple may go on with a location and a device."""
    if text is None:
        return None
    try:
        tuples = [node.elts for node in ast.walk(ast.parse(text.strip())) if isinstance(node, ast.Tuple)]
        shapes = [own[:2] for own in tuples if not isinstance(own[0], ast.Tuple)]
        return [(int(ast.literal_eval(rows)), int(ast.literal_eval(dim))) for rows, dim in shapes]
    except (SyntaxError, ValueError, IndexError) as error:
        raise ValueError(f"--tbe-embedding-specs must be like [(100, 8), (50, 4)], but is {text!r}") from error


class TBEDataConfigLoader:
    """`options` adds the `--tbe-*` options to a `click` command, and `load` reads them from its context."""

    @classmethod
    def options(cls, func: Command) -> Command:
        options = [(f"--tbe-{name.replace('_', '-')}", *rest, _HELP[name]) for name, rest in _OPTIONS.items()]
        return with_options(func, options)

    @classmethod
    def load(cls, context: Any) -> TBEDataConfig:
        file = context.params["tbe_config"]
        return cls.load_from_context(context) if file is None else cls.load_from_file(file)

    @classmethod
    def load_from_file(cls, filepath: str) -> TBEDataConfig:
        """A name that ends in `.yaml` or `.yml` needs PyYAML. Any other file is JSON."""
        file = Path(filepath)
        if file.suffix.lower() not in (".yaml", ".yml"):
            return TBEDataConfig.from_json(file.read_bytes())
        import yaml

        return TBEDataConfig.from_dict(yaml.safe_load(file.read_bytes()))

    @classmethod
    def load_from_context(cls, context: Any) -> TBEDataConfig:
        given = {name: context.params[f"tbe_{name}"] for name in _OPTIONS}
        Es, Ds, Bs = (_integers(given[f"{name}_list"]) for name in ("num_embeddings", "embedding_dim", "batch_sizes"))
        hitters = torch.tensor([float(share) for share in given["indices_hitters"].split(",") if share])
        dtypes = [getattr(torch, f"int{given[name]}") for name in ("indices_dtype", "offsets_dtype")]
        variation = [given[f"batch_vbe_{name}"] for name in ("sigma", "dist", "ranks")]
        return TBEDataConfig(
            T=len(Es) if Es else given["num_tables"],
            E=_mean(Es, given["num_embeddings"]),
            D=_mean(Ds, given["embedding_dim"]),
            mixed_dim=given["mixed_dim"],
            weighted=given["weighted"],
            batch_params=BatchParams(_mean(Bs, given["batch_size"]), variation[0], variation[1], variation[2], Bs),
            indices_params=IndicesParams(hitters, *given["indices_zipf"], *dtypes),
            pooling_params=PoolingParams(given["pooling_size"], given["pooling_vl_sigma"], given["pooling_vl_dist"]),
            use_cpu=not torch.cuda.is_available(),
            Es=Es,
            Ds=Ds,
            max_indices=given["max_indices"],
            embedding_specs=_shapes(given["embedding_specs"]),
            feature_table_map=_integers(given["feature_table_map"]),
        )
