"""Small tools for programs around the package."""

from .context import updated_env
from .filestore import FileStore
from .torch_library import TorchLibraryFragment

__all__ = ["FileStore", "TorchLibraryFragment", "updated_env"]
