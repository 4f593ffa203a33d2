from typing import Callable

from torch import Tensor

from tritonsafe import Guard, Plugin, Replace
from tritonsafe.plugin import expect, report_repair


def box_loss(stock: Callable[..., Tensor], predicted: Tensor, target: Tensor) -> Tensor:
    if len(predicted):
        return stock(predicted, target)
    report_repair("mean", f"no boxes in {tuple(predicted.shape)}; the loss is zero")
    return predicted.sum()  # attached to the graph, so that every rank has a gradient


plugin = Plugin(
    "tinydet",
    [
        Guard("tinydet:Head.forward", "it fails to reshape no rows", expect(uses="view")),
        Replace(
            "tinydet:box_loss",
            "the mean of no rows is NaN",
            box_loss,
            expect(params="predicted target", only="abs mean"),
        ),
    ],
)
