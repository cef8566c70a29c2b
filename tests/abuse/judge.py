"""Makes one spoilt call, and says what is wrong with its outcome, if anything."""

import re
from dataclasses import replace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .changes import Given, raw
from .memory import SANITIZED, Placed, spoil_new_memory

NO_ROOM = re.compile("out of memory|exceeds the address space|can't allocate memory|cannot allocate")
NAMES_AN_ARGUMENT = re.compile(r"^[\w.]+: .*(`.+`| must be )", re.DOTALL)
OF_TORCH = re.compile("Expected a value of type|There were no tensor arguments|with (meta T|Meta t)ensors|out of meta")
#: A GPU checks only the scales, sizes and offsets that it reads, and this test's memory there can be resized.
ONLY_ON_THE_CPU = re.compile(
    r"_scale` must be at least|`(index_remappings_offsets|pruned_indices_offsets|m_sizes)\[[34]\]|and below 0, "
    r"|bounds_check_indices: `tables|or resizable|a list of rows that is not sorted"
)
#: Larger results are not compared.
LARGE = 2**22


class Fault(Exception):
    pass


def difference(found, expected, tolerance):
    if len(found) != len(expected):
        return f"{len(found)} results against {len(expected)}"
    for at, (one, other) in enumerate(zip(found, expected, strict=True)):
        try:
            if not (isinstance(one, torch.Tensor) and one.dtype == other.dtype and torch.equal(one, other)):
                torch.testing.assert_close(one, other, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            return f"result {at}: {' '.join(str(error).split())[:160]}"


def fetched(leaf):
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return list(leaf.shape) if leaf.is_meta or not 0 < leaf.numel() <= LARGE else raw(leaf).to("cpu", copy=True)


class Judge:
    """Arguments that a call only reads are placed once, and checked by `finish`."""

    def __init__(self, entry, operator, arguments):
        self.entry, self.operator, self.kept = entry, operator, {}
        self.marked = [bool(own.alias_info and own.alias_info.is_write) for own in operator._schema.arguments]
        self.written = [
            own.name in entry.writes or self.marked[at] for at, own in enumerate(operator._schema.arguments)
        ]
        self.generators = [torch.default_generator, *torch.cuda.default_generators[:1]]
        self.plain = {leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Given)}

    def call(self, arguments, side, device=None, deterministic=False):
        """The results and the written arguments, or the message of a clear error."""
        fresh, positional, keywords = [], [], {}

        def place(given, written):
            key = (given, side, device)
            if key not in self.kept:
                placed = Placed(replace(given, device=device) if device else given, side)
                if written or given not in self.plain:
                    fresh.append((placed, written))
                    return placed.tensor
                self.kept[key] = placed
            return self.kept[key].tensor

        for own, value, written in zip(self.operator._schema.arguments, arguments, self.written, strict=True):
            if isinstance(value, list):
                value = [place(item, written) if isinstance(item, Given) else item for item in value]
            elif isinstance(value, Given):
                value = place(value, written)
            keywords.update({own.name: value}) if own.kwarg_only else positional.append(value)

        for generator in self.generators:
            generator.manual_seed(0)
        spoil_new_memory(deterministic or side == 1)
        try:
            results = self.operator(*positional, **keywords)
        except Exception as error:
            outcome = str(error)
            if not any(clear.search(outcome) for clear in (NAMES_AN_ARGUMENT, NO_ROOM, OF_TORCH)):
                raise Fault(f"unclear {type(error).__name__}: {' '.join(outcome.split())[:200]}") from None
        else:
            after = [placed.tensor for placed, written in fresh if written and placed.buffer is not None]
            outcome = [fetched(leaf) for leaf in [*tree_leaves(results), *after]]
        finally:
            spoil_new_memory(False)
        if not all(placed.is_intact(written) for placed, written in fresh):
            raise Fault("memory was written that is not the call's to write")
        return outcome

    def check(self, kind, arguments):
        """Whether the call was accepted."""
        entry, first = self.entry, self.call(arguments, 0)
        accepted = not isinstance(first, str)
        if entry.stateful or SANITIZED:
            return accepted

        def dense(given):
            if given in self.plain:
                return given
            return Given(given.values.expand(given.expanded or given.values.shape).contiguous(), given.device)

        if accepted and entry.scatters and entry.twin_on_cpu and kind not in ("valid", "layout", "type", "device"):
            self.compare_with_the_cpu(None, arguments, first)
            return True
        if accepted:
            second = self.call(
                tree_map_only(Given, dense, arguments) if kind in ("layout", "repeats") else arguments, 1
            )
            if isinstance(second, str):
                if NO_ROOM.search(second) and kind in ("scalar", "pair"):
                    return False
                # Only one side has room in its storage for an output to grow.
                if "or resizable" in second:
                    return False
                raise Fault(f"accepted, but with other memory around it: {second}")
            # Sums in any order may differ.
            if difference(first, second, entry.tolerance):
                again = self.call(arguments, 0, deterministic=True) if entry.any_order else first
                if found := difference(again, second, entry.tolerance):
                    raise Fault(f"it depends on the layout or on stray memory: {found}")
        if accepted and entry.twin_on_cpu and kind not in ("device", "storage"):
            self.compare_with_the_cpu(kind, arguments, first)
        return accepted

    def compare_with_the_cpu(self, kind, arguments, results):
        expected = self.call(arguments, 0, device="cpu")
        if isinstance(expected, str):
            if not (NO_ROOM.search(expected) or ONLY_ON_THE_CPU.search(expected)):
                raise Fault(f"accepted, where the CPU says: {expected}")
        elif self.entry.same_on_devices and kind in ("data", "shape", "sizes"):
            results, expected = (
                [leaf for at, leaf in enumerate(own) if at != self.entry.opaque] for own in (results, expected)
            )
            if found := difference(results, expected, self.entry.tolerance):
                raise Fault(f"the CPU disagrees: {found}")

    def finish(self):
        if not all(placed.is_intact(False) for placed in self.kept.values()):
            raise Fault("some call has written an argument that it may only read")
