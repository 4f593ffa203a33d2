"""The layout of a record. Each slot has a fixed place, and holds a JSON object behind a checksum.

Only what is written takes room on the disk. A slot may be added at the end, where an older
record reads as empty. Any other change to this layout needs a new `VERSION`.
"""

from __future__ import annotations

import json
import struct
import zlib
from typing import Any, NamedTuple

VERSION = 1

#: The file's first bytes, which its version and a newline follow.
MAGIC = b"tritonsafe record "

_KB = 1024

#: The length of what follows, and its CRC.
_FRAME = struct.Struct("<II")

#: Before each loading slot: how many of the batch's samples have been begun, and when the last was.
#: That count is 0 once the batch is done, and `WHOLE_BATCH` while no single sample is being loaded.
PROGRESS = struct.Struct("<Id")
WHOLE_BATCH = 2**32 - 1

_encoder = json.JSONEncoder(check_circular=False, separators=(",", ":"))


class Slot(NamedTuple):
    offset: int
    size: int


class Status(NamedTuple):
    """What a process is doing. It is written several times a step, so it is not JSON."""

    time: float
    #: A place in `PHASES`.
    phase: int
    step: int
    epoch: int
    #: How many batches it has asked for, and the number of the iterator that it last asked.
    requests: int
    loader: int
    has_gradients: bool
    #: Bit n is set if it may be running the batch whose serial is `requests - n`.
    held: int
    #: Those batches' place in `ROLES`.
    role: int
    is_certain: bool
    #: The worker that it is waiting for, if that has a pid.
    worker: int
    workers_pid: int


STATUS, STATUS_OFFSET = struct.Struct("<dBQQQQ?QB?II"), 32

#: In the order of a training loop, from the moment that its count of steps goes up.
PHASES = "backward", "idle", "loading", "running", "forward"
BACKWARD, IDLE, WAITING, RUNNING, FORWARD = range(len(PHASES))

ROLES = "running", "one_of", "recent"

HEADER = Slot(_KB, 3 * _KB)
MEMORY = Slot(4 * _KB, 4 * _KB)
NAN = Slot(8 * _KB, 12 * _KB)
ENDING = Slot(20 * _KB, 12 * _KB)

_LARGE = 16 * _KB

#: The last batches, in a ring. A status stands before each, which saves a write. The latest counts.
BATCHES = [Slot(32 * _KB + x * _LARGE + STATUS.size, _LARGE - STATUS.size) for x in range(12)]
STATUS_OFFSETS = [STATUS_OFFSET, *(slot.offset - STATUS.size for slot in BATCHES)]

#: What is being loaded: the first by the process itself, and the others by its workers.
LOADING = [
    Slot(sum(BATCHES[-1]) + x * _LARGE + PROGRESS.size, _LARGE - PROGRESS.size) for x in range(65)
]

SKIPS = Slot(sum(LOADING[-1]), 2 * _LARGE)

MOST_BYTES = sum(SKIPS)


def encode(value: object) -> bytes:
    return _encoder.encode(value).encode()


def frame(slot: Slot, text: bytes) -> bytes:
    """The bytes that put JSON `text` in a slot. Too long a text is compressed, or else left out."""
    room = slot.size - _FRAME.size
    if len(text) > room:
        text = zlib.compress(text, 1)
    if len(text) > room:
        text = b""
    return _FRAME.pack(len(text), zlib.crc32(text)) + text


def fits(slot: Slot, text: bytes) -> bool:
    return len(frame(slot, text)) > _FRAME.size


def read(record: bytes, slot: Slot) -> Any:
    """The slot's value, or None if it is empty or was being written."""
    start = slot.offset + _FRAME.size
    if len(record) < start:
        return None
    length, checksum = _FRAME.unpack_from(record, slot.offset)
    text = record[start : start + length]
    if not text or zlib.crc32(text) != checksum:
        return None
    return json.loads(text if text.startswith(b"{") else zlib.decompress(text))
