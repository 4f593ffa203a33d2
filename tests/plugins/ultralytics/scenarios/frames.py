"""Our frames on the stack, in a call of the assigner."""

import os
import sys
import traceback

import tritonsafe
from plugins.ultralytics.scenarios import assigners


def _frames_before(is_wanted, fast):
    """In the last call of such a function, which comes after those of the probes."""
    os.environ["TRITONSAFE_FAST"] = fast
    tritonsafe.activate()
    call, stacks = assigners.detect("trained", 300, 0, None), []

    def note(frame, event, _):
        if event == "call" and is_wanted(frame):
            stacks.append([x for x, _ in traceback.walk_stack(frame.f_back)])

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return [x.f_code.co_name for x in reversed(stacks[-1]) if _is_ours(x)]


def _is_ours(frame):
    is_entry = frame.f_code.co_name == "_forward"  # the function's swapped code
    return is_entry or frame.f_globals["__name__"].startswith("tritonsafe")


def case_to_stock():
    return _frames_before(lambda frame: frame.f_code.co_name == "_forward", fast="never")


def case_to_ours():
    return _frames_before(lambda frame: frame.f_code.co_name == "assign_sparse", fast="always")
