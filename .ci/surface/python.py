"""The API of a Python package, from its source and its stubs. Nothing is imported.

A signature is a line for each thing that a call can rely on, so that it can grow.
"""

import ast
from collections.abc import Iterator
from pathlib import Path

Function = ast.FunctionDef | ast.AsyncFunctionDef


def is_public(name: str) -> bool:
    return not name.startswith("_") or name.endswith("__")


def parameter(path: str, name: str, default: ast.expr | None) -> str:
    if default is None:
        return f"{path}: requires {name}"
    return f"{path}: defaults {name} to {ast.unparse(default)}"


def signature(path: str, arguments: ast.arguments, is_bound: bool) -> Iterator[str]:
    yield f"{path}: callable"
    ordered = [*arguments.posonlyargs, *arguments.args]
    defaults = [*[None] * (len(ordered) - len(arguments.defaults)), *arguments.defaults]
    for place, (it, default) in enumerate([*zip(ordered, defaults, strict=True)][is_bound:], 1):
        yield f"{path}: takes {it.arg} as argument {place}"
        yield parameter(path, it.arg, default)
    for it, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        yield parameter(path, it.arg, default)
    for it in [*arguments.args, *arguments.kwonlyargs]:
        if not (is_bound and it in ordered[:1]):
            yield f"{path}: takes {it.arg} by name"
    if arguments.vararg:
        yield f"{path}: takes more arguments"
    if arguments.kwarg:
        yield f"{path}: takes more keywords"


def is_parameter(field: ast.AnnAssign) -> bool:
    options = field.value.keywords if isinstance(field.value, ast.Call) else []
    return "init=False" not in map(ast.unparse, options)


def fields(path: str, node: ast.ClassDef, is_kw_only: bool) -> Iterator[str]:
    """The constructor of a dataclass."""
    own = [it for it in node.body if isinstance(it, ast.AnnAssign) and is_parameter(it)]
    names, values = [ast.arg(ast.unparse(it.target)) for it in own], [it.value for it in own]
    arguments = ast.arguments([], [], None, names, values, None, [])
    if not is_kw_only:
        arguments = ast.arguments([], names, None, [], [], None, [it for it in values if it])
    return signature(path, arguments, is_bound=False)


def members(path: str, node: ast.ClassDef) -> Iterator[str]:
    yield f"{path}: class"
    yield from (f"{path}: derives from {ast.unparse(base)}" for base in node.bases)
    for decorator in map(ast.unparse, node.decorator_list):
        if decorator.startswith("dataclass"):
            yield from fields(f"{path}()", node, "kw_only=True" in decorator)
    for name, member in definitions(node.body).items():
        if not is_public(name):
            continue
        marks = {ast.unparse(it) for it in getattr(member, "decorator_list", [])}
        if not isinstance(member, Function) or marks & {"property", f"{name}.setter"}:
            yield f"{path}.{name}: attribute"
            continue
        inner = f"{path}()" if name in ("__new__", "__init__") else f"{path}.{name}"
        if marks & {"staticmethod", "classmethod"}:
            yield f"{inner}: needs no instance"
        yield from signature(inner, member.args, is_bound="staticmethod" not in marks)


def definitions(body: list[ast.stmt]) -> dict[str, ast.stmt]:
    found: dict[str, ast.stmt] = {}
    for node in body:
        if isinstance(node, Function | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.AnnAssign):
            found[ast.unparse(node.target)] = node
        elif isinstance(node, ast.Assign):
            found |= {ast.unparse(target): node for target in node.targets}
        elif isinstance(node, ast.ImportFrom) and node.level:
            found |= {it.asname or it.name: node for it in node.names}
    return found


def read(module: Path) -> dict[str, ast.stmt]:
    files = [module.with_suffix(".pyi"), module.with_suffix(".py"), module / "__init__.py"]
    return definitions(ast.parse(next(filter(Path.is_file, files)).read_bytes()).body)


def describe(path: str, module: Path, name: str) -> Iterator[str]:
    """Follows the name to where it is defined."""
    node = read(module).get(name)
    if isinstance(node, ast.ImportFrom):
        folder = [module, *module.parents][node.level - module.is_dir()]
        original = next(it.name for it in node.names if (it.asname or it.name) == name)
        yield from describe(path, folder.joinpath(*(node.module or "").split(".")), original)
    elif isinstance(node, ast.ClassDef):
        yield from members(path, node)
    elif isinstance(node, Function):
        yield from signature(path, node.args, is_bound=False)
    elif node:
        yield f"{path}: attribute"


def operators(namespace: str, module: Path) -> Iterator[str]:
    """The PyTorch custom ops that a module registers with `@_op("name", ...)`."""
    for node in read(module).values():
        if not isinstance(node, Function):
            continue
        for mark in node.decorator_list:
            if isinstance(mark, ast.Call) and ast.unparse(mark.func) == "_op":
                path = f"torch.ops.{namespace}.{ast.literal_eval(mark.args[0])}"
                yield from signature(path, node.args, is_bound=False)


def surface(package: Path) -> set[str]:
    """The names in `__all__` of the package and of its public modules, and those modules' ops."""
    found: set[str] = set()
    for file in package.rglob("*.py"):
        module = file.parent if file.stem == "__init__" else file.with_suffix("")
        parts, listed = module.relative_to(package.parent).parts, read(module).get("__all__")
        if not all(map(is_public, parts)):
            continue
        if ops := set(operators(package.name, module)):
            found |= {f"{'.'.join(parts)}: registers ops", *ops}
        if isinstance(listed, ast.Assign):
            for name in ast.literal_eval(listed.value):
                found.update(describe(".".join([*parts, name]), module, name))
    return found
