"""How many threads are worth running."""

import contextlib
import math
import os
from pathlib import Path

from ternary.system.cores import useful_cores


def thread_count(requested: int | None) -> int:
    """The fast physical cores by default (None, 0 or -1), and never more than the CPUs that this process may use."""
    if requested is None or requested in (0, -1):
        requested = useful_cores() or usable_cpus()
    return min(requested, usable_cpus())


def usable_cpus() -> int:
    return min([os.process_cpu_count() or 1, *(max(1, math.ceil(quota)) for quota in container_quotas())])


def container_quotas(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> list[float]:
    """CPUs allowed by this process's control group and by each group above it, in cgroup v1 or v2."""
    try:
        lines = [line.split(":", 2) for line in membership.read_text().splitlines()]
    except OSError:
        return []
    quotas = []
    for _, controllers, group in lines:
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((root / controllers / folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(quota / period)
    return quotas
