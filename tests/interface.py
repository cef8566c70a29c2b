"""Describes the package's public interface. Run as a script, it rewrites the files that hold the descriptions."""

import enum
import importlib
import inspect
import pkgutil
import re
import textwrap
import types
from pathlib import Path

import cache_scenario
import collectives
import fbgemm_gpu
import torch

ROOT = Path(__file__).parents[1]
NAMES = fbgemm_gpu._operators.NAMES["fbgemm"]
#: The private operators that a saved script of the inference module calls.
SCRIPTED = ("tbe_inference", "tbe_inference_counting", "tbe_remap")
COMMENT = {"initial_indent": "    # ", "subsequent_indent": "    # "}


def modules():
    found = {module.name for module in pkgutil.walk_packages(fbgemm_gpu.__path__, "fbgemm_gpu.")}
    # The shared library is named like a module.
    found.remove("fbgemm_gpu.libfbgemm_rs")
    return [importlib.import_module(name) for name in sorted(["fbgemm_gpu", *found]) if "._" not in name]


def exports(module):
    """What `from module import *` gives, but for modules."""
    names = getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
    return {name: getattr(module, name) for name in sorted(names) if not inspect.ismodule(getattr(module, name))}


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("fbgemm_gpu")


def literal(value):
    """A default value, alike in every version of Python and torch."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, bool | int | float | str | list | dict | torch.dtype | None) or value == ():
        return repr(value)
    return "..."


def signature(function):
    words, last = [], None
    for name, each in inspect.signature(function).parameters.items():
        if each.kind == each.KEYWORD_ONLY and last not in (each.KEYWORD_ONLY, each.VAR_POSITIONAL):
            words.append("*")
        stars, last = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, ""), each.kind
        words.append(stars + name + ("" if each.default is each.empty else f"={literal(each.default)}"))
    return f"({', '.join(words)})" if len(words) <= 8 else "".join(["(", *(f"\n    {word}," for word in words), "\n)"])


def members(cls):
    """The public methods and properties that a class has from our code."""
    found = {name: member for base in reversed(cls.__mro__) if is_ours(base) for name, member in vars(base).items()}
    kinds = property | staticmethod | classmethod | types.FunctionType
    public = sorted(name for name in found if name[0] != "_" or name == "__call__")
    return {name: found[name] for name in public if isinstance(found[name], kinds)}


def summary(thing):
    """The first paragraph of its own docstring. Python makes one up for a record or an enum that has none."""
    text = getattr(thing, "__func__", thing).__doc__ or ""
    is_made_up = text.startswith((f"{getattr(thing, '__name__', '')}(", "An enumeration."))
    return "" if is_made_up else " ".join(text.split("\n\n")[0].split())


def describe_class(path, cls):
    if issubclass(cls, enum.Enum):
        yield f"{path}: {'IntEnum' if issubclass(cls, int) else 'Enum'}", summary(cls)
        yield from ((f"{path}.{name} = {literal(member.value)}", "") for name, member in cls.__members__.items())
    else:
        # A constructor that comes from torch or Python is theirs to change.
        has_own = any(is_ours(base) and {"__init__", "__new__"} & vars(base).keys() for base in cls.__mro__)
        base = ": Module" if issubclass(cls, torch.nn.Module) else ""
        yield path + (signature(cls) if has_own else "()") + base, summary(cls)
    for name, member in members(cls).items():
        yield f"{path}.{name}{'' if isinstance(member, property) else signature(getattr(cls, name))}", summary(member)


def homes():
    """Where each callable is described: in the module that defines it, or the first that is no older name."""
    found = {}
    for module in sorted(modules(), key=lambda module: summary(module).startswith("An older name")):
        for name, thing in exports(module).items():
            path = f"{module.__name__}.{name}"
            if callable(thing) and (thing not in found or path == f"{thing.__module__}.{thing.__name__}"):
                found[thing] = path
    return found


def entries():
    """For each module, a line and a summary for each public name. A class's other names refer to its home."""
    home = homes()
    for module in modules():
        lines = []
        for name, thing in exports(module).items():
            if inspect.isclass(thing) or inspect.isfunction(thing):
                assert is_ours(thing), f"{module.__name__} exports {name}, so it needs an `__all__`"
            if not callable(thing):
                lines.append((name if "version" in name else f"{name} = {literal(thing)}", ""))
            elif home[thing] != f"{module.__name__}.{name}":
                lines.append((f"{name} = {home[thing]}", ""))
            elif inspect.isclass(thing):
                lines += describe_class(name, thing)
            elif inspect.isfunction(thing):
                lines.append((name + signature(thing), summary(thing)))
            else:
                lines.append((f"{name} = torch.ops.{thing}", ""))
        yield module, lines


