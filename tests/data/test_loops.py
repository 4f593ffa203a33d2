"""The lines of a `for` statement are found, however this Python lays it out."""

import dis
import textwrap

import pytest

from tritonsafe._code.loops import is_in_loop

BODIES = {
    "plain": "inside()",
    "break": "inside()\nbreak",
    "some break": "if inside():\n    break\ninside()",
    "with": "with inside():\n    inside()",
    "finally": "try:\n    inside()\nfinally:\n    inside()",
    "nested": "for y in z:\n    inside()",
    "else": "if inside():\n    inside()\nelse:\n    inside()",
    "long": "inside()\n" * 60 + "inside()",
}

AROUND = {
    "last": "for x in y:\n{}",
    "return": "for x in y:\n{}\nreturn outside()",
    "more": "outside()\nfor x in y:\n{}\noutside()\noutside()",
    "branch": "if a:\n    pass\nfor x in y:\n{}\nif outside():\n    outside()",
}


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("body", BODIES)
def test_each_call_is_inside_or_outside(body, around):
    loop = AROUND[around].format(textwrap.indent(BODIES[body], "    "))
    source, scope = "def f():\n" + textwrap.indent(loop, "    "), {}
    exec(source, scope)
    code = scope["f"].__code__
    offset = next(x.offset for x in dis.get_instructions(code) if x.opname == "FOR_ITER")
    for number, line in enumerate(source.splitlines(), 1):
        if "side()" in line:
            assert is_in_loop(code, offset, number) == ("inside" in line), source
