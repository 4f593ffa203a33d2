"""The kernel's guarantee that a job changes nothing outside its scratch folder.

Landlock forbids writing, making, removing and renaming. But it does not cover modes, owners or
times, and it refuses in silence. So seccomp also shows each such call to a thread of the command,
which refuses it first and notes the path. It also gives native code the overlay's files.
"""

from __future__ import annotations

import contextlib
import errno
import os
import platform
import re
import select
import socket
import stat
import subprocess
import sys
import threading
from array import array
from typing import Any, Iterable

from tritonsafe._drill import kernel, overlay, system_calls
from tritonsafe._drill.system_calls import MAKES, OPENS, REPLACES, Named

_SHARED_MEMORY = "/dev/shm"

#: What the GPUs' drivers keep in shared memory for all processes.
_OF_DRIVERS = "cuda.", "cuda_", "rocm_smi", "hsakmt_", "sem.hsakmt_"
#: OpenMP names a file there for its pid, and takes over one that a killed process has left.
_OF_OPENMP = "__KMP_REGISTERED_LIB_"

#: Python, fontconfig and git try to refresh these caches, and lose nothing if they cannot.
_NOT_NEEDED = re.compile(r"/(__pycache__|\.?fontconfig)(/|$)|/\.git/(.*/)?index\.lock$|/\.uuid")


def _enter(folders: Iterable[str]) -> int:
    kernel.allow_changes_only_in(folders)
    return kernel.listen_to(system_calls.by_number(), system_calls.NEWER)


def why_unavailable() -> str | None:
    if sys.platform != "linux" or platform.machine() not in kernel.MACHINES:
        return f"this is {platform.system()} on {platform.machine()}"
    if reason := kernel.why_no_landlock():
        return reason
    if not (child := os.fork()):  # only trying shows whether a container allows it
        try:
            _enter([])
        except OSError as error:
            os._exit(error.errno or errno.EIO)
        os._exit(0)
    if number := os.WEXITSTATUS(os.waitpid(child, 0)[1]):
        return f"seccomp cannot watch the job's calls ({os.strerror(number)})"
    return None


def _load_gpu_driver() -> None:
    """CUDA's first user runs the setuid nvidia-modprobe, which a sandbox would make powerless."""
    if os.path.exists("/proc/driver/nvidia") and not os.path.exists("/dev/nvidia-uvm"):
        code = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
        subprocess.run([sys.executable, "-S", "-c", code], capture_output=True)


def _is_under(place: str, folder: str) -> bool:
    return f"{place}/".startswith(f"{folder}/")


def _resolve(path: str, follow: bool) -> str:
    """As the system would, with no overlay."""
    folder, last = os.path.split(path.rstrip("/"))
    if follow or last in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), last)


def _is_our_output(path: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.stat(path), os.fstat(sys.stderr.fileno()))
    return False


def _is_seen(place: str) -> bool:
    return os.path.lexists(place) or os.path.lexists(overlay.readable(place, follow=False))


