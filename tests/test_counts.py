"""An assertion that a path did not run fails if that path's name does not exist."""

import pickle

import pytest

from support.counts import Counts


@pytest.mark.parametrize(
    "name",
    [
        "RPN.label_and_sample_anchors",
        "match_boxes/tiled",
        "repaired polygon_masks",
        "repaired crop_and_resize",
        "repaired numpy.bool",
        "ptx claim_kernel",
    ],
)
def test_what_did_not_run_counts_zero_and_its_misspelling_raises(name):
    ran = Counts({})
    assert ran[name] == 0 and not ran
    with pytest.raises(KeyError, match="is named"):
        ran[f"{name}x"]


def test_a_forks_patch_is_known_to_the_run_that_listed_it():
    ran = Counts({"Pairing.forward": 2}, listed=["Pairing.forward", "QueryDecoder.forward"])
    ran = pickle.loads(pickle.dumps(ran))
    assert ran == {"Pairing.forward": 2} and ran["QueryDecoder.forward"] == 0


def test_a_prefix_must_begin_some_name():
    ran = Counts({"match_boxes/tiled": 1, "repaired nms": 1})
    assert ran.starting_with("match_boxes", "box_pairs", "declined") == ["match_boxes/tiled"]
    with pytest.raises(KeyError, match="starts with 'matched'"):
        ran.starting_with("repaired", "matched")
