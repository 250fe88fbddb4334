"""Builds the pool that a configuration asks for."""

from importlib.util import find_spec

from embedgauge.errors import DeviceError
from embedgauge.workers.config import PoolConfig
from embedgauge.workers.dispatcher import BaselineFinder, Dispatcher
from embedgauge.workers.local import LocalTransport
from embedgauge.workers.pool import Pool


def create_pool(config: PoolConfig, find_baseline: BaselineFinder) -> Pool:
    """Blocks while it looks for the devices, and raises DeviceError if they are not there."""
    if config.ray is None:
        return Dispatcher(LocalTransport(config), find_baseline)
    if find_spec("ray") is None:
        raise DeviceError("--ray needs Ray; install embedgauge with its extra `ray`")
    from embedgauge.workers.cluster import RayTransport

    return Dispatcher(RayTransport(config, config.ray), find_baseline)
