"""Calls of the generator of indices. FBGEMM draws other random numbers."""

import torch
from operators import Case

CASES = [
    Case(
        "tbe_generate_indices_from_distribution",
        lambda: (torch.tensor([0.1, 0.05]), 2.75, 0.89, 1000, 50),
        peer=(),
        on_host=(0,),
    )
]
