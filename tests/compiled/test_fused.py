"""The fused assigners' kernels, as PTX, beside their torch paths."""

import math
import os
from unittest import mock

import pytest
import torch

from support import assigning, crowds, simulated_gpu
from support.compare import assert_same
from tritonsafe._dispatch.registry import Declined
from tritonsafe._ops.fused import DYNAMIC_K, FCOS, TASK_ALIGNED
from tritonsafe_kernels.dynamic_k import costs

pytestmark = pytest.mark.needs("match_kernel", "gcc", "dispatch_modes")

SEEDS = range(int(os.environ.get("TEST_EXAMPLES", 36)))


def run(op, *args, backend="triton"):
    with torch.autocast("cuda"):
        return op(backend, simulated_gpu.DEVICE, *args)


def assert_as_torch(op, *args, where="result"):
    found = run(op, *args)
    assert_same(found, run(op, *args, backend="torch"), where)
    return found


def test_task_aligned(gpu):
    for seed in SEEDS:
        assert_as_torch(TASK_ALIGNED, *assigning.padded(seed), where=f"seed {seed}")


def test_dynamic_k(gpu):
    """Now and then an image has no valid candidate, or bfloat16 spoils an IoU."""
    declined = []
    for seed in SEEDS:
        try:
            assert_as_torch(DYNAMIC_K, *assigning.listed(seed), where=f"seed {seed}")
        except Declined:
            declined.append(seed)
    assert len(declined) <= len(SEEDS) // 40, declined


def test_fcos(gpu):
    for seed in SEEDS:
        scene = crowds.image(crowds.KINDS[seed % 6], 1 + seed % 20, 128, seed=seed)
        limits = scene.strides[:, None] * torch.tensor([(1.5, math.inf)[seed % 5 == 0], 1, 3])
        odd = [math.nan, math.inf, -1e9, 2e4, -math.inf, 0, 0][seed % 7]
        scene.boxes[seed % len(scene.boxes), seed % 4 :: 3] += odd
        assert_as_torch(
            FCOS, scene.boxes, scene.points, limits, seed % 2 == 0, where=f"seed {seed}"
        )


def one_box(ious, anchors, step=1, **rules):
    """Every `step`-th anchor is a candidate, and the last of those have these IoUs."""
    places = torch.arange(anchors - 1, -1, -step)[: len(ious)]
    predicted = torch.zeros(1, anchors, 4)
    predicted[0, places, 2], predicted[0, places, 3] = torch.tensor(ious), 1
    box = torch.tensor([[0.0, 0, 1, 1]])
    truth = torch.tensor([0]), torch.tensor([0]), box, box[:, 2:] / 2, torch.ones(1)
    is_valid = torch.arange(anchors).flip(0)[None] % step == 0
    cells = is_valid, predicted[..., 2].clone(), predicted, torch.full((1, anchors, 1), 0.5)
    batch = costs.Batch(*truth, torch.full((anchors, 4), 0.5), *cells)
    return batch, costs.Rules(False, 13, 3.0, 1e-7, **rules)


def test_the_highest_ious_may_all_be_one_lanes_and_far_apart(gpu):
    ious = [0.5 + number / 1000 for number in range(270)]
    found = assert_as_torch(DYNAMIC_K, *one_box(ious, 70_000, step=256))
    assert found.is_foreground.sum() == int(sum(ious[-13:]))


def test_a_sum_near_a_whole_number_is_added_in_stocks_order(gpu):
    """Its last bit then decides k."""
    counts = set()
    for seed in range(12):
        ious = torch.rand(13, generator=torch.Generator().manual_seed(seed)).double() / 4 + 0.3
        ious = (ious * (5 - seed * 1e-7) / ious.sum()).float().tolist()
        with mock.patch.object(costs, "dynamic_ks", side_effect=costs.dynamic_ks) as exact:
            counts.add(int(assert_as_torch(DYNAMIC_K, *one_box(ious, 40)).is_foreground.sum()))
        assert exact.called
    assert counts == {4, 5}


