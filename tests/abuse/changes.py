"""The ways to spoil a call's arguments. They know no operator, only the types of a schema."""

import math
import random
import re
from dataclasses import dataclass, replace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

#: No machine has this many bytes.
VAST = 2**44
#: A worker has room for four bytes of each, but not for eight.
MANY = 45_000_000
INTS, FLOATS = (torch.int32, torch.int64), (torch.float32, torch.float64, torch.float16, torch.bfloat16)
TYPES = (*INTS, *FLOATS, torch.uint8, torch.bool, torch.float8_e4m3fn, torch.complex64)


@dataclass(frozen=True, eq=False)
class Given:
    """A tensor argument: its elements on the CPU, and how they are to lie in a device's memory."""

    values: torch.Tensor
    device: str
    layout: str = "dense"
    #: The shape that the values are expanded to, with strides of zero.
    expanded: tuple | None = None


def raw(values):
    """The same bits in a type that every function of torch takes."""
    return values.view(torch.uint8) if values.element_size() == 1 else values


def resized(given, extents):
    """Cuts axes, or repeats their elements. `extents` has the new extent of some axes."""
    values = raw(given.values)
    for axis, extent in sorted(extents.items(), key=lambda item: item[1]):
        shape = (*values.shape[:axis], extent, *values.shape[axis:][1:])
        picks = torch.arange(extent) % values.shape[axis] if values.numel() else None
        values = values.new_zeros(shape) if picks is None else values.index_select(axis, picks)
    return replace(given, values=values.view(given.values.dtype))


def retyped(given, dtype):
    return replace(given, values=(raw(given.values) if given.values.dtype not in TYPES else given.values).to(dtype))


