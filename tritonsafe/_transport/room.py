"""Whether shared memory or descriptors are short."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import resource
import time
from typing import Callable, Iterator, TypeVar

from tritonsafe_kernels.errors import ignoring, reraise_interruption

T = TypeVar("T")

FOLDER = "/dev/shm"

#: The two shortages, as the log and the report name them.
MEMORY, DESCRIPTORS = "a loader's shared memory", "a loader's open files"

#: A storage of fewer bytes is cheap to copy, so it is the first to do without a descriptor.
LARGE = 2**18

#: Left for the rest of the program. Each worker of the next loader takes four.
_SPARE_DESCRIPTORS = 256

#: Left in /dev/shm, where each semaphore of the next loader takes a page.
_SPARE_BYTES = 2**22

#: With room for fewer storages of its size than this, a process waits for its turn.
_RIVALS = 32

_TRIES, _PAUSE_SECONDS = 5000, 0.002
_waits_for_turns = True


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def is_spare(descriptor: int, size: int) -> bool:
    """Whether it is too near the limit for a storage of `size` bytes to keep.

    The lowest free number is always given out, so there is no need to count those in use.
    """
    limit = descriptor_limit()
    spare = min(_SPARE_DESCRIPTORS, limit // 4)
    return descriptor >= limit - (spare if size < LARGE else spare // 2)


def has_descriptor(size: int) -> bool:
    try:
        descriptor = os.open(os.sep, os.O_PATH)
    except OSError as error:
        reraise_interruption(error)
        if error.errno == errno.EMFILE:
            return False
        raise
    os.close(descriptor)
    return not is_spare(descriptor, size)


def _has_room(size: int) -> bool:
    found = os.statvfs(FOLDER)
    has_no_limit = found.f_blocks == 0
    return has_no_limit or found.f_bavail * found.f_frsize >= size + _SPARE_BYTES


def allocate(size: int, make: Callable[[], T], fill: Callable[[T], object] = id) -> T | None:
    """The result of `make`, which takes `size` bytes of /dev/shm, or None if they are not there.

    Older torch takes each page as it is written, and dies of SIGBUS if another process was quicker.
    So the last room is taken under a lock, by `fill` if `make` writes nothing.
    """
    try:
        if _has_room(_RIVALS * size):
            return make()
        if _has_room(size):
            with _turn():
                if _has_room(size):
                    fill(made := make())
                    return made
    except RuntimeError as error:  # a program that takes no turns was quicker
        reraise_interruption(error)
        if "unable to allocate shared memory" not in str(error):  # its errno can be wrong
            raise
    return None


@contextlib.contextmanager
def _turn() -> Iterator[None]:
    """Lock the folder itself, which other loaders, ranks and jobs see too."""
    global _waits_for_turns
    folder = os.open(FOLDER, os.O_RDONLY)
    try:
        for _ in range(_TRIES if _waits_for_turns else 0):
            with ignoring(BlockingIOError):
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(_PAUSE_SECONDS)
        else:  # its holder may have been suspended
            _waits_for_turns = False
        yield
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep it
        os.close(folder)
