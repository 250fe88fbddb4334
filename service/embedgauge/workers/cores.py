"""How many cores there are to use, and how CPU workers share them."""

import math
import os
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """The fewer of this process's affinity and its container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, int(min(cores, cgroup_quota())))


def cgroup_quota(root: Path = Path("/")) -> float:
    """The tightest CPU quota of this process's control group and those above it, in cores."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return math.inf
    quotas = [math.inf]
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            group = Path(path.lstrip("/"))
            quotas += [_quota_of(mount / each) for each in (group, *group.parents)]
    return min(quotas)


def _quota_of(group: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
        with suppress(OSError):
            quota, period = " ".join((group / name).read_text() for name in names).split()
            return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    return math.inf


def default_workers(cores: int) -> int:
    """Two where there can be, so that a large batch never blocks the rest; then four cores each."""
    return min(cores, max(2, min(cores // 4, 8)))


def share_out(cores: int, workers: int) -> list[int]:
    """Each worker's threads, and no more than the operator's OMP_NUM_THREADS."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    most = int(asked) if asked.isdecimal() else cores
    each, spare = divmod(cores, workers)
    return [max(1, min(each + (index < spare), most)) for index in range(workers)]
