"""Builds the pool that a configuration asks for."""

from embedgauge.workers.config import PoolConfig
from embedgauge.workers.dispatcher import BaselineFinder, Dispatcher
from embedgauge.workers.local import LocalTransport
from embedgauge.workers.pool import Pool


def create_pool(config: PoolConfig, find_baseline: BaselineFinder) -> Pool:
    """Blocks while it looks for the devices, and raises DeviceError if they are not there."""
    return Dispatcher(LocalTransport(config), find_baseline)
