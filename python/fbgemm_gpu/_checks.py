"""Turns a broken installation into a plain message, before any native code loads."""

import re
from pathlib import Path

_OLDEST_TORCH = (2, 11)


def check_installation() -> None:
    directory = Path(__file__).parent
    foreign = sorted(file.name for file in directory.glob("fbgemm*.so"))
    if foreign:
        raise ImportError(
            f"{directory} holds files of both fbgemm-rs and FBGEMM_GPU, such as {foreign[0]}, which cannot work. "
            "Run `pip uninstall fbgemm-gpu fbgemm-gpu-cpu fbgemm-gpu-genai fbgemm-rs`, then install one of them."
        )
    try:
        import torch
    except ModuleNotFoundError as error:
        raise ImportError("fbgemm-rs needs torch 2.11 or later: run `pip install torch`.") from error
    if tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2]) < _OLDEST_TORCH:
        raise ImportError(
            f"fbgemm-rs needs torch 2.11 or later, but this is torch {torch.__version__}: "
            "run `pip install --upgrade torch`."
        )
