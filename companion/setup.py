"""An empty distribution with FBGEMM's name, so that a package that requires FBGEMM gets fbgemm-rs.

`FBGEMM_RS_STANDS_FOR` gives it another name or version, for a package that pins one.
"""

import os
import re

from setuptools import setup

requirement = os.environ.get("FBGEMM_RS_STANDS_FOR", "fbgemm-gpu==1.9.0")
parts = re.fullmatch(r"(fbgemm[-_]gpu[\w-]*)==(\d[\w.]*)", requirement)
if parts is None:
    raise SystemExit(f"FBGEMM_RS_STANDS_FOR must be like fbgemm-gpu==1.6.0, but is {requirement!r}")

setup(
    name=parts[1],
    version=f"{parts[2]}+rs",
    description="Satisfies a requirement of FBGEMM_GPU with fbgemm-rs, and has no files of its own",
    license="BSD-3-Clause",
    classifiers=["Private :: Do Not Upload"],
    install_requires=["fbgemm-rs"],
    packages=[],
)
