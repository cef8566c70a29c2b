"""MSLK's operators and quantizers, on the kernels of fbgemm-rs. Importing this defines `torch.ops.mslk`.

It is a single file, where MSLK is a folder. So an installer never overwrites or deletes the files of one for the other,
and where both are installed, Python imports MSLK.
"""

import importlib

import fbgemm_gpu._mslk

open_source: bool = True
#: The release of MSLK whose interface this has.
__version__: str = "1.1.0"
__target__: str = "default"
__variant__: str = fbgemm_gpu.__variant__
fbgemm_rs_version: str = fbgemm_gpu.fbgemm_rs_version

__path__ = list(fbgemm_gpu._mslk.__path__)

importlib.import_module("mslk._operators")
