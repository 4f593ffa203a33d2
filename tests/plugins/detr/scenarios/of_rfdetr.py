"""rfdetr's matcher and criterion."""

import torch
from rfdetr.models.lwdetr import SetCriterion
from rfdetr.models.matcher import HungarianMatcher

from plugins.common.scenarios.helpers import train
from plugins.common.scenarios.stages import both_ways
from plugins.detr.scenarios import batches as made


def matcher():
    return HungarianMatcher(cost_class=2, cost_bbox=5, cost_giou=2)


def outputs(logits, predicted):
    return {"pred_logits": logits, "pred_boxes": predicted}


def case_matchers():
    """From 1.9.2 a single image is left to the stock code."""
    calls = [(outputs(a, b), c, 2) for a, b, c in made.batches()]
    return made.solved(matcher(), calls)


def case_steps():
    found = []
    for way in ("ia_bce_loss", "use_varifocal_loss", "use_position_supervised_loss"):
        criterion = SetCriterion(
            made.CLASSES, matcher(), {}, 0.25, ["labels", "boxes"], 3, **{way: True}
        )
        free = torch.nn.ParameterList([torch.randn(4, 90, made.CLASSES), made.boxes(4, 90)])

        def loss(criterion=criterion, free=free):
            losses = criterion(outputs(*free), made.targets([40, 0, 25, 31]))
            return sum(x for name, x in losses.items() if name.startswith("loss"))

        found.append(made.step(free, loss))
    return found


def case_training():
    criterion = SetCriterion(
        made.CLASSES, matcher(), {}, 0.25, ["labels", "boxes"], 3, ia_bce_loss=True
    )
    heads = torch.nn.ModuleList([torch.nn.Linear(8, made.CLASSES), torch.nn.Linear(8, 4)])

    def losses(step):
        logits, predicted = (head(torch.randn(3, 90, 8)) for head in heads)
        predicted = predicted.float().sigmoid()  # as the model's boxes are, under autocast
        found = criterion(outputs(logits, predicted), made.targets([40, 0, 25]))
        return {name: x for name, x in found.items() if name.startswith("loss")}

    return train(heads, losses, steps=2)


def _crowd(masks):
    counts = [3, 900, 0, 5, 7, 2, 2, 2]
    given, targets = (
        outputs(torch.randn(8, 390, made.CLASSES), made.boxes(8, 390)),
        made.targets(counts),
    )
    if masks:
        given["pred_masks"] = torch.randn(8, 390, 8, 8)
        for target, count in zip(targets, counts):
            target["masks"] = torch.rand(count, 8, 8) < 0.5

    def match():
        return [torch.stack(x).tolist() for x in matcher()(given, targets, 13)], torch.rand(
            1
        ).item()

    return both_ways(70, match)


def case_crowd():
    return _crowd(masks=False)


def case_crowd_with_masks():
    return _crowd(masks=True)
