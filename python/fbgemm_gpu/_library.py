"""Loads the shared library, which registers the operators, and calls its other functions.

The library links to nothing of Python. A call is a function's name in crates/torch/src/python, with JSON both ways.
"""

import ctypes
import json
import operator
from pathlib import Path
from typing import Any, NoReturn

import torch  # noqa: F401 (the library looks for libtorch as it loads)

PATH = str(Path(__file__).with_name("libfbgemm_rs.abi3.so"))

try:
    _library = ctypes.CDLL(PATH)
except OSError as error:
    raise ImportError(f"fbgemm-rs cannot load its library: {error}") from error

_call = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)(("fbgemm_rs_call", _library))
# These keep the GIL, which another thread could otherwise take for milliseconds.
_free_reply = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("fbgemm_rs_free_reply", _library))
_release = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(("fbgemm_rs_release", _library))
new_hold = ctypes.PYFUNCTYPE(ctypes.c_int64)(("fbgemm_rs_new_hold", _library))

_EXCEPTIONS = {"Import": ImportError, "Os": OSError, "Runtime": RuntimeError, "Value": ValueError}
_encode = json.JSONEncoder(
    default=lambda value: list(value) if isinstance(value, bytes) else operator.index(value)
).encode


def call(function: str, *arguments: object) -> Any:
    """Bytes go and come as lists of numbers, and floats as text: see `as_float`."""
    address = _call(function.encode(), _encode(arguments).encode())
    try:
        reply = json.loads(ctypes.string_at(address))
    finally:
        _free_reply(address)
    if "Ok" in reply:
        return reply["Ok"]
    ((kind, message),) = reply["Err"].items()
    raise _EXCEPTIONS[kind](message)


def as_float(number: float) -> str:
    """JSON's own numbers are all finite."""
    return repr(float(number))


class Owner:
    """Keeps an object of the library alive. Its attributes are the fields of the reply that made it."""

    #: No object has this number, which stays if making one fails.
    owner = 0

    def __init__(self, reply: dict[str, Any]) -> None:
        vars(self).update(reply)

    def __del__(self, release: Any = _release) -> None:
        # At exit, the module's names may be gone.
        release(self.owner)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")
