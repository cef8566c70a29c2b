"""The version of a pickled module. `docs/checkpoints.md` says what is promised."""

from typing import Any

import torch

_KEY = "_fbgemm_rs_format"
#: Raise this when an attribute changes its name or meaning, and have `__setstate__` bring older states up to date.
_VERSION = 1


class Versioned(torch.nn.Module):
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), _KEY: _VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        name, version = type(self).__name__, state.get(_KEY)
        if version is None:
            raise RuntimeError(f"this {name} was not pickled by fbgemm-rs: move its `state_dict` instead")
        if version > _VERSION:
            raise RuntimeError(
                f"this {name} has format version {version}, and this release reads {_VERSION}: upgrade fbgemm-rs"
            )
        super().__setstate__({key: value for key, value in state.items() if key != _KEY})