class Sandbox:
    def __init__(self, scratch: str) -> None:
        overlay.start(scratch)
        self._scratch = scratch
        # CUDA names its threads in /proc. GPUs, InfiniBand and shared memory are in /dev.
        self._folders = [scratch, "/proc", "/dev"]
        pipes = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
        if os.path.exists(os.path.join(pipes, "control")):
            self._folders.append(os.path.realpath(pipes))
        #: The places that the job was not allowed to change, in order.
        self._refused: dict[str, None] = {}
        #: The job's own files in shared memory.
        self._shared: set[str] = set()

    def start(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        _load_gpu_driver()
        ours, theirs = socket.socketpair()

        def enter() -> None:
            listener = array("i", [_enter(self._folders)])
            theirs.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, listener)])

        # The child may open a file before `Popen` returns.
        threading.Thread(target=self._serve, args=(ours,), daemon=True).start()
        with theirs:
            return subprocess.Popen(command, preexec_fn=enter, **options)

    def refused(self, has_died_early: bool) -> list[str]:
        """A cache does not count, unless it may be why the job never came to its first batch."""
        return [x for x in list(self._refused) if has_died_early or not _NOT_NEEDED.search(x)]

    def clean_up(self) -> None:
        """A job that is killed leaves its shared memory behind."""
        for place in self._shared:
            with contextlib.suppress(OSError):
                (os.rmdir if os.path.isdir(place) else os.remove)(place)

    def _serve(self, channel: socket.socket) -> None:
        with channel:
            _, attached, _, _ = channel.recvmsg(1, socket.CMSG_LEN(4))
        if not attached:
            return
        calls, waiting = system_calls.by_number(), select.poll()
        with open(array("i", attached[0][2])[0], "rb", buffering=0) as listener:
            waiting.register(listener, select.POLLIN)
            while not waiting.poll()[0][1] & select.POLLHUP:
                with contextlib.suppress(OSError):  # the caller was interrupted, or killed
                    request = kernel.receive(listener.fileno())
                    try:
                        self._answer(calls[request.number], request)
                    except OSError as error:
                        request.fail(error.errno or errno.EIO)

    def _answer(self, call: system_calls.Call, request: kernel.Request) -> None:
        flags = system_calls.flags_of(call, request)
        is_reading = call.effect == OPENS and not flags & overlay.WRITES
        try:
            paths = system_calls.paths_of(call, request)
        except PermissionError:
            if is_reading:
                return request.let_through()
            self._refused["a file whose name the system hides, as when ptrace is forbidden"] = None
            raise
        if is_reading and paths:
            return self._read(request, paths[0], flags)
        follow = system_calls.follows_links(call, flags)
        places = [_resolve(os.path.join(*path), follow) for path in paths]
        may_make = call.effect in (MAKES, REPLACES) or (call.effect == OPENS and flags & os.O_CREAT)
        if may_make and places:
            self._claim(places[-1])
        if all(map(self._allows, places)):
            return request.let_through()
        if call.effect == OPENS and _is_our_output(os.path.join(*paths[0])):  # as /dev/stderr
            return request.give(sys.stderr.fileno(), flags)
        *sources, target = places
        if not all(map(_is_seen, [*sources, os.path.dirname(target) if may_make else target])):
            return request.fail(errno.ENOENT)  # as it would outside a drill
        must_be_new = call.effect == MAKES or (call.effect == OPENS and flags & os.O_EXCL)
        if must_be_new and os.path.lexists(target):
            return request.fail(errno.EEXIST)
        self._refused.update((place, None) for place in places if not self._allows(place))
        return request.fail(errno.EACCES)

    def _read(self, request: kernel.Request, path: Named, flags: int) -> None:
        """Native code gets the overlay's file, where the job's Python has changed one."""
        asked = os.path.join(overlay.without_scratch(path.folder), path.name)
        found = overlay.readable(asked, follow=not flags & os.O_NOFOLLOW)
        if found == os.path.join(*path):
            return request.let_through()
        descriptor = os.open(found, flags & ~kernel.O_PATH | os.O_NONBLOCK)
        try:
            return request.give(descriptor, flags)
        finally:
            os.close(descriptor)

    def _allows(self, place: str) -> bool:
        if _is_under(place, self._scratch) or place.startswith("/memfd:"):
            return True
        if _is_under(place, _SHARED_MEMORY):
            folder, name = os.path.split(place)
            is_common = folder == _SHARED_MEMORY and name.startswith((*_OF_DRIVERS, _OF_OPENMP))
            return is_common or place in self._shared
        with contextlib.suppress(OSError):
            if stat.S_ISBLK(os.stat(place).st_mode):
                return False
        return any(_is_under(place, folder) for folder in self._folders)

    def _claim(self, place: str) -> None:
        """Loaders and NCCL need new files in shared memory. It may hold an old run too."""
        folder, name = os.path.split(place)
        if folder == _SHARED_MEMORY and not (
            os.path.lexists(place) or name.startswith(_OF_DRIVERS)
        ):
            self._shared.add(place)
