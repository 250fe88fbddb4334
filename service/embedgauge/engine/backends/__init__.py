"""The ways to do the sweep's inner loops. Each says where it runs, and what it can fuse."""

import torch

from embedgauge.engine.backends.llvm import LlvmBackend
from embedgauge.engine.backends.portable import Backend

__all__ = ["BACKENDS", "Backend", "LlvmBackend", "backend_for"]

# The first that runs on a device is chosen.
BACKENDS: tuple[Backend, ...] = (LlvmBackend(), Backend())


def backend_for(device: torch.device) -> Backend:
    return next(backend for backend in BACKENDS if backend.runs_on(device))
