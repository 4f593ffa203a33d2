"""A fork that the plugins have never seen. Its stand-in must be on the path."""

from functools import partial

import torch
from lab.parts import decoding, objective, pairing

from plugins.common.scenarios.stages import both_ways, capped
from plugins.detr.scenarios import batches as made


def _matching(kind, counts=(0, 0, 0, 300, 350, 250, 300, 300)):
    targets = made.targets(counts)
    guesses = {"pred_boxes": made.boxes(8, 500), "scores": torch.rand(8, 500, made.CLASSES)}
    return lambda: (
        [torch.stack(x).tolist() for x in kind()(guesses, targets)],
        torch.rand(1).item(),
    )


def case_matcher():
    return both_ways(150, _matching(pairing.Pairing))


def case_matcher_with_an_image_of_one_box_or_as_many_as_queries():
    return both_ways(150, _matching(pairing.Relative, (0, 1, 4, 500, 510, 520, 530, 100)))


def case_matcher_that_mixes_images():
    return capped(150, _matching(pairing.Scaled))


def _box_step(loss):
    free, truth = torch.nn.ParameterList([made.boxes(4096)]), made.boxes(4096)
    return partial(made.step, free, lambda: loss(free[0], truth))


def case_diagonal():
    return both_ways(150, _box_step(objective.box_loss))


def case_diagonal_that_mixes_pairs():
    return capped(150, _box_step(objective.relative_loss))


def decoder_loss(decoder, noised):
    """`targets` is there to be found."""
    targets, count = made.targets([3, noised // 2]), noised + 30
    mask = torch.zeros(count, count, dtype=torch.bool)
    mask[noised:, :noised] = True
    return (
        decoder(torch.rand(count, len(targets), 16), torch.rand(count, 2, 1), mask).square().mean()
    )


def _decoder_step(decoder, noised=1200):
    made.step(decoder, partial(decoder_loss, decoder, 10))
    return partial(made.step, decoder, partial(decoder_loss, decoder, noised))


def case_decoder():
    return both_ways(150, _decoder_step(decoding.QueryDecoder()))


def case_two_heads_too_large():
    decoder = decoding.QueryDecoder()
    return made.with_and_without_a_cap(
        100, _decoder_step(decoder, 2000), decoder.layers[0].attention
    )


def case_decoder_with_statistics():
    decoder = decoding.QueryDecoder()
    decoder.layers[1].drop = torch.nn.BatchNorm1d(2)
    return capped(150, _decoder_step(decoder))


def case_dropout_among_the_weights():
    """The loss's slope along its gradient, beside that gradient's length, in a rescue."""
    decoder = decoding.QueryDecoder(dropout=0.5).double()
    weight = decoder.layers[0].attention.in_proj_weight
    torch.set_default_dtype(torch.float64)
    try:
        step = partial(capped, 150, _decoder_step(decoder, 700))
        if isinstance(before := step(), str):
            return before
        length = weight.grad.norm().item()
        weight.data += 1e-6 * weight.grad / length
        return (step()[0] - before[0]) / 1e-6, length
    finally:
        torch.set_default_dtype(torch.float32)
