"""Loaders that are short of something. Each case that is named gets a process and a /dev/shm.

It prints JSON. For each case: a digest of the batches, where their memory was, and the log.
"""

import collections
import contextlib
import ctypes
import fcntl
import hashlib
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from multiprocessing.queues import Queue
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import torch
from torch.utils.data import DataLoader

CLONE_NEWNS = 0x20000

#: In such a run no case makes anything short, so stock gives the batches that are wanted.
HAS_PLENTY = "PLENTY" in os.environ

digest, places = hashlib.sha1(), collections.Counter()


def place_of(tensor):
    if not tensor.is_shared():
        return "private"
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(x, 16) for x in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < end:
                return "memfd" if "/memfd:" in line else "shm"


def note(*tensors):
    for x in tensors:
        digest.update(repr((type(x), x.dtype, x.shape, x.stride(), x.storage_offset())).encode())
        values = x.detach().as_subclass(torch.Tensor).contiguous().view(-1)
        values = values[:: 1 + len(values) // 997].double()
        digest.update(repr(values.tolist()).encode())
    places.update(place_of(x) for x in tensors[:: 1 + len(tensors) // 40] if x.numel())


def start_of(tensor):
    """The address of its storage."""
    return tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()


def limit_files(soft=1024, hard=1024):
    if HAS_PLENTY:
        soft = hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft, hard


@contextlib.contextmanager
def leaving(free):
    """Fills /dev/shm but for that many bytes."""
    found = os.statvfs("/dev/shm")
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        if not HAS_PLENTY:
            os.posix_fallocate(file.fileno(), 0, found.f_bavail * found.f_frsize - free)
        yield


class Samples:
    def __init__(self, make, length):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def load(make, length, size=None, workers=2, **options):
    options.setdefault("timeout", 300)
    options.setdefault("multiprocessing_context", "fork")
    return DataLoader(Samples(make, length), size, num_workers=workers, **options)


def image(index):
    return torch.arange(640.0).add(index).expand(3, 640, 640).contiguous()


def target(index):
    return torch.full((1 + index % 5, 4), float(index)), torch.arange(index % 3)


def case_stacked_images(**options):
    for batch in load(image, 32, 16, **options):
        note(batch)


def case_listed_images(**options):
    for batch in load(image, 32, 16, collate_fn=list, **options):
        note(*batch)


def case_racing_workers():
    kept = list(load(image, 24, workers=8))
    note(*kept)
    assert len(list(load(target, 8, workers=8))) == 8  # there is room for their semaphores


def case_file_system():
    torch.multiprocessing.set_sharing_strategy("file_system")
    case_stacked_images()
    case_listed_images()


def case_no_memfd():
    if storages := sys.modules.get("tritonsafe._transport.storages"):
        storages._memfd_create = None
    for batch in load(image, 16, 16):
        note(batch)


def keep_targets(passes=1, **options):
    loader = load(target, 720, 16, collate_fn=list, **options)
    kept = [x for _ in range(passes) for batch in loader for sample in batch for x in sample]
    note(*kept)
    return kept


def case_kept_targets():
    limit_files()
    kept = keep_targets()
    for batch in load(image, 4, 2, workers=4):  # a later loader starts, and inherits them all
        note(batch)
    note(*kept)


def case_soft_limit():
    limits = limit_files(1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    keep_targets(passes=2, persistent_workers=True)
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == limits


def case_one_large_batch():
    limit_files()
    for batch in load(target, 720, 720, collate_fn=list):
        note(*(x for sample in batch for x in sample))


def case_many_stacked_fields():
    limit_files(256, 256)
    for batch in load(lambda i: [torch.tensor([i, n]) for n in range(300)], 2, 2):
        note(*batch)


def case_cached_targets():
    """Once it has sent them, a worker keeps a descriptor for each."""
    limit_files(256, 256)
    cache = [target(i)[0] for i in range(600)]
    loader = load(cache.__getitem__, 600, 16, collate_fn=list, persistent_workers=True)
    note(*[x for _ in range(2) for batch in loader for x in batch])


class Tagged(torch.Tensor):
    pass


def views(index):
    base = torch.arange(2**17 if index % 2 else 12.0).add(index).view(-1, 4)
    tagged = base[2:].as_subclass(Tagged)
    tagged.tag = index
    half = base.to(torch.bfloat16)
    return base, base[1:, ::2], base.t(), tagged, torch.nn.Parameter(half), base[:0].clone()


def check_views(length):
    kept = list(load(views, length, collate_fn=tuple))
    for index, sample in enumerate(kept):
        note(*sample[:5])
        assert len({start_of(x) for x in sample[:4]}) == 1
        assert sample[3].tag == index and sample[4].requires_grad and not len(sample[5])
    assert len({start_of(sample[0]) for sample in kept}) == length


def case_views_without_memory():
    with leaving(2**18):
        check_views(4)


def case_views_without_files():
    limit_files(128, 128)
    check_views(80)


def case_views_of_one_table():
    table = torch.arange(2.0**20).view(-1, 4)
    with leaving(2**18):
        kept = list(load(lambda i: table[i : i + 2], 12, workers=1))
    note(*kept)
    assert len({start_of(x) for x in kept}) == 1


def case_a_table_that_changes():
    table = torch.zeros(8)
    with leaving(2**18):
        loader = load(lambda _: table.add_(1)[:2], 1, workers=1, persistent_workers=True)
        assert (first := next(iter(loader))).tolist() == [1, 1]
        assert next(iter(loader)).tolist() == [2, 2]
    assert first.shape == (2,)  # it was still alive when the second came


class Counting:
    """Both of its counts are shared on purpose: one by the main process, and one by the worker."""

    def __init__(self):
        self.ours, self.theirs = torch.zeros(1).share_memory_(), None

    def __call__(self, index):
        if self.theirs is None:
            self.theirs = torch.zeros(1).share_memory_()
        if index < 150:
            return target(index)
        return self.ours.add_(1), self.theirs.add_(1)


def case_shared_on_purpose(**options):
    limit_files(128, 128)
    counting = Counting()
    loader = load(counting, 151, workers=1, persistent_workers=True, **options)
    kept = list(loader)
    ours, theirs = kept[-1]
    theirs.add_(10), counting.ours.add_(100)
    collections.deque(loader, 0)
    assert (ours.item(), theirs.item()) == (102, 12)
    note(*(x for sample in kept[:-1] for x in sample))


def case_a_queue_of_the_programs():
    """Sending a tensor through it is a way to share that tensor."""
    queue, count = torch.multiprocessing.get_context("fork").Queue(), torch.zeros(1)

    def send(_):
        if not count.is_shared():
            queue.put(count)
        return count.item()

    with leaving(2**18):
        loader = load(send, 1, workers=1, persistent_workers=True)
        list(loader)
        queue.get().add_(5)
        assert list(loader) == [5]


def case_pinned():
    """torch's own thread receives the batches. Without a GPU, a copy stands in for pinning."""
    from torch.utils.data._utils import pin_memory

    with contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():
            answers = {"is_available": True, "current_device": 0, "set_device": None}
            answers.update(current_device_index=0, set_device_index=None)
            answers.update(current_accelerator=torch.device("cuda"))
            for module in (torch.cuda, getattr(torch, "accelerator", None)):
                for name in answers.keys() & dir(module):
                    stack.enter_context(mock.patch.object(module, name, return_value=answers[name]))
            stack.enter_context(mock.patch.object(torch.Tensor, "pin_memory", lambda x, *_: x + 0))
        pinning = mock.patch.object(pin_memory, "pin_memory", wraps=pin_memory.pin_memory)
        calls = stack.enter_context(pinning)
        case_stacked_images(pin_memory=True)
        assert calls.call_count == 2
        case_listed_images(pin_memory=True)


def torchvision_sample(index):
    from torchvision import tv_tensors

    boxes = tv_tensors.BoundingBoxes(target(index)[0], format="CXCYWH", canvas_size=(640, index))
    return tv_tensors.Image(image(index)), boxes


def case_torchvision():
    torchvision_sample(0)  # so that the workers need not import it
    for batch in load(torchvision_sample, 32, 16, collate_fn=list):
        note(*(x for sample in batch for x in sample))
        digest.update(repr([(x.format, x.canvas_size) for _, x in batch]).encode())


class Stored:
    """A data set's own tensors, which spawning would share: one is too large, and the rest too many."""

    def __init__(self, count):
        self.images = torch.arange(5.0).view(5, 1).repeat(1, 2**22)
        # Older torch cannot spawn a process with two views of one storage.
        self.view = self.images[:] if torch.__version__ >= (2, 4) else self.images
        self.targets = [target(i)[0] for i in range(count)]

    def __call__(self, index):
        assert start_of(self.view) == start_of(self.images)
        stored = self.targets[index::16]
        return image(index), torch.cat(stored).sum() + self.view[index % 5, -1]


def case_spawn(method="spawn", count=300):
    limit_files(256, 256)
    for images, sums in load(Stored(count), 16, 16, workers=1, multiprocessing_context=method):
        note(images, sums)


def case_forkserver():
    case_spawn("forkserver", 200)  # the server takes no more than 256 descriptors


def case_spawn_with_shared():
    case_shared_on_purpose(multiprocessing_context="spawn")


class Nested:
    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        return pickle.loads, (bytes(ForkingPickler.dumps(self.tensor)),)


def case_plenty():
    for batch in load(image, 2, 1):
        note(batch)
    for first, second in load(lambda i: (x := target(i)[0], Nested(x)), 2):
        note(first, second)
    check_views(4)


def case_compiled():
    """`torch.compile` tries each function that runs within the loop, and warns of some of ours."""
    batches = iter(load(lambda i: (image(i), *target(i)), 32, 16, collate_fn=list))
    compiled = torch.compile(lambda: [x for batch in batches for x in batch], backend="eager")
    with warnings.catch_warnings(record=True) as caught:
        note(*(x for sample in compiled() for x in sample))
    assert not [x for x in caught if "_transport" in str(x.message)]


def case_suspended_rival():
    if room := sys.modules.get("tritonsafe._transport.room"):
        room._TRIES = 3
    fcntl.flock(os.open("/dev/shm", os.O_RDONLY), fcntl.LOCK_EX)
    note(*load(image, 2, workers=1))


def case_fault():
    if room := sys.modules.get("tritonsafe._transport.room"):
        room.is_spare = None
    case_plenty()


def die_of(error, _):
    """Stock prints the error of a batch that it cannot pickle, and then waits for it for ever."""
    print(error, file=sys.stderr, flush=True)
    os._exit(1)


def mount_own_shared_memory():
    """A new one for each case, since the last one's workers may still hold their share."""
    libc = ctypes.CDLL(None)
    assert libc.unshare(CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    size = "size=2g" if HAS_PLENTY else "size=64m"
    subprocess.run(["mount", "-t", "tmpfs", "-o", size, "tmpfs", "/dev/shm"], check=True)


def run(name, result):
    """It leaves at once, since stock can take many seconds to stop the workers of a failed loader."""
    try:
        os.setpgid(0, 0)
        mount_own_shared_memory()
        globals()[f"case_{name}"]()
        package = sys.modules.get("tritonsafe")
        repairs = sorted(x["op"] for x in package.repairs()) if package else []
        json.dump({"digest": digest.hexdigest(), "places": places, "repairs": repairs}, result)
        result.flush()
        os._exit(0)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def outcome_of(name):
    with tempfile.TemporaryFile("a+") as log, tempfile.TemporaryFile("a+") as result:
        if not (child := os.fork()):
            os.dup2(log.fileno(), 2)
            run(name, result)
        _, status = os.waitpid(child, 0)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)  # any workers that are left
        log.seek(0), result.seek(0)
        ending = signal.strsignal(os.WTERMSIG(status)) if os.WIFSIGNALED(status) else ""
        return {"status": status, "log": log.read() + ending, **json.loads(result.read() or "{}")}


if __name__ == "__main__":
    torch.set_num_threads(1)
    Queue._on_queue_feeder_error = staticmethod(die_of)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    list(load(target, 1, workers=1))  # so that no case has to import the hooks
    print(json.dumps({name: outcome_of(name) for name in sys.argv[1:]}))
