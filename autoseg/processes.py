"""What this process may use of the machine, and how a child of it ends."""

import ctypes
import multiprocessing
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import psutil

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups 2 and 1: the files of the limit and the use, and the key of the page cache.
GROUP_FILES = {
    "": ("memory.max", "memory.current", "active_file", "inactive_file"),
    "memory": (
        "memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"
    ),
}  # fmt: skip


def usable_cores() -> int:
    """A Slurm job or a container may have only a few of the machine's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def own_cores() -> int:
    """This process's share of them, beside the other ranks or folds on the machine."""
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def free_memory() -> int:
    """Bytes, within the limits of a container, a Slurm job and `ulimit -v`."""
    room = [psutil.virtual_memory().available]
    if limit := _address_limit():
        room.append(limit - psutil.Process().memory_info().vms)
    if psutil.LINUX:
        room += _room_in_groups()
    return max(0, min(room))


def spare_address_space() -> None:
    """Under `ulimit -v`, threads share one heap. glibc would reserve 64 MB for each."""
    if _address_limit() and platform.libc_ver()[0] == "glibc":
        arena_max = -8
        ctypes.CDLL(None).mallopt(arena_max, 1)


def _address_limit() -> int | None:
    if not psutil.LINUX:
        return None
    limit = psutil.Process().rlimit(psutil.RLIMIT_AS)[0]
    return None if limit == psutil.RLIM_INFINITY else limit


def _room_in_groups() -> Iterator[int]:
    """Any group above this process's may hold the limit. Cached files give way when asked."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, kind, name = line.split(":", 2)
        if kind not in GROUP_FILES:
            continue
        limit_file, use_file, *cache_keys = GROUP_FILES[kind]
        own = Path(name.lstrip("/"))
        for group in (GROUPS / kind / part for part in (own, *own.parents)):
            with suppress(OSError, ValueError):  # not mounted here, or its limit is "max"
                room = int((group / limit_file).read_text()) - int((group / use_file).read_text())
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield room + sum(int(counts.get(key, 0)) for key in cache_keys)


def end_with_parent() -> None:
    """In a child process: exit as soon as the parent is gone, even after kill -9."""
    parent = multiprocessing.parent_process()
    assert parent

    def watch() -> None:
        wait([parent.sentinel])
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
