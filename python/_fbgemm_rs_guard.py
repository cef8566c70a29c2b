"""Checks the files of `fbgemm_gpu` when it is imported, even if FBGEMM's `__init__.py` has replaced ours, and
supplies the package `hstu` if no other does.

`fbgemm_rs.pth` imports this whenever Python starts, so until then it must cost next to nothing.
"""

import os
import sys


class _Guard:
    """A finder of modules that leaves all finding to the others."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name != "fbgemm_gpu":
            return
        import runpy
        from importlib.machinery import PathFinder

        own = os.path.join(os.path.dirname(os.path.realpath(__file__)), name)
        checks = os.path.join(own, "_checks.py")
        spec = PathFinder.find_spec(name)
        folders = (spec and spec.submodule_search_locations) or []
        # A package that comes earlier on the path has been put there on purpose.
        if own in map(os.path.realpath, folders) and os.path.exists(checks):
            runpy.run_path(checks)["check_files"]()


class _Alias:
    """The last finder. FBGEMM's HSTU build goes by the name `hstu`, but so does another project."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> object:
        if name != "hstu":
            return None
        from importlib.util import spec_from_file_location

        file = os.path.join(os.path.dirname(os.path.realpath(__file__)), "fbgemm_gpu", "_hstu_alias", "__init__.py")
        return spec_from_file_location(name, file) if os.path.exists(file) else None


sys.meta_path.insert(0, _Guard)
sys.meta_path.append(_Alias)  # type: ignore[arg-type]
