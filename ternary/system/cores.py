"""The physical cores that are fast enough to help. A far slower one makes the others wait at every barrier."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

lazy import psutil

# Of the fastest core. Intel's E-cores have about 0.75; its low-power ones, and ARM's little cores, 0.5 or less.
_LEAST_SPEED = 0.6
_SPEED_FILES = ("cpu_capacity", "cpufreq/cpuinfo_max_freq")


def useful_cores() -> int | None:
    with contextlib.suppress(OSError, ValueError):
        if hasattr(os, "sched_getaffinity"):
            return linux_cores(Path("/sys/devices/system/cpu"), os.sched_getaffinity(0))
        if sys.platform == "darwin":
            return apple_cores(_sysctl)
    return psutil.cpu_count(logical=False)


def linux_cores(root: Path, allowed: Iterable[int]) -> int:
    cpus = [root / f"cpu{number}" for number in allowed]
    for name in _SPEED_FILES:
        with contextlib.suppress(OSError, ValueError):  # virtual machines have neither file
            speeds = {cpu: int((cpu / name).read_text()) for cpu in cpus}
            if (fastest := max(speeds.values())) > min(speeds.values()):
                cpus = [cpu for cpu in cpus if speeds[cpu] >= _LEAST_SPEED * fastest]
                break
    return len({(cpu / "topology/thread_siblings_list").read_text() for cpu in cpus})


def apple_cores(sysctl: Callable[[str], bytes]) -> int:
    """By the name of each level, since the second is not always the efficiency cores."""

    def number(name: str) -> int:
        return int.from_bytes(sysctl(name), "little")

    levels = [f"hw.perflevel{level}" for level in range(number("hw.nperflevels"))]
    fast = [level for level in levels if not sysctl(f"{level}.name").startswith(b"Efficiency")]
    return sum(number(f"{level}.physicalcpu") for level in fast or levels)


def _sysctl(name: str) -> bytes:
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    if ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)):
        raise OSError(f"no sysctl {name}")
    return value.raw[: size.value]
