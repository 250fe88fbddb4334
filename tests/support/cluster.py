"""A real Ray cluster, which starts only under tests/cluster/offline."""

import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

_SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def why_ray_may_not_start():
    """None where nothing that Ray does can leave the machine."""
    if {name for name, state in psutil.net_if_stats().items() if state.isup} != {"lo"}:
        fault = "this is not a loopback-only network namespace"
    elif not _SWITCHES.items() <= dict(os.environ).items():
        fault = "its usage reports and route look-up are not switched off"
    elif not (Path.home() / "ray_bootstrap_config.yaml").exists():
        fault = "its cloud metadata probes are not switched off"
    else:
        return None
    return f"Ray reaches outside the machine, and {fault}; run under tests/cluster/offline"


class Nodes:
    """The head has no cores to offer, so that any node with a worker can be killed."""

    def __init__(self, cluster):
        self._cluster = cluster
        self.add(0, include_dashboard=False)
        self.address = cluster.address

    @property
    def workers(self):
        return self._cluster.worker_nodes

    def add(self, cores=1, **options):
        return self._cluster.add_node(
            num_cpus=cores, node_ip_address="127.0.0.1", object_store_memory=400 << 20, **options
        )

    def of(self, actor):
        return next(node for node in self.workers if actor in actors_on(node))

    def kill(self, node):
        """Without warning: the raylet and its actors, as when a machine loses power."""
        raylet = _raylet(node)
        for process in [*raylet.children(recursive=True), raylet]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._cluster.remove_node(node, allow_graceful=False)


def actors_on(node):
    found = []
    for process in _raylet(node).children(recursive=True):
        with suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::Actor"):
                found.append(process)
    return found


def _raylet(node):
    return psutil.Process(node.all_processes["raylet"][0].process.pid)


@contextmanager
def ray_cluster():
    if reason := why_ray_may_not_start():
        raise RuntimeError(reason)
    from ray.cluster_utils import Cluster

    with (
        # A short path, as Ray keeps Unix sockets under it.
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, RAY_TMPDIR=folder),
    ):
        cluster = Cluster()
        try:
            yield Nodes(cluster)
        finally:
            cluster.shutdown()
