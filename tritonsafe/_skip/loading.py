"""Loading a batch without the samples that fail, in a worker or in the loader's own process."""

from __future__ import annotations

import copy
import itertools
import os
import pickle
import sys
import weakref
from typing import Any, Iterator, NamedTuple

from torch._utils import ExceptionWrapper
from torch.utils.data import Subset, get_worker_info

from tritonsafe._data import labels, suspects
from tritonsafe._data.fetching import Observer
from tritonsafe._data.samples import file_name, small_key
from tritonsafe._errors import summary
from tritonsafe._reporting import log
from tritonsafe._reporting.images import printable
from tritonsafe._reporting.samples import Sample
from tritonsafe._skip import errors
from tritonsafe_kernels.errors import frames_of, ignoring

_FAILED = object()


class Failure(NamedTuple):
    #: Its index as text, and its file if that tells it from the samples of any data set.
    key: str
    path: str | None
    sample: Sample
    kind: str
    detail: str
    #: The error itself, or from a worker, torch's wrapper of it.
    error: Any


class Incomplete(NamedTuple):
    """What a fetcher gives for a batch that had failures. torch can pin a named tuple."""

    #: Empty if there is no batch, and otherwise it alone.
    batch: list[Any]
    #: The indices of the samples in it, and of those among them that took a failed one's place.
    keys: list[Any]
    stand_ins: list[Any]
    failures: list[Failure]


class _TooManyFailures(Exception):
    """Leaves an endless stream in which nothing loads."""


def length_of(data_set: Any) -> int | None:
    with ignoring(TypeError, NotImplementedError):
        return len(data_set)
    return None


def is_detectron2s(data_set: Any) -> bool:
    """It hides a list of samples and a sampler in an iterable data set."""
    kind = getattr(sys.modules.get("detectron2.data.common"), "ToIterableDataset", None)
    return type(data_set) is kind


def _loads_whole_batches(data_set: Any) -> bool:
    """A `Subset`'s own `__getitems__` only passes them on. In an older torch it has none."""
    while type(data_set) is Subset and hasattr(Subset, "__getitems__"):
        data_set = data_set.dataset
    return bool(getattr(data_set, "__getitems__", None))


def _for_the_main_process(error: Exception) -> Any:
    if (worker := get_worker_info()) is None:
        return error
    wrapper = ExceptionWrapper(where=f"in DataLoader worker process {worker.id}")
    kind, wrapper.exc_type = wrapper.exc_type, RuntimeError
    with ignoring(AttributeError, pickle.PicklingError):  # a local class would lose the batch
        wrapper.exc_type = pickle.loads(pickle.dumps(kind))
    return wrapper


def _is_fatal(error: Exception) -> bool:
    return errors.is_for_the_program(error) or errors.has_broken_the_gpu(error)


class _Reader:
    """A data set whose samples are tried twice, and are then `_FAILED`."""

    def __init__(self, data_set: Any, loads_whole_batches: bool = False) -> None:
        self._data_set, self.loads_whole_batches = data_set, loads_whole_batches
        self.failures: list[Failure] = []

    def read(self, key: Any) -> Any:
        data_set = self._data_set
        return data_set.__getitems__([key]) if self.loads_whole_batches else data_set[key]

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.read(key)
        except Exception as error:
            if _is_fatal(error):
                raise
            first_error = printable(summary(error))
        try:
            sample = self.read(key)
        except Exception as error:
            if _is_fatal(error):
                raise
            self.failures.append(self._failure(key, error))
            return _FAILED
        log.warn(f"{self._listed(key)} loaded on a second try, after {first_error}")
        return sample

    def _listed(self, key: Any) -> Sample:
        return labels.look_up(self._data_set, [small_key(key)])[0]

    def _failure(self, key: Any, error: Exception) -> Failure:
        listed, file = self._listed(key), suspects.file_in(frames_of(error)[2:])
        path = file_name(listed.name) if os.path.dirname(listed.name or "") else None
        facts = suspects.with_file(listed, file), type(error).__name__, summary(error)
        return Failure(repr(key), path, *facts, _for_the_main_process(error))

    def take_failures(self) -> list[Failure]:
        failures, self.failures = self.failures, []
        return failures