def python():
    sections = ["".join([f"# {module.__name__}\n", *(f"{line}\n" for line, _ in lines)]) for module, lines in entries()]
    return "\n".join(sections)


def reference():
    """`docs/python.md`: the same lines, with their summaries."""
    sections = []
    for module, lines in entries():
        described = [f"{line}\n{textwrap.fill(text, 116, **COMMENT)}" if text else line for line, text in lines]
        block = "\n".join(["\n```text", *described, "```\n"]) if lines else ""
        sections.append(f"## {module.__name__}\n\n{textwrap.fill(summary(module), 120)}\n{block}")
    return with_generated("docs/python.md", "\n".join(sections))


def schemas():
    """They are as we write them, since versions of torch print them differently."""
    stable = ("fbgemm::", *(f"fbgemm_rs::{name}(" for name in SCRIPTED))
    return "".join(sorted(" ".join(s.split()) + "\n" for s in fbgemm_gpu._operators.SCHEMAS if s.startswith(stable)))


def places():
    """The area and the devices of each operator, mostly from the tests that call it."""
    both = ("new_", "is_uvm_tensor", "uvm_storage")
    of_memory = [name for name in NAMES if re.search("uvm|^new_.*_tensor|^cuda_mem", name)]
    found = {name: ("memory", "CPU, GPU" if name.startswith(both) else "GPU") for name in of_memory}
    found |= dict.fromkeys(["copy_to_shared", *cache_scenario.OPERATORS], ("cache", "GPU"))
    found |= dict.fromkeys(collectives.NAMES, ("collectives", "GPU"))
    found |= dict.fromkeys([name for name in NAMES if name.endswith("_distribution")], ("workload", "CPU"))
    found |= {
        "bounds_check_indices": ("training", "CPU, GPU"),
        "check_feature_gate_key": ("training", "CPU, GPU"),
        "pruned_hashmap_insert": ("inference", "CPU"),
        "reset_weight_momentum": ("cache", "CPU, GPU"),
        "zipf_cuda": ("sparse", "CPU, GPU"),
    }
    for module in pkgutil.iter_modules([str(Path(__file__).with_name("cases"))]):
        for case in importlib.import_module(f"cases.{module.name}").CASES:
            found.setdefault(case.operator, (module.name.replace("_", " "), "GPU" if case.needs_gpu else "CPU, GPU"))
    return found


def compatibility():
    """`docs/compatibility.md`, with a current table of operators between its two marks."""
    known, groups = places(), {}
    for name in sorted(NAMES, key=str.lower):
        groups.setdefault(known[name], []).append(f"`{name}`")
    rows = [f"| {area} | {devices} | {', '.join(names)} |\n" for (area, devices), names in sorted(groups.items())]
    return with_generated("docs/compatibility.md", "".join(["| Area | Devices | Operators |\n|---|---|---|\n", *rows]))


def with_generated(file, text):
    """A page, with this text between its two marks."""
    before, _, after = re.split(
        r"(?s)(?<=`cargo xtask interface` -->\n)(.*)(?=<!-- end -->)", (ROOT / file).read_text()
    )
    return f"{before}\n{text}\n{after}"


FILES = {
    "interface/python.txt": python,
    "interface/torch.txt": schemas,
    "docs/compatibility.md": compatibility,
    "docs/python.md": reference,
}

if __name__ == "__main__":
    for file, describe in FILES.items():
        (ROOT / file).write_text(describe())
