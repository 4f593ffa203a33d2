"""Watching a loader's samples being loaded, in its own process or in a worker."""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable, Sequence

from torch.utils.data import Subset, get_worker_info

from tritonsafe._code import callers
from tritonsafe._data import labels, naming
from tritonsafe._data.notes import Layout, Notes
from tritonsafe._data.samples import MOST_SAMPLES, small_keys
from tritonsafe._data.sharing import SharedNotes, received
from tritonsafe._dispatch.modes import call_outside_graph, never_compile
from tritonsafe_kernels.errors import ignoring

#: In a worker, the recorder of its own loader.
in_this_worker: Recorder | None = None


class Recorder:
    """Takes notes of one fetcher's samples, by standing in for its `collate_fn`."""

    def __init__(self, fetcher: Any, shared: SharedNotes | None = None) -> None:
        self._collate, self._is_batched = fetcher.collate_fn, fetcher.auto_collation
        self.shared, self._worker = shared, getattr(get_worker_info(), "id", 0)
        self._layout: Layout | None = None
        self._batches = 0
        #: How many of this batch's samples have been begun. It is 0 once all are loaded.
        self.begun = 0
        #: Those of the last batch, if there are no workers.
        self.notes: Notes | None = None
        fetcher.collate_fn = self.collate
        never_compile(Recorder.collate)
        if not hasattr(fetcher, "dataset_iter"):
            fetcher.dataset = _CountingDataSet(fetcher.dataset, self)

    def set_begun(self, count: int) -> None:
        self.begun = count
        if self.shared:
            self.shared.set_begun(self._worker, count)

    def release(self) -> None:
        """Drop the `collate_fn` with its fetcher, since it may be a method of the data set."""
        self._collate = None

    def collate(self, loaded: Any) -> Any:
        call_outside_graph(self._note, loaded)
        return self._collate(loaded)

    @naming.hook
    def _note(self, loaded: Any) -> None:
        self.set_begun(0)
        samples = loaded if self._is_batched else [loaded]
        is_usual = type(samples) is list and 0 < len(samples) <= MOST_SAMPLES
        self.notes = self._read(samples) if is_usual else None
        if self.shared:
            # These are the variables of torch's `_worker_loop`.
            found = next(callers.variables("idx", "index", "dataset", "persistent_workers"))
            number, indices, data_set, is_persistent = found
            if is_persistent and self.notes and not any(self.notes.names):
                # The main process may have reordered its own list since this copy was made.
                keys = small_keys(indices, self._is_batched)
                if len(keys) == len(samples):
                    self.notes.names[:] = [x.name for x in labels.look_up(data_set, keys)]
            self.shared.write(number, self.notes)

    def _read(self, samples: Sequence[Any]) -> Notes | None:
        """Take notes. An empty sample may hide its layout, so that is sought again now and then."""
        self._batches += 1
        is_power_of_two = self._batches.bit_length() > (self._batches - 1).bit_length()
        # A tensor may have no plain shape, as a nested one, or other axes than its batch-mates.
        with ignoring(LookupError, RuntimeError, TypeError):
            if self._layout is None or is_power_of_two:
                self._layout = Layout(samples[0])
            return self._layout.read(samples)
        return None


class _CountingDataSet:
    """A data set as its fetcher sees it, which counts the samples that are begun.

    Its methods are properties that return the data set's own, so no frame of ours is running while
    a sample loads. Tracebacks and warnings are then stock's.
    """

    def __init__(self, data_set: Any, recorder: Recorder) -> None:
        self._data_set, self._recorder = data_set, recorder
        self._load = functools.partial(operator.getitem, data_set)

    @property
    def __getitem__(self) -> Callable[[Any], Any]:
        recorder = self._recorder
        recorder.begun += 1
        if recorder.shared:
            recorder.set_begun(recorder.begun)
        return self._load

    @property
    def __getitems__(self) -> Any:
        data_set: Any = self._data_set
        if type(data_set) is Subset:  # its own loop goes through the inner data set
            data_set = Subset(_CountingDataSet(data_set.dataset, self._recorder), data_set.indices)  # type: ignore[arg-type]
        return data_set.__getitems__


def create_fetcher(stock: Callable[..., Any], /, *args: Any) -> Any:
    """Give a worker's fetcher a `Recorder`. A worker makes a fetcher for each pass."""
    fetcher = stock(*args)
    return _record_in_worker(fetcher) if get_worker_info() else fetcher


@naming.hook
def _record_in_worker(fetcher: Any) -> None:
    global in_this_worker
    if shared := received(fetcher.collate_fn):
        in_this_worker = Recorder(fetcher, shared)