class _Fetch:
    """Stands in for the `fetch` of a data set that has indices."""

    def __init__(self, fetcher: Any, data_set: Any, observer: Observer, limit: int) -> None:
        self._data_set, self._observer, self._limit = data_set, observer, limit
        self._is_batched = fetcher.auto_collation
        self._reader = _Reader(data_set, self._is_batched and _loads_whole_batches(data_set))
        # Ranks may gather their batches' results, which needs one shape.
        self._keeps_size = fetcher.drop_last or log.rank() is not None
        self._last_good_keys: list[Any] = []

    def __call__(self, indices: Any) -> Any:
        keys = list(indices) if self._is_batched else [indices]
        self._observer.notice_batch()
        if (whole := self._whole_batch(keys)) is not _FAILED:
            self._last_good_keys = keys
            return self._observer.collate(whole)
        loaded = []
        for key in keys:
            self._observer.begin_sample()
            if (sample := self._reader[key]) is not _FAILED:
                loaded.append((key, sample))
        self._last_good_keys = [key for key, _ in loaded] or self._last_good_keys
        if not (failures := self._reader.take_failures()):
            return self._collate(loaded)
        wanted = len(failures) if self._keeps_size else int(not loaded)
        stand_ins = list(itertools.islice(self._stand_ins(keys), wanted))
        kept = [small_key(key) for key, _ in loaded + stand_ins]
        self._observer.change_samples(kept)
        if not kept:
            self._observer.end_batch()
            return Incomplete([], [], [], failures)
        return Incomplete([self._collate(loaded + stand_ins)], kept, kept[len(loaded) :], failures)

    def _whole_batch(self, keys: list[Any]) -> Any:
        try:
            if self._reader.loads_whole_batches:
                return self._data_set.__getitems__(keys)
        except Exception as error:
            if _is_fatal(error):
                raise
        return _FAILED

    def _stand_ins(self, keys: list[Any]) -> Iterator[tuple[Any, Any]]:
        """Samples that the sampler has given, loaded again, since collating may change one."""
        candidates = self._last_good_keys * len(keys)
        first, length = small_key(keys[0]), length_of(self._data_set)
        if not candidates and length and type(first) is int:  # nothing has loaded yet
            candidates = [(first + x) % length for x in range(1, self._limit + 2 * len(keys))]
        for key in candidates:
            with ignoring(Exception):
                yield key, self._reader.read(key)

    def _collate(self, loaded: list[tuple[Any, Any]]) -> Any:
        samples = [sample for _, sample in loaded]
        if self._reader.loads_whole_batches:
            samples = self._data_set.__getitems__([key for key, _ in loaded])
        return self._observer.collate(samples if self._is_batched else samples[0])


class _FetchFromStream:
    """Stands in for the `fetch` of detectron2's endless stream, whose next sample moves up."""

    def __init__(self, fetcher: Any, limit: int) -> None:
        self._fetcher, self._limit = weakref.ref(fetcher), limit
        stream = copy.copy(fetcher.dataset)
        stream.dataset = self._reader = _Reader(stream.dataset)
        fetcher.dataset_iter = filter(self._has_loaded, stream)

    def _has_loaded(self, sample: Any) -> bool:
        failures = self._reader.failures
        if len({x.key for x in failures}) > self._limit or len(failures) > 100 * self._limit:
            raise _TooManyFailures
        return sample is not _FAILED

    def __call__(self, indices: Any) -> Any:
        fetcher: Any = self._fetcher()
        try:
            batch = [type(fetcher).fetch(fetcher, indices)]
        except _TooManyFailures:
            batch = []
        failures = self._reader.take_failures()
        return Incomplete(batch, [], [], failures) if failures else batch[0]


def tolerate(fetcher: Any, data_set: Any, observer: Observer, limit: int) -> None:
    """Any other iterable data set is left alone, since a generator that has raised is finished."""
    if not hasattr(fetcher, "dataset_iter"):
        fetcher.fetch = _Fetch(fetcher, data_set, observer, limit)
    elif is_detectron2s(data_set):
        fetcher.fetch = _FetchFromStream(fetcher, limit)
