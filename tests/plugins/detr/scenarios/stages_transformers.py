"""Small models with random weights."""

from types import SimpleNamespace

import torch
import transformers

from plugins.common.scenarios.stages import both_ways, filled, small_boxes


def _upsampled(processor, *more):
    masks, sizes = [torch.randn(40, 3, 64, 64), torch.randn(1, 3, 64, 64)], [(900, 1200), (50, 60)]
    return both_ways(330, lambda: processor.post_process_masks(masks, sizes, *more))


def case_sam():
    return _upsampled(transformers.SamImageProcessor(), [(768, 1024), (853, 1024)])


def case_sam2():
    return _upsampled(transformers.Sam2ImageProcessor())


def _instances(processor):
    classes = torch.randn(1, 60, 3)
    classes[0, ::12, 0] = 9
    outputs = SimpleNamespace(
        class_queries_logits=classes, masks_queries_logits=torch.randn(1, 60, 32, 32) * 9
    )
    options = {"threshold": 0.9, "target_sizes": [(1500, 2000)]}
    return both_ways(400, lambda: processor.post_process_instance_segmentation(outputs, **options))


def case_mask2former_instances():
    return _instances(transformers.Mask2FormerImageProcessor())


def case_maskformer_instances():
    return _instances(transformers.MaskFormerImageProcessor())


def _model(name):
    backbone = transformers.SwinConfig(
        embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_features=[f"stage{x}" for x in "1234"]
    )
    options = {"backbone_config": backbone, "num_labels": 2}
    if name == "Mask2Former":
        options.update(encoder_layers=1, decoder_layers=2, num_queries=10, train_num_points=64)
        return transformers.Mask2FormerForUniversalSegmentation(
            transformers.Mask2FormerConfig(**options)
        )
    decoder = transformers.DetrConfig(decoder_layers=1, num_queries=10, backbone_config=backbone)
    config = transformers.MaskFormerConfig(decoder_config=decoder, **options)
    return transformers.MaskFormerForInstanceSegmentation(config)


def _step(model, masks, classes):
    torch.manual_seed(0)
    model.zero_grad()
    loss = model(torch.rand(len(masks), 3, 64, 64), mask_labels=masks, class_labels=classes).loss
    loss.backward()
    return [loss.detach(), model.class_predictor.weight.grad, next(model.parameters()).grad]


def _crowded(name):
    model, counts = _model(name), [3, 300, 0, 5, 2, 2, 2, 2]
    masks = [filled(small_boxes(count, 256), 256).float() for count in counts]
    classes = [torch.arange(count) % 2 for count in counts]
    _step(model, masks[:1], classes[:1])
    return both_ways(350, lambda: _step(model, masks, classes))


def case_mask2former():
    return _crowded("Mask2Former")


def case_maskformer():
    return _crowded("MaskFormer")


def _with_an_empty_image(empty):
    masks, classes = filled(small_boxes(2, 64), 64).float(), torch.tensor([0, 1])
    return [
        _step(model, [first(masks), empty(masks)], [first(classes), empty(classes)])
        for model in map(_model, ("Mask2Former", "MaskFormer"))
        for first in (torch.clone, empty)
    ]


def case_no_rows():
    return _with_an_empty_image(lambda x: x[:0])


def case_empty_lists():
    return _with_an_empty_image(lambda _: torch.as_tensor([]))
