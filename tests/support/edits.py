"""Edits of a framework's functions that keep their meaning, as a new release makes them."""

import ast
import contextlib
import inspect
import textwrap
from unittest import mock

from support import mutation

_CASTS = {"bool": "({} != 0)", "long": "{}.to(torch.int64)", "float": "{}.to(torch.float32)"}


def _tree(owner, name):
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(vars(owner)[name])))).body[0]


def _names(node, context):
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, context)}


def _renamed(node, old, new, fields=("id", "attr", "name")):
    for part in ast.walk(node):
        for field in fields:
            if getattr(part, field, None) == old and not isinstance(part, ast.keyword):
                setattr(part, field, new)
    return node


class _Respelling(ast.NodeTransformer):
    def visit_Call(self, node):
        self.generic_visit(node)
        if getattr(node.func, "attr", "") in _CASTS and not node.args:
            return (
                ast.parse(_CASTS[node.func.attr].format(f"({ast.unparse(node.func.value)})"))
                .body[0]
                .value
            )
        return node


def respell(places, owner, name):
    return {(owner, name): _Respelling().visit(_tree(owner, name))}


def reorder(places, owner, name):
    """Swaps two assignments that do not depend on each other, and write to no tensor."""
    tree = _tree(owner, name)
    for n, pair in enumerate(zip(tree.body, tree.body[1:])):
        are_plain = all(
            isinstance(x, ast.Assign) and isinstance(x.targets[0], ast.Name) for x in pair
        )
        if are_plain and not any("_(" in ast.unparse(x) for x in pair):
            (read, written), (other, stored) = (
                (_names(x, ast.Load), _names(x, ast.Store)) for x in pair
            )
            if not (written & (other | stored) or stored & read):
                tree.body[n : n + 2] = pair[::-1]
                break
    return {(owner, name): tree}


def extract(places, owner, name):
    """The whole body goes to a helper, so the function itself mentions none of its old names."""
    outer, helper = _tree(owner, name), _tree(owner, name)
    helper.name, helper.decorator_list = f"work_of{name.strip('_')}", []
    names = [x.arg for x in outer.args.args] + [f"**{x.arg}" for x in [outer.args.kwarg] if x]
    home = f"{owner.__name__}." if isinstance(owner, type) else ""
    outer.body = ast.parse(f"return {home}{helper.name}({', '.join(names)})").body
    return {(owner, helper.name): helper, (owner, name): outer}


def rename(places, owner, name):
    """A helper gets a new name. What others call by name gets a new name for a parameter."""
    tree = _tree(owner, name)
    others = (node for x in places if x != (owner, name) for node in ast.walk(_tree(*x)))
    if not any(name in (getattr(x, "id", ""), getattr(x, "attr", "")) for x in others):
        first = next(x.arg for x in tree.args.args if x.arg != "self")
        return {(owner, name): _renamed(tree, first, f"{first}_given", fields=("id", "arg"))}
    new = f"{name}_renamed"
    changed = {x: _renamed(_tree(*x), name, new) for x in places}
    return {(owner, new): changed[owner, name], **changed, (owner, name): None}


EDITS = respell, reorder, extract, rename


def of(places):
    """For each edit that changes one of these functions: its name, and the new sources."""
    for owner, name in places:
        before = ast.unparse(_tree(owner, name))
        for edit in EDITS:
            sources = {k: x and ast.unparse(x) for k, x in edit(places, owner, name).items()}
            if sources[owner, name] != before:
                yield (edit.__name__, name), sources


@contextlib.contextmanager
def installed(sources, folder):
    """A source of None takes the function away."""
    with contextlib.ExitStack() as stack:
        for (owner, name), source in sources.items():
            if name not in vars(owner):  # any function of that module gives it its globals
                like = next(
                    vars(owner)[x] for home, x in sources if home is owner and x in vars(owner)
                )
                stack.enter_context(mock.patch.object(owner, name, like, create=True))
            if source is None:
                stack.callback(setattr, owner, name, vars(owner)[name])
                delattr(owner, name)
            else:
                stack.enter_context(mutation.installed(owner, name, source, folder))
        yield