def test_torch_measures_few_pairs(gpu):
    batch, rules = assigning.listed(0, crowds.Workload((60, 30), 320, 20))
    batch = batch._replace(scores=batch.scores.float())
    run(DYNAMIC_K, batch, rules)
    with mock.patch.object(costs, "cost", side_effect=costs.cost) as cost:
        found = run(DYNAMIC_K, batch, rules)
    assert len(cost.call_args.args[3]) < 2 * found.is_foreground.sum()


def spoiled(batch, field, value):
    x = getattr(batch, field).clone()
    x[-1] = value
    return batch._replace(**{field: x})


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("scores", math.nan),
        ("predicted", math.nan),
        ("predicted", 1e20),
        ("labels", 99),
        ("labels", -1),
    ],
)
def test_odd_input_is_declined_with_no_access_out_of_bounds(gpu, field, value):
    for op, make in ((TASK_ALIGNED, assigning.padded), (DYNAMIC_K, assigning.listed)):
        for seed in range(3):
            batch, rules = make(seed)
            with pytest.raises(Declined, match="NaN, a huge number"):
                run(op, spoiled(batch, field, value), rules)
        assert op.is_accelerated(simulated_gpu.DEVICE)


def test_padding_counts_where_all_pairs_are_compared(gpu):
    """It wins an anchor that two boxes claim, and its class's NaN spreads over its image."""
    batch, rules = assigning.padded(0, crowds.Workload((9, 2), 128))
    rules = rules._replace(k=13, second_k=0, compares_all_pairs=True)
    batch.boxes[1, :2], batch.labels[1, :2] = torch.tensor([40.0, 40, 80, 80]), 1
    batch.predicted[1] = batch.boxes[1, 5] = batch.boxes[1, 6] = torch.tensor([41.0, 41, 80, 80])
    assert assert_as_torch(TASK_ALIGNED, batch, rules).box[1].unique().tolist() == [0, 5]
    batch.scores[1, -1, 0] = math.nan
    with pytest.raises(Declined):
        run(TASK_ALIGNED, batch, rules)


def test_a_box_with_no_candidates_is_an_error_in_sim_ota_and_so_is_declined(gpu):
    batch, rules = assigning.listed(0, crowds.Workload((3, 2), 128))
    batch = spoiled(batch._replace(scores=batch.scores.float().sigmoid()), "is_valid", False)
    with pytest.raises(Declined):
        run(DYNAMIC_K, batch, rules._replace(is_soft=False))
    found = assert_as_torch(DYNAMIC_K, batch, rules._replace(is_soft=True))
    assert found.is_foreground.any(1).tolist() == [True, False]


def test_ious_above_1_may_raise_k_only_as_far_as_ties_are_known(gpu):
    batch, rules = one_box([1.0] * 13, 40)
    assert assert_as_torch(DYNAMIC_K, batch, rules).is_foreground.sum() == 13
    found = assert_as_torch(DYNAMIC_K, batch._replace(areas=batch.areas * 0.9), rules)
    assert found.is_foreground.sum() == 14
    with pytest.raises(Declined):
        run(DYNAMIC_K, batch._replace(areas=batch.areas * 0.8), rules)


def test_a_choice_among_few_pairs_of_many_classes_is_declined(gpu):
    """A GPU adds up their classes in another order than a list's."""
    batch, rules = one_box([0.6, 0.6], 2)
    assert_as_torch(DYNAMIC_K, batch, rules)
    with pytest.raises(Declined):
        run(DYNAMIC_K, batch._replace(scores=batch.scores.repeat(1, 1, 80)), rules)


def test_the_estimates_are_well_within_the_slack(gpu):
    from support.estimating import estimate

    def error(found, exact, size):
        return ((found - exact).abs() / size).max()

    x = torch.logspace(-37, 30, 4096).double()
    assert error(estimate(x, "log"), x.log(), x.log().abs() + 1) < 1e-6
    x = torch.linspace(-85, 85, 4096).double()
    assert error(estimate(x, "exp"), x.exp(), x.exp()) < 2e-5
    x = torch.linspace(0, 39 * 8, 4096).double()
    assert error(estimate(x, "distance"), 10 ** (x / 8 - 3), 10 ** (x / 8 - 3)) < 2**-10 / 2
