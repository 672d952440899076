"""A function that every rank must call says so."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
STEPS = {"has", "keep"}  # a step of a shared `Work` counts as done only when every rank has it


def functions():
    """Those of modules and of classes, each with whether it is a method."""
    for package in ("backends", "eval", "export", "runtime"):
        for path in sorted((ROOT / package).rglob("*.py")):
            for node in ast.parse(path.read_text(encoding="utf-8")).body:
                for member in node.body if isinstance(node, ast.ClassDef) else [node]:
                    if isinstance(member, ast.FunctionDef):
                        yield path, member, member is not node


def is_marked(function):
    return any(isinstance(mark, ast.Name) and mark.id == "collective" for mark in function.decorator_list)


def calls_one(function, own_methods, names):
    for node in ast.walk(function):
        match node:
            case ast.Call(func=ast.Name(id=name)) if name in names:
                return True
            case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=name)) if name in own_methods:
                return True
            case ast.Call(func=ast.Attribute(value=ast.Name(id=owner), attr=name)) if owner in ("collectives", "dist"):
                if owner == "collectives" or name.startswith(("all_", "broadcast", "init_")):
                    return True
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in STEPS and "work" in ast.unparse(owner):
                return True
    return False


def unmarked():
    found = list(functions())
    plain = {function.name for _, function, method in found if not method and not is_marked(function)}
    names = {function.name for _, function, method in found if not method and is_marked(function)} - plain
    for path, function, _ in found:
        own = {other.name for where, other, _ in found if where == path and is_marked(other)}
        if not is_marked(function) and calls_one(function, own, names | own):
            yield path, function


def test_whatever_calls_a_collective_is_marked_as_one():
    assert sum(is_marked(function) for _, function, _ in functions()) > 20
    assert [f"{path.name}: {function.name}" for path, function in unmarked()] == []
