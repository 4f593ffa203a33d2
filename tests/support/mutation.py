"""Forks of a function that each change one comparison, constant or operator."""

import ast
import contextlib
import copy
import inspect
import itertools
import textwrap
from pathlib import Path
from unittest import mock

_SWAPS = {
    ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt,
    ast.Eq: ast.GtE, ast.NotEq: ast.Eq, ast.Is: ast.IsNot, ast.IsNot: ast.Is,
    ast.In: ast.NotIn, ast.NotIn: ast.In, ast.And: ast.Or, ast.Or: ast.And,
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult,
    ast.BitAnd: ast.BitOr, ast.BitOr: ast.BitAnd, ast.USub: ast.UAdd, ast.Not: ast.UAdd,
    ast.Invert: ast.UAdd, ast.Pow: ast.Mult, ast.BitXor: ast.BitOr,
}  # fmt: skip

_numbers = itertools.count()


def _mutate(node):
    """Changes `node`, and returns whether it is one that can be changed."""
    if isinstance(node, ast.Compare):
        node.ops[0] = _SWAPS[type(node.ops[0])]()
    elif isinstance(node, (ast.BinOp, ast.BoolOp, ast.UnaryOp)):
        node.op = _SWAPS[type(node.op)]()
    elif isinstance(node, ast.Constant) and isinstance(node.value, (int, float, str)):
        value = node.value
        node.value = not value if isinstance(value, bool) else value + type(value)(1)
    elif isinstance(node, ast.Attribute) and node.attr in ("max", "min"):
        node.attr = "min" if node.attr == "max" else "max"
    else:
        return False
    return True


def forks(function):
    """The source of an exact copy, and then of each mutant."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    if ast.get_docstring(tree.body[0]):
        del tree.body[0].body[0]
    yield ast.unparse(tree)
    for number, _ in enumerate(ast.walk(tree)):
        mutant = copy.deepcopy(tree)
        if _mutate(next(itertools.islice(ast.walk(mutant), number, None))):
            yield ast.unparse(mutant)


@contextlib.contextmanager
def installed(owner, name, source, folder):
    """Within this, `owner.name` is the fork, with the module's globals and a source file."""
    stock, path = inspect.unwrap(vars(owner)[name]), Path(folder, f"fork{next(_numbers)}.py")
    if isinstance(owner, type):
        source = f"class {owner.__name__}:\n{textwrap.indent(source, '    ')}"
    path.write_text(f"from __future__ import annotations\n{source}")
    source = path.read_text()
    made = {}
    exec(compile(source, str(path), "exec"), stock.__globals__, made)
    fork = vars(made[owner.__name__])[name] if isinstance(owner, type) else made[name]
    for cell in inspect.unwrap(fork).__closure__ or ():  # for super()
        cell.cell_contents = owner
    with mock.patch.object(owner, name, fork):
        yield
