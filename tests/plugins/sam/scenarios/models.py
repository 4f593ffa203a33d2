"""Small models of SAM and SAM 2 with random weights, through their public predictors."""

import functools
import io
import warnings

import numpy as np
import torch
from sam2.build_sam import build_sam2
from sam2.sam2_image_predictor import SAM2ImagePredictor
from segment_anything import SamPredictor, modeling
from torch.nn import functional as F

from plugins.common.scenarios.helpers import boxes_of, digest

SIDE = 128
IMAGES = [np.random.RandomState(0).randint(256, size=(n, 90, 3), dtype=np.uint8) for n in (60, 70)]


def built_once(build):
    """The weights do not depend on which case comes first."""

    @functools.lru_cache(maxsize=None)
    def built():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return build()

    return built


@built_once
def sam():
    encoder = modeling.ImageEncoderViT(SIDE, embed_dim=16, depth=1, num_heads=2, out_chans=32)
    prompts = modeling.PromptEncoder(32, (SIDE // 16,) * 2, (SIDE, SIDE), 16)
    transformer = modeling.TwoWayTransformer(2, 32, 2, 32)
    decoder = modeling.MaskDecoder(transformer_dim=32, transformer=transformer)
    return modeling.Sam(encoder, prompts, decoder).eval()


@built_once
def sam2():
    smaller = [f"++model.image_size={SIDE}", "++model.memory_attention.num_layers=1"]
    config = "configs/sam2.1/sam2.1_hiera_t.yaml"
    return build_sam2(config, device="cpu", hydra_overrides_extra=smaller)


def sam_predictor():
    predictor = SamPredictor(sam())
    predictor.set_image(IMAGES[0])
    return predictor


def sam2_predictor():
    predictor = SAM2ImagePredictor(sam2())
    predictor._bb_feat_sizes = [(SIDE // stride,) * 2 for stride in (4, 8, 16)]
    return predictor


def each_option(predict):
    return [
        predict(multimask_output=many, return_logits=logits)
        for many in (True, False)
        for logits in (True, False)
    ]


# Each of these takes `count` prompts.


def sam_boxes(count):
    predict = sam_predictor().predict_torch
    return each_option(functools.partial(predict, None, None, boxes_of(count, SIDE)))


def sam_points_and_masks(count):
    points, labels = torch.rand(count, 3, 2) * SIDE, torch.ones(count, 3)
    masks = torch.rand(count, 1, SIDE // 4, SIDE // 4)
    return sam_predictor().predict_torch(points, labels, boxes_of(count, SIDE), masks)


def sam_one_box(count):
    box = boxes_of(count, 60).numpy()[:1]
    return each_option(functools.partial(sam_predictor().predict, box=box))


def sam_forward(count):
    image = {"image": torch.rand(3, SIDE, SIDE), "original_size": (50, 40)}
    return sam()([{**image, "boxes": boxes_of(n, SIDE)} for n in (count, 3)], True)


def sam2_boxes(count):
    predictor = sam2_predictor()
    predictor.set_image(IMAGES[0])
    boxes = boxes_of(count, 60)
    results = each_option(functools.partial(predictor.predict, box=boxes.numpy()))
    return [*results, predictor.predict(box=boxes.tolist())]


def sam2_points_and_masks(count):
    predictor = sam2_predictor()
    predictor.set_image(IMAGES[0])
    masks = np.random.rand(count, 1, SIDE // 4, SIDE // 4)
    return predictor.predict(np.random.rand(count, 3, 2) * 60, np.ones((count, 3)), None, masks)


def sam2_batch(count):
    predictor = sam2_predictor()
    predictor.set_image_batch(IMAGES)
    results = predictor.predict_batch(box_batch=[boxes_of(n, 60).numpy() for n in (count, 3)])
    return list(zip(*results))


def decoder_and_input(name, count):
    encoder, decoder = (
        (sam().prompt_encoder, sam().mask_decoder)
        if name == "sam"
        else (sam2().sam_prompt_encoder, sam2().sam_mask_decoder)
    )
    with torch.no_grad():
        positions, prompts = encoder.get_dense_pe(), encoder(None, boxes_of(count, SIDE), None)
    arguments = torch.rand_like(positions), positions, *(x.detach() for x in prompts), True
    if name == "sam2":
        arguments += count > 1, [torch.rand(1, 32, 32, 32), torch.rand(1, 64, 16, 16)]
    return decoder, arguments


def fine_tuning(name, count):
    """The loss has a learnt weight, to which a NaN would spread."""
    decoder, arguments = decoder_and_input(name, count)
    decoder.zero_grad()
    weight = torch.ones((), requires_grad=True)
    masks, qualities = decoder(*arguments)[:2]
    loss = F.binary_cross_entropy_with_logits(masks, torch.ones_like(masks)) + qualities.mean()
    (loss * weight).backward()
    gradients = {key: p.grad for key, p in decoder.named_parameters() if p.grad is not None}
    gradients["weight"] = weight.grad
    return {
        "loss": loss.item(),
        "reached": list(gradients),
        "largest": torch.stack([x.abs().max() for x in gradients.values()]).max().item(),
        "bits": digest(gradients.values()),
    }


sam_fine_tuning = functools.partial(fine_tuning, "sam")
sam2_fine_tuning = functools.partial(fine_tuning, "sam2")

for _name in (
    *("sam_boxes", "sam_points_and_masks", "sam_one_box", "sam_forward", "sam_fine_tuning"),
    *("sam2_boxes", "sam2_points_and_masks", "sam2_batch", "sam2_fine_tuning"),
):
    # The empty batch comes first, so that no earlier one has shown the guard a shape.
    globals()[f"case_{_name}_of_none"] = functools.partial(globals()[_name], 0)
    globals()[f"case_{_name}"] = functools.partial(globals()[_name], 2)


def case_no_box_beside_points():
    return sam_predictor().predict(np.ones((1, 2)), np.ones(1), np.zeros((0, 4)))


def case_batches_given_to_attention():
    sizes, transformer = [], sam2().sam_mask_decoder.transformer
    with transformer.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
        for count in (0, 2):
            sam2_points_and_masks(count)
    return sizes


def case_traced():
    """The saved graphs' ops, and what they give."""
    found = []
    for name in ("sam", "sam2"):
        decoder, arguments = decoder_and_input(name, 2)

        class Fixed(torch.nn.Module):
            def __init__(self, decoder, options):
                super().__init__()
                self.decoder, self.options = decoder, options

            def forward(self, *tensors):
                return self.decoder(*tensors, *self.options)

        file = io.BytesIO()
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fixed = Fixed(decoder, arguments[4:])
            torch.jit.save(torch.jit.trace(fixed, arguments[:4], check_trace=False), file)
            loaded = torch.jit.load(io.BytesIO(file.getvalue()))
            found += [node.kind() for node in loaded.inlined_graph.nodes()], loaded(*arguments[:4])
    return found


def case_compiled():
    """SAM 2's video predictor compiles its decoder as one graph."""
    decoder, arguments = decoder_and_input("sam2", 2)
    with torch.no_grad():
        return torch.compile(decoder.forward, backend="eager", fullgraph=True)(*arguments)
