"""Installs fbgemm-rs and TorchRec by the manual's commands in a new environment, and uses them after each.

The environment borrows the packages of the Python that runs this, so that torch is not installed again.
"""

import argparse
import importlib.metadata
import os
import site
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

TORCHREC = "torchrec==1.6.1"
FBGEMM = "fbgemm-gpu-cpu==1.6.0"
MSLK = "mslk-cuda==1.1.0"
#: What the new environment must not borrow.
OWN_NAMES = ("torchrec", "fbgemm", "_fbgemm", "__pycache__")


class Environment:
    def __init__(self, folder, installer):
        self.folder = folder
        self.installer = installer
        venv.create(folder, symlinks=True)
        self.python = folder / "bin/python"
        (self.site,) = folder.glob("lib/python*/site-packages")
        self.borrow()
        # uv's upgrades reach every requirement.
        constraints = folder / "constraints.txt"
        constraints.write_text(f"torch=={importlib.metadata.version('torch')}\n")
        for_uv = {"UV_CONSTRAINT": str(constraints), "UV_PYTHON": str(folder), "UV_NO_CACHE": "1"}
        self.variables = {**os.environ, **for_uv, "PYTHONPATH": "", "PIP_NO_CACHE_DIR": "1"}
        self.command = [self.python, "-m", "pip"]
        if installer == "uv":
            self.run([*self.command, "install", "--quiet", "uv"])
            self.command = [folder / "bin/uv", "pip"]

    def borrow(self):
        """Installers see records that list no files, so they can neither delete nor overwrite the lender's."""
        links = self.folder / "borrowed"
        links.mkdir()
        (self.site / "borrowed.pth").write_text(f"{links}\n")
        for entry in Path(site.getsitepackages()[0]).iterdir():
            if entry.name.startswith(OWN_NAMES):
                continue
            if entry.suffix != ".dist-info":
                (links / entry.name).symlink_to(entry)
                continue
            record = self.site / entry.name
            record.mkdir()
            (record / "RECORD").touch()
            for name in ("METADATA", "WHEEL"):
                (record / name).write_bytes((entry / name).read_bytes())

    def run(self, command, check=True, **variables):
        print("$", *command, file=sys.stderr)
        environment = {**self.variables, **variables}
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def install(self, *arguments, **variables):
        self.run([*self.command, "install", "--no-compile", *arguments], **variables)

    def uninstall(self, *names):
        self.run([*self.command, "uninstall", *(["--yes"] if self.installer == "pip" else []), *names])

    def version(self, name):
        (found,) = importlib.metadata.distributions(name=name, path=[str(self.site)])
        return found.version

    def assert_works(self):
        self.run([*self.command, "check"])
        assert self.version("fbgemm-gpu").endswith("+rs")
        self.run([self.python, Path(__file__).with_name("train.py"), self.site])

    def assert_mslk_works(self):
        self.run([*self.command, "check"])
        assert self.version("mslk").endswith("+rs")
        self.run([self.python, Path(__file__).with_name("quantize.py"), self.site])

    def assert_import_says(self, words):
        said = self.run([self.python, "-c", "import fbgemm_gpu"], check=False).stderr
        assert "ImportError" in said and words in said, said


def upgrade_torchrec(environment):
    environment.install("--upgrade" if environment.installer == "pip" else "--upgrade-package=torchrec", "torchrec")
    assert f"torchrec=={environment.version('torchrec')}" != TORCHREC
    environment.assert_works()


def install_both(environment, ours, companion):
    """FBGEMM comes second and goes again, and then it comes first."""
    environment.install(FBGEMM)
    environment.assert_import_says("files of both fbgemm-rs and FBGEMM_GPU")
    environment.uninstall("fbgemm-gpu-cpu")
    environment.assert_import_says("lacks files of fbgemm-rs")
    environment.uninstall("fbgemm-gpu", "fbgemm-rs")
    environment.install(FBGEMM)
    environment.install(ours, companion)
    environment.assert_import_says("files of both fbgemm-rs and FBGEMM_GPU")
    environment.uninstall("fbgemm-gpu", "fbgemm-gpu-cpu", "fbgemm-gpu-genai", "fbgemm-rs")


def install_beside_mslk(environment):
    """MSLK comes and goes, and meanwhile is the one that Python finds. It needs a GPU to be imported."""
    environment.install("--no-deps", MSLK)
    code = "import importlib.util; print(importlib.util.find_spec('mslk').origin)"
    origin = environment.run([environment.python, "-c", code]).stdout.strip()
    assert Path(origin) == environment.site / "mslk/__init__.py"
    environment.uninstall("mslk-cuda")
    environment.assert_mslk_works()


def install_under_a_pin(environment, ours, companion):
    client = environment.folder / "client"
    client.mkdir()
    pin = "fbgemm-gpu==1.5.0"
    (client / "pyproject.toml").write_text(f'[project]\nname = "client"\nversion = "1"\ndependencies = ["{pin}"]\n')
    environment.install(ours, companion, client, FBGEMM_RS_STANDS_FOR=pin)
    assert environment.version("fbgemm-gpu") == "1.5.0+rs"
    environment.assert_works()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("installer", choices=["pip", "uv"])
    parser.add_argument("ours", help="a wheel, an sdist or a URL")
    parser.add_argument("companion", help="a folder or a URL, which has the companion for MSLK in its `mslk`")
    parser.add_argument("--upgrade", action="store_true", help="then upgrade TorchRec to the newest")
    parser.add_argument(
        "--conflicts", action="store_true", help="also install MSLK, FBGEMM, and a package that pins that"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment(Path(folder).resolve(), options.installer)
        environment.install(options.ours, options.companion, f"{options.companion}/mslk", TORCHREC)
        environment.assert_works()
        environment.assert_mslk_works()
        if options.upgrade:
            upgrade_torchrec(environment)
        if options.conflicts:
            install_beside_mslk(environment)
            install_both(environment, options.ours, options.companion)
            install_under_a_pin(environment, options.ours, options.companion)
