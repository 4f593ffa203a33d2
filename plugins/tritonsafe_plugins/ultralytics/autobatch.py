"""`batch=-1`, which sets memory aside for the stock assigner on the data set's fullest image.

A run that worked must keep its batch size, and its model is not profiled again.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from typing import Any, Callable, Iterator

from tritonsafe.experimental import ignoring, log, random_state, reraise_interruption
from tritonsafe.plugin import expect, report_repair
from tritonsafe_plugins.common.installed import by_name, parameters_of

#: With fewer objects than this, the reserve is small.
#: ultralytics counts the fullest image four times, for a mosaic.
_FROM_OBJECTS = 1000


def check(function: Any) -> str | None:
    if "max_num_obj" not in parameters_of(function):
        return "this release sets nothing aside for the assigner"
    return expect(uses="LOGGER")(function)


def choose(stock: Callable[..., int], model: Any, *args: Any) -> int:
    given = by_name(stock, args)
    objects = given["max_num_obj"]
    if objects < _FROM_OBJECTS:
        return stock(model, *args)
    cause = f"AutoBatch sets aside the stock assigner's memory for {objects:,} objects an image"

    def without_the_reserve() -> int | None:
        """Some releases fill the reserve with random numbers. This call leaves no trace."""
        with ignoring(Exception), random_state.undone(), _silenced(stock.__globals__["LOGGER"]):
            return stock(model, **{**given, "max_num_obj": 1})
        return None

    try:
        batch = stock(model, *args)
    except RuntimeError as error:
        reraise_interruption(error)
        if not (fitting := without_the_reserve()):
            raise
        detail = f"{cause}, so no batch fitted; chose batch={fitting} without that"
        report_repair("autobatch", detail, error)
        return fitting
    log.inform(f"{cause}. tritonsafe does not need that, so more than batch={batch} may fit.")
    return batch


@contextlib.contextmanager
def _silenced(logger: logging.Logger) -> Iterator[None]:
    """For this thread. The second profile would seem to choose the batch size."""
    thread = threading.get_ident()

    def is_anothers(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_anothers)
    try:
        yield
    finally:
        logger.removeFilter(is_anothers)
