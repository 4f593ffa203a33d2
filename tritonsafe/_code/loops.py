"""Finding a `for` statement, and its lines, in a function's bytecode."""

from __future__ import annotations

import dis
import sys
from types import CodeType

#: From Python 3.12 on, these follow a loop, and belong to its `for` line.
_ENDING = "END_FOR", "POP_TOP", "POP_ITER"


def for_loop_at(code: CodeType, offset: int) -> int | None:
    """The offset of the `FOR_ITER` that a frame runs, if it runs one when `f_lasti` is `offset`.

    Before Python 3.11, `f_lasti` may stay at an instruction that leads up to the running one, as
    it does in a long loop.
    """
    while (name := dis.opname[code.co_code[offset]]) in ("EXTENDED_ARG", "GET_ITER"):
        offset += 2
    return offset if name == "FOR_ITER" else None


def is_in_loop(code: CodeType, offset: int, line: int) -> bool:
    """Whether a `for` statement runs at `offset`, and that line lies in its loop."""
    if (start := for_loop_at(code, offset)) is None:
        return False
    instructions = list(dis.get_instructions(code))
    end = next(x.argval for x in instructions if x.offset == start)
    starts = [(place, number) for place, number in dis.findlinestarts(code) if number]

    def line_at(place: int) -> int:
        return max(x for x in starts if x[0] <= place)[1]

    first = line_at(start)
    last = max((number for place, number in starts if start <= place < end), default=first)
    if sys.version_info >= (3, 10):  # the lines after a loop may be copied in place of a `break`
        after = next(x.offset for x in instructions if x.offset >= end and x.opname not in _ENDING)
        if line_at(after) > first:
            last = min(last, line_at(after) - 1)
    return first <= line <= last
