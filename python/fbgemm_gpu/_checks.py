"""Turns a broken installation into a plain message, before any native code loads.

`_fbgemm_rs_guard` runs this file without its package, so it imports nothing of that.
"""

import re
from pathlib import Path

_OLDEST_TORCH = (2, 11)
_REPAIR = "Run `pip uninstall fbgemm-gpu fbgemm-gpu-cpu fbgemm-gpu-genai fbgemm-rs`, then install one of them."


def check_files() -> None:
    """Installers let FBGEMM and this package overwrite and delete each other's files."""
    directory = Path(__file__).parent
    foreign = [*sorted(directory.glob("fbgemm*.so")), *directory.glob("docs/target.*.json.py")]
    if foreign:
        raise ImportError(
            f"{directory} holds files of both fbgemm-rs and FBGEMM_GPU, such as {foreign[0].name}, which cannot work. "
            + _REPAIR
        )
    if not (directory / "__init__.py").exists():
        raise ImportError(
            f"{directory} lacks files of fbgemm-rs, which happens when FBGEMM_GPU is uninstalled after it. " + _REPAIR
        )


def check_torch() -> None:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise ImportError("fbgemm-rs needs torch 2.11 or later: run `pip install torch`.") from error
    if tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2]) < _OLDEST_TORCH:
        raise ImportError(
            f"fbgemm-rs needs torch 2.11 or later, but this is torch {torch.__version__}: "
            "run `pip install --upgrade torch`."
        )
