"""Finds the public names that a copy of FBGEMM has and we lack. Run as a script, it lists those of the folder given.

FBGEMM's files are read and not imported, since it needs a later torch, and some of its modules other packages.
"""

import ast
import importlib
import inspect
import re
import sys
from pathlib import Path

import fbgemm_gpu

OPERATORS = set(fbgemm_gpu._operators.NAMES["fbgemm"])
SCHEMA = re.compile(rb'(?:\0|""")\s*(?:fbgemm::)?(\w+)\(\s*(?:Tensor|int|SymInt|str|float|bool|\))[^\0"]*?\)\s*->')
CALL = re.compile(rb"torch\.ops\.fbgemm\.(\w+)")


def statements(body):
    """A body's own statements, with those under `if` and `try`."""
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            yield from statements(node.body + node.orelse)
        else:
            yield node


def assigned(node):
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [target.id for target in targets if isinstance(target, ast.Name)]


def keywords(path, names, ours):
    taken = inspect.signature(ours).parameters
    if all(each.kind != each.VAR_KEYWORD for each in taken.values()):
        yield from (f"{path}({name})" for name in names if name not in {"self", "cls", *taken} and name[0] != "_")


def of_function(path, node, ours):
    names = [each.arg for each in node.args.args + node.args.kwonlyargs]
    if inspect.isfunction(ours) or inspect.ismethod(ours) or inspect.isclass(ours):
        yield from keywords(path, names, ours)


def of_class(path, node, ours):
    is_record = any(re.search("dataclass|NamedTuple", ast.unparse(each)) for each in node.decorator_list + node.bases)
    declared = {name for base in ours.__mro__ for name in inspect.get_annotations(base)}
    for member in node.body:
        if isinstance(member, ast.AnnAssign):
            yield from keywords(path, assigned(member), ours) if is_record else ()
            continue
        is_function = isinstance(member, ast.FunctionDef)
        for name in [member.name] if is_function else assigned(member):
            if name == "__init__":
                yield from of_function(path, member, ours)
            elif name[0] != "_" and not hasattr(ours, name) and name not in declared:
                yield f"{path}.{name}"
            elif name[0] != "_" and is_function and hasattr(ours, name):
                yield from of_function(f"{path}.{name}", member, getattr(ours, name))


def public_names(file):
    """Classes, functions, constants in capitals, and what a module imports from the package only to pass it on."""
    lines = file.read_text().splitlines()
    nodes = list(statements(ast.parse("\n".join(lines)).body))
    only_imports = not any(isinstance(node, ast.ClassDef | ast.FunctionDef) for node in nodes)
    for node in nodes:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield node.name, node
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("fbgemm_gpu.")):
            if only_imports or "F401" in lines[node.lineno - 1]:
                yield from ((each.asname or each.name, None) for each in node.names if each.name != "*")
        elif "TypeVar(" not in lines[node.lineno - 1]:
            yield from ((name, None) for name in assigned(node) if name[0].isupper())


def of_module(path, file):
    try:
        module = importlib.import_module(f"fbgemm_gpu.{path}".removesuffix("."))
    except ModuleNotFoundError:
        yield path
        return
    for name, node in public_names(file):
        own = f"{path}.{name}".removeprefix(".")
        if name[0] == "_":
            continue
        if not hasattr(module, name):
            yield own
        elif isinstance(node, ast.ClassDef):
            yield from of_class(own, node, getattr(module, name))
        elif isinstance(node, ast.FunctionDef):
            yield from of_function(own, node, getattr(module, name))


def without_constants(name):
    """In a library, a schema can follow other text's blocks of 16 bytes without a zero between them."""
    tails = (name[start:] for start in range(16, len(name), 16))
    return next((tail for tail in tails if tail in OPERATORS or tail.startswith("split_embedding_")), name)


def operators(package):
    """Those whose schemas are in its files, and those that its Python calls."""
    found = set()
    for file in [*package.glob("*.so"), *package.glob("sll/__init__.py")]:
        found.update(SCHEMA.findall(file.read_bytes()))
    for file in package.rglob("*.py"):
        found.update(CALL.findall(file.read_bytes()))
    return {without_constants(name.decode()) for name in found}


def names(folder):
    """Modules and what is in them have their path below the package, keywords parentheses, and operators `ops.`."""
    package = Path(folder) / "fbgemm_gpu"
    found = {f"ops.{name}" for name in operators(package) - OPERATORS}
    for file in package.rglob("*.py"):
        parts = file.relative_to(package).with_suffix("").parts
        found.update(of_module(".".join(part for part in parts if part != "__init__"), file))
    return sorted(found)


if __name__ == "__main__":
    print(*names(sys.argv[1]), sep="\n")
