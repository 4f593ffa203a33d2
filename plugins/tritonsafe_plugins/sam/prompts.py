"""What a batch of no prompts needs besides the guard."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from tritonsafe.plugin import report_repair
from tritonsafe_plugins.common.empty import stock_or

Stock = Callable[..., Any]


def predict(
    stock: Stock, predictor: Any, points: Any, labels: Any, box: Any, mask: Any, *options: Any
) -> Any:
    """SAM's call for a single prompt, whose results have no axis of prompts, but one of masks.

    Beside points or a mask, no box could mean either no prompt or one without a box, so that
    keeps its error.
    """
    is_empty = isinstance(box, np.ndarray) and box.size == 0
    if not is_empty or points is not None or mask is not None:
        return stock(predictor, points, labels, box, mask, *options)

    def repair() -> Any:
        # Only the model knows its results' shapes and dtypes.
        results = stock(predictor, None, labels, np.zeros(4), None, *options)
        report_repair("cat", f"no box in {box.shape}; returned no masks")
        return tuple(result[:0].copy() for result in results)

    return stock_or(lambda: stock(predictor, points, labels, box, mask, *options), repair)


def predict_masks(
    stock: Stock,
    decoder: Any,
    image: Tensor,
    positions: Tensor,
    sparse_prompts: Tensor,
    dense_prompts: Tensor,
    repeat_image: bool,
    features: Any,
) -> Any:
    """SAM 2 repeats the image only for two prompts or more, but it must be repeated 0 times too.

    The call then reaches the guard's repair, which is the one that is logged.
    """
    if sparse_prompts.shape[0] == 0 and image.shape[0] == 1:
        repeat_image = True
    return stock(decoder, image, positions, sparse_prompts, dense_prompts, repeat_image, features)


def accepting_no_prompts(transformer: Stock) -> Stock:
    """An empty batch gains one prompt of zeros, whose results are cut off."""

    def call(*batches: Any, **options: Any) -> Any:
        if not (batches and all(isinstance(x, Tensor) and x.shape[:1] == (0,) for x in batches)):
            return transformer(*batches, **options)
        # Concatenating keeps the results in the graph, so each weight gets its zero gradient.
        padded = [torch.cat([x, x.new_zeros((1, *x.shape[1:]))]) for x in batches]
        return tuple(result[:0] for result in transformer(*padded, **options))

    return call
