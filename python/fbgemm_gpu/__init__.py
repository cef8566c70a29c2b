"""fbgemm-rs: an independent implementation of FBGEMM_GPU. Importing it registers `torch.ops.fbgemm`."""

from . import _checks

_checks.check_files()
_checks.check_torch()

from torch import version as _version  # noqa: E402

from . import _classes, _library, _native, _operators, amp, faults, sparse_ops  # noqa: E402, F401
from ._tbe import fakes as _fakes  # noqa: E402, F401
from ._tbe import watch as _watch  # noqa: E402, F401

_classes.load_when_missed()

open_source: bool = True
#: The release of FBGEMM_GPU whose interface this has, which is what programs that read it want to know.
__version__: str = "1.9.0"
__target__: str = "default"
__variant__: str = "rocm" if _version.hip else "cuda" if _version.cuda else "cpu"
fbgemm_rs_version: str = _native.VERSION

__all__ = ["amp", "classes_path", "faults", "fbgemm_rs_version", "library_path", "open_source", "sparse_ops"]


def library_path() -> str:
    """The shared library with the operators, which a C++ program can load without Python."""
    return _library.PATH


def classes_path() -> str:
    """The shared library with `torch.classes.fbgemm`, for the installed torch. It is built if need be, and loaded."""
    return _classes.load()
