"""`torch.classes.fbgemm`, which the models that FBGEMM has saved need.

torch's stable C interface cannot register a class. So `classes.cpp` is compiled against the installed torch when a
class is first missed, and cached. torch has no hook for that, so its functions that look classes up are wrapped.
"""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_SOURCE = Path(__file__).with_name("classes.cpp")
#: torch's errors have these words for a class that it lacks.
_MISSED = [
    f"{namespace}.{name}"
    for namespace in ("torch.classes.fbgemm", "class 'fbgemm")
    for name in ("AtomicCounter", "TensorQueue", "PrunedMapCPU")
]
#: The functions of `torch._C` behind `torch.classes`, `torch.jit.load`, `torch.package` and `torch.export.load`.
_FINDERS = (
    "_get_custom_class_python_wrapper",
    "import_ir_module",
    "import_ir_module_from_buffer",
    "_import_ir_module_from_package",
    "_pickle_load_obj",
)
_loading = threading.Lock()
_at_exit = contextlib.ExitStack()


def _cache_folder() -> Path:
    if named := os.environ.get("FBGEMM_RS_CACHE"):
        return Path(named, "classes")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fbgemm-rs", "classes")


def _file_name() -> str:
    """It leaves out the compiler and all paths, so that a cache can be copied to a machine without a compiler."""
    built_for = f"{torch.__version__} {torch.version.git_version} {platform.machine()} {platform.libc_ver()}"
    digest = hashlib.sha256(_SOURCE.read_bytes() + built_for.encode()).hexdigest()
    return f"libfbgemm_classes-{digest[:16]}.so"


def _compile(library: Path) -> None:
    root = Path(torch.__file__).parent
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    unfinished = library.with_suffix(f".{platform.node()}.{os.getpid()}")
    command = [*compiler, "-std=c++20", "-O1", "-w", "-shared", "-fPIC", str(_SOURCE), "-o", str(unfinished)]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    command += [
        f"-I{root}/include",
        f"-I{root}/include/torch/csrc/api/include",
        f"-L{root}/lib",
        "-ltorch_cpu",
        "-lc10",
    ]
    # conda has torch's headers in its environment's own folder.
    for folder in ("include", "include/torch/csrc/api/include"):
        command += ["-idirafter", f"{sys.base_prefix}/{folder}"]
    failure = (
        "fbgemm-rs builds `torch.classes.fbgemm` on first use, which needs a C++20 compiler. Install one or name it in "
        f"`CXX`, or copy the file of `fbgemm_gpu.classes_path()` from a machine with this torch to {library}"
    )
    logging.getLogger(__name__).warning("fbgemm_gpu: building `torch.classes.fbgemm`, once for this torch")
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise RuntimeError(f"{failure}. `{compiler[0]}` cannot be run: {error.strerror}") from None
    if done.returncode != 0:
        raise RuntimeError(f"{failure}. `{shlex.join(command)}` has failed:\n{done.stderr[-4000:]}")
    with unfinished.open("rb") as file:
        os.fsync(file.fileno())
    unfinished.replace(library)


def _built() -> Path:
    library = _cache_folder() / _file_name()
    if library.exists():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        lock = library.with_suffix(".lock").open("w")
    except OSError:
        # A cache that cannot be written costs a compilation for each process.
        library = Path(_at_exit.enter_context(tempfile.TemporaryDirectory()), library.name)
        lock = library.with_suffix(".lock").open("w")
    with lock:
        # Ranks that start together wait for the first. Without locks each builds its own, and one of them stays.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(library)
    return library


@functools.cache
def _loaded() -> str:
    library = _built()
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        raise RuntimeError(f"`torch.classes.fbgemm` cannot be loaded. Delete the file to rebuild it: {error}") from None
    return str(library)


def load() -> str:
    """Registers the classes, and returns their library."""
    with _loading:
        return _loaded()


def _retrying(find: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(find)
    def with_classes(*arguments: Any, **keywords: Any) -> Any:
        try:
            return find(*arguments, **keywords)
        except RuntimeError as error:
            if not any(words in str(error) for words in _MISSED):
                raise
        load()
        # The first attempt may have defined some of the model's types.
        unit = torch._C.CompilationUnit
        return find(*(unit() if isinstance(own, unit) else own for own in arguments), **keywords)

    return with_classes


def load_when_missed() -> None:
    for name in _FINDERS:
        if hasattr(torch._C, name):
            setattr(torch._C, name, _retrying(getattr(torch._C, name)))
    loader: Any = torch._C._aoti.AOTIModelPackageLoader
    loader.__init__ = _retrying(loader.__init__)
