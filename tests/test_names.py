"""The names of FBGEMM 1.9.0 are here with its signatures and results, or the manual lists them as left out."""

import fnmatch
import inspect
import os
import re

import missing
import names_scenario
import pytest

import interface

PAGE = interface.ROOT / "docs/compatibility.md"

pytestmark = pytest.mark.skipif(
    "FBGEMM_RS_PEER_NAMES" not in os.environ, reason="FBGEMM_RS_PEER_NAMES does not name a folder with FBGEMM_GPU 1.9.0"
)


@pytest.mark.skipif(not PAGE.exists(), reason="the tests are not in the repository")
def test_the_manual_lists_exactly_what_is_missing():
    section = PAGE.read_text().split("\n## What is left out\n")[1].split("\n## ")[0]
    patterns = [name for cell in re.findall(r"(?m)^\| (`.*?) \|", section) for name in re.findall("`(.*?)`", cell)]
    lacking = missing.names(os.environ["FBGEMM_RS_PEER_NAMES"])
    covered = {
        pattern: fnmatch.filter(lacking, pattern) + fnmatch.filter(lacking, f"{pattern}.*") for pattern in patterns
    }
    unlisted = sorted(set(lacking).difference(*covered.values()))
    assert not unlisted, f"add these, or list them as left out: {unlisted}"
    stale = [pattern for pattern in patterns if not covered[pattern]]
    assert not stale, f"these are not missing: {stale}"


def public_paths():
    for module in interface.modules():
        for name, thing in interface.exports(module).items():
            if inspect.isclass(thing) and issubclass(thing, Exception):
                continue
            yield f"{module.__name__}:{name}"
            if inspect.isclass(thing):
                yield from (f"{module.__name__}:{name}.{member}" for member in interface.members(thing))


@pytest.fixture(scope="module")
def both(on_peer):
    """The helpers' results and the names' descriptions: ours, then FBGEMM's, whose `tbe.bench` needs two packages."""
    pytest.importorskip("click")
    pytest.importorskip("yaml")
    paths = list(public_paths())
    return names_scenario.run_and_describe(paths), on_peer("run_and_describe", paths, script="names_scenario.py")


def test_helpers_give_the_same_results(both):
    (ours, _), (theirs, _) = both
    assert ours == theirs


def test_members_and_parameters_have_the_same_order_and_defaults(both):
    """We may have more at the end. Starred parameters stand for any."""
    (_, ours), (_, theirs) = both
    assert len(theirs) > 400
    differences = {}
    for path in sorted(ours.keys() & theirs.keys()):
        for own, other in zip(ours[path], theirs[path], strict=False):
            if own[0].startswith("*") or other[0].startswith("*"):
                break
            if own != other:
                differences[path] = (own, other)
                break
    assert not differences, "\n".join(f"{path}: {pair}" for path, pair in differences.items())
