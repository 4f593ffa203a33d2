"""Making tritonsafe believe that memory is short. The probes always find room."""

import contextlib
from unittest import mock

from tritonsafe._dispatch import host_memory, memory
from tritonsafe._patches.runner import running
from tritonsafe._patches.runner.probing import comparing


@contextlib.contextmanager
def only(room):
    """Within this, `room` bytes are free on every device."""

    def is_free(size, *_):
        return size < room or comparing.depth > 0

    with mock.patch.multiple(memory, _SMALL=0, _is_free=is_free), mock.patch.object(
        host_memory, "is_free", is_free
    ):
        yield


def for_all_but_the_first_call():
    """The first call that a runner weighs does not fit, and all else does."""
    answers = iter([False])
    return mock.patch.object(running, "fits", lambda *_: next(answers, True))