def shapes(given):
    values, rank = given.values, given.values.dim()
    for axis in {0, rank - 1} if rank else ():
        for extent in {0, max(values.shape[axis] - 1, 0), values.shape[axis] + 1}:
            yield f"axis {axis} of {extent}", resized(given, {axis: extent})
        shape = (*values.shape[:axis], VAST // max(values.numel(), 1), *values.shape[axis + 1 :])
        yield f"axis {axis} vast", replace(resized(given, {axis: 1}), expanded=shape)
    others = {"one more axis": values[None], "a last axis": values[..., None], "nine axes": values[(None,) * 9]}
    others |= {"flat": values.flatten()} if rank > 1 else {}
    others |= {"a scalar": values.flatten()[0]} if rank and values.numel() else {}
    yield from ((label, replace(given, values=other)) for label, other in others.items())


def contents(given):
    values, count = given.values, given.values.numel()

    def planted(at, value):
        flat = raw(values).flatten().clone()
        flat[at] = value
        return replace(given, values=torch.empty_like(raw(values)).copy_(flat.view(values.shape)).view(values.dtype))

    everywhere, generator = slice(None), torch.Generator().manual_seed(0)
    if count and values.dtype in INTS:
        limits, flat = torch.iinfo(values.dtype), values.flatten()
        for at in sorted({0, count // 2, count - 1}):
            near = [min(int(flat[at]) + step, limits.max) for step in (1, 1000, 2**32)]
            yield from ((f"[{at}] = {value}", planted(at, value)) for value in {-1, limits.min, limits.max, *near})
        yield from ((f"all {value}", planted(everywhere, value)) for value in (0, -1, limits.max, limits.max // 2 + 1))
        yield "reversed", planted(everywhere, flat.flip(0))
        yield "shuffled", planted(everywhere, flat[torch.randperm(count, generator=generator)])
    elif count and values.dtype in FLOATS:
        yield "one NaN", planted(count // 2, math.nan)
        extremes = (math.nan, math.inf, torch.finfo(values.dtype).min, 0)
        yield from ((f"all {value}", planted(everywhere, value)) for value in extremes)
    elif count and values.element_size() == 1:
        limit = 2 if values.dtype == torch.bool else 256
        yield from ((f"all bytes {value}", planted(everywhere, value)) for value in (0, limit // 2, limit - 1))
        yield "random bytes", planted(everywhere, torch.randint(limit, (count,), generator=generator))


def of_tensor(given, devices):
    for layout in ("misaligned", "strided", *(("transposed", "padded") if given.values.dim() > 1 else ())):
        yield "layout", layout, replace(given, layout=layout)
    if given.values.dim() and given.values.numel():
        yield "repeats", "expanded", replace(resized(given, {0: 1}), expanded=given.values.shape)
    yield from (("type", dtype, retyped(given, dtype)) for dtype in TYPES if dtype != given.values.dtype)
    yield from (("shape", *change) for change in shapes(given))
    yield from (("data" if given.values.dtype in INTS else "numbers", *change) for change in contents(given))
    yield from (("device", other, replace(given, device=other)) for other in devices if other != given.device)
    yield "storage", "freed", replace(given, layout="freed")
    yield "storage", "None", None


def of_text(text):
    yield from (("scalar", repr(other), other) for other in ("", "{}", text[:-1]))
    for number in re.finditer(r"(?<=[:\[] )\d+(?=[,}\]])", text):
        for value in (0, VAST, 2**64 - 1):
            label = f"{text[: number.start()][-20:]}{value} at {number.start()}"
            yield "scalar", label, f"{text[: number.start()]}{value}{text[number.end() :]}"


def of_value(value, kind, devices):
    """Each change's kind, its description, and the new value. `kind` is the argument's type in the schema."""
    if isinstance(value, Given):
        yield from of_tensor(value, devices)
    elif isinstance(value, list):
        yield from (("shape", f"{len(other)} long", other) for other in ([], value[:-1], value + value[-1:]))
        for at in sorted({0, len(value) - 1}) if value else ():
            for what, label, other in of_value(value[at], kind.partition("List[")[2], devices):
                yield what, f"[{at}] {label}", [*value[:at], other, *value[at + 1 :]]
    elif isinstance(value, str):
        yield from of_text(value)
    elif "List" in kind:
        yield "shape", "an empty list", []
    elif "Tensor" in kind:
        for dtype, count in [(dtype, count) for dtype in (*INTS, torch.float32) for count in (0, 1, 3)]:
            yield "shape", f"{count} of {dtype}", Given(torch.ones(count, dtype=dtype), devices[0])
    else:
        yield from (("scalar", other, other) for other in scalars(value, kind, devices) if other != value)


def scalars(value, kind, devices):
    if "ScalarType" in kind:
        return TYPES
    if "Device" in kind:
        return [torch.device(device) for device in devices]
    if "bool" in kind:
        return False, True
    if "float" in kind:
        return math.nan, math.inf, -math.inf, 0.0, -1.0, 1e300, 1e-300
    near = (value - 1, value + 1, value + 2**32) if value is not None and abs(value) < 2**62 else ()
    return sorted({-(2**63), -1, 0, 1, MANY, 2**31 - 1, 2**31, VAST, 2**63 - 1, *near}) if "int" in kind.lower() else ()


def together(arguments):
    """Changes to all arguments at once, which pass the checks that compare one with another."""
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Given)]

    def with_extents(new):
        def change(leaf):
            if isinstance(leaf, Given):
                extents = {axis: new[extent] for axis, extent in enumerate(leaf.values.shape) if extent in new}
                return resized(leaf, extents) if extents else leaf
            return new.get(leaf, leaf) if type(leaf) is int else leaf

        return tree_map_only((Given, int), change, arguments)

    extents = sorted({extent for given in tensors for extent in given.values.shape})
    yield "sizes", "all empty", with_extents(dict.fromkeys(extents, 0))
    for extent in extents:
        for new in {0, 1, max(extent - 1, 0), extent + 1} - {extent}:
            yield "sizes", f"every {extent} is {new}", with_extents({extent: new})
        # An empty tensor can have a vast axis, on which no time or memory may be spent.
        users = [given.values.shape for given in tensors if extent in given.values.shape]
        for other in extents:
            if other != extent and all(other in shape and shape.count(extent) == 1 for shape in users):
                yield "sizes", f"every {extent} is vast and {other} is 0", with_extents({extent: VAST, other: 0})
    for family in (INTS, FLOATS):
        for dtype in family if sum(given.values.dtype in family for given in tensors) > 1 else ():

            def change(given, family=family, dtype=dtype):
                return retyped(given, dtype) if given.values.dtype in family else given

            yield "type", f"all {dtype}", tree_map_only(Given, change, arguments)


def changes(schema, arguments, devices, pairs):
    """Each change's kind, its description, and all the arguments. The first device is the call's own."""

    def singly(arguments):
        for at, (argument, value) in enumerate(zip(schema.arguments, arguments, strict=True)):
            for what, label, other in of_value(value, str(argument.real_type), devices):
                yield what, f"{argument.name}: {label}", [*arguments[:at], other, *arguments[at + 1 :]]

    yield from singly(arguments)
    yield from together(arguments)

    # Two at once, at random.
    draw, firsts = random.Random(0), [*singly(arguments), *together(arguments)] if pairs else []
    firsts = [first for first in firsts if first[0] in ("scalar", "sizes", "data", "type") and "vast" not in first[1]]
    for _, label, changed in draw.sample(firsts, min(pairs, len(firsts))):
        seconds = [second for second in singly(changed) if second[0] in ("scalar", "data", "shape")]
        for _, other, twice in draw.sample(seconds, min(pairs, len(seconds))):
            yield "pair", f"{label}, and {other}", twice
