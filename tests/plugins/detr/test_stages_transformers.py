"""The masks of transformers' models, and their empty targets."""

import json

import pytest

from plugins.common import stages
from support import processes

pytestmark = pytest.mark.needs("transformers", "linux")

SCENARIO = "detr.stages_transformers"

#: For each case, the repairs that it takes.
RESCUES = {
    "sam": ["post_process_masks"],
    "sam2": ["post_process_masks"],
    "mask2former_instances": ["upsample_masks"],
    "maskformer_instances": ["upsample_masks"],
    "mask2former": ["loss_masks"],
    "maskformer": ["loss_masks"],
}


@pytest.mark.parametrize("case", RESCUES)
def test_a_step_that_does_not_fit_has_stocks_result(case):
    stages.assert_rescued(SCENARIO, case, RESCUES[case])


def test_empty_lists_are_no_objects():
    stages.assert_empty_lists_are_no_objects(SCENARIO)


@pytest.mark.needs("rfdetr", "doclayout_yolo")
def test_status_does_not_call_a_codebase_protected_for_its_post_processing():
    others = {"TRITONSAFE_DISABLE": "mmdet,ultralytics,sam,torchvision"}
    shown = processes.python("-m", "tritonsafe", "status", "--json", check=False, **others).stdout
    verdicts = {x["framework"]: (x["verdict"], x["reasons"]) for x in json.loads(shown)["verdicts"]}
    assert verdicts["transformers"] == verdicts["rfdetr"] == ("protected", [])
    verdict, (reason,) = verdicts["doclayout-yolo"]
    assert verdict == "partly protected" and "tritonsafe has no patch for this code" in reason
