"""Like `forks`, this imports tritonsafe, to make memory short."""

from unittest import mock

import tritonsafe
from plugins.ultralytics.scenarios import assigners
from support import free_memory
from tritonsafe._patches.pieces.chunking import limited_scratch
from tritonsafe._patches.usage import Usage
from tritonsafe._reporting import log, repairs

SCENE = "trained", 200, 0, False


def _rescued(call, room):
    """The result with `room` bytes free, stock's, and what was logged."""
    with mock.patch.object(Usage, "how_to_run", lambda self: "stock"):
        expected = call()
    repairs.forget()
    with limited_scratch(10**7), free_memory.only(room), mock.patch.object(log, "warn") as warn:
        found = call()
    assert tritonsafe.repairs()
    return found, expected, [logged.args[0] for logged in warn.call_args_list]


class _Rewritten(assigners.tal.TaskAlignedAssigner):
    def get_pos_mask(self, *args):
        return super().get_pos_mask(*args)


class _Shrinking(assigners.tal.TaskAlignedAssigner):
    def select_candidates_in_gts(self, points, boxes, mask):
        return super().select_candidates_in_gts(points, boxes, mask, eps=3)


def case_unknown_release():
    return _rescued(assigners.detect(*SCENE, kind=_Rewritten), 5e6)


def case_own_rules():
    """A whole power has the same bits wherever it stands, so the pieces have the whole's."""
    return _rescued(assigners.detect(*SCENE, kind=_Shrinking, beta=2), 1.2e7)


def case_many_pairs():
    return _rescued(assigners.detect(*SCENE), 1e5)


def case_many_pairs_of_a_pose():
    return _rescued(assigners.pose(*SCENE), 1e5)


def case_many_pairs_of_a_segment():
    return _rescued(assigners.segment(*SCENE), 1e5)
