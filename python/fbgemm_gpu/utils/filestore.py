"""Files under one directory."""

import io
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch

__all__ = ["FileStore"]


@dataclass(frozen=True)
class FileStore:
    """Paths start at the directory `bucket`, which must exist. The methods that change something return the store."""

    bucket: str

    def __post_init__(self) -> None:
        if not Path(self.bucket).is_dir():
            raise ValueError(f"`bucket` must be a directory, but is {self.bucket!r}")

    def _file(self, path: str) -> Path:
        return Path(f"{self.bucket}/{path}")

    def write(self, path: str, raw_input: BinaryIO | torch.Tensor | Path, ttls: int = 864000) -> "FileStore":
        """Makes a new file of a whole stream, a tensor or another file. As in FBGEMM, it stays, whatever `ttls` is."""
        if isinstance(raw_input, Path):
            with raw_input.open("rb") as source:
                return self.write(path, source)
        if not isinstance(raw_input, torch.Tensor) and not hasattr(raw_input, "read"):
            raise TypeError(f"`raw_input` must be a binary stream, a tensor or a Path, but is a {type(raw_input)}")
        target = self._file(path).open("xb")
        try:
            with target:
                if isinstance(raw_input, torch.Tensor):
                    torch.save(raw_input, target)
                else:
                    raw_input.seek(0)
                    shutil.copyfileobj(raw_input, target)
        except BaseException:
            self.remove(path)
            raise
        return self

    def read(self, path: str) -> io.BytesIO:
        return io.BytesIO(self._file(path).read_bytes())

    def exists(self, path: str) -> bool:
        return self._file(path).exists()

    def remove(self, path: str) -> "FileStore":
        """Deletes a file, if there is one."""
        if self._file(path).is_file():
            self._file(path).unlink()
        return self

    def create_directory(self, path: str) -> "FileStore":
        self._file(path).mkdir(parents=True, exist_ok=True)
        return self

    def remove_directory(self, path: str) -> "FileStore":
        """Deletes a directory, if there is one. It must be empty."""
        if self._file(path).is_dir():
            self._file(path).rmdir()
        return self
