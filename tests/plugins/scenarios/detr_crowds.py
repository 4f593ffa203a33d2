"""Steps of transformers' DETRs that do not fit, that have NaN, and that several ranks take."""

import os
import sys
from functools import partial

import torch
import transformers

from plugins.scenarios import detr_batches as made
from plugins.scenarios import detr_transformers as api
from plugins.scenarios.stages import both_ways, capped

CROWD = [3, 2500]


def _crowded(megabytes, name, counts=CROWD, **settings):
    network = api.model(name, **settings)
    made.step(network, partial(api.loss, network, [3, 70]))  # the probes, and every import
    return both_ways(megabytes, lambda: made.step(network, partial(api.loss, network, counts)))


def case_rt_detr():
    """It keeps its weights, as every release before 5 does."""
    return _crowded(900, "RTDetr", attn_implementation="eager", decoder_attention_heads=2, dropout=0.1)


def case_d_fine():
    return _crowded(900, "DFine", attn_implementation="eager", decoder_attention_heads=2)
