"""Choosing a device, moving data to it, and keeping its arithmetic exact."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

from embedgauge.errors import DeviceError, TooLargeError, quote

# Pinning copies an array on the host, which is worth it only for a small one.
_LARGEST_PINNED_BYTES = 1 << 28


def resolve_devices(wanted: str) -> list[str]:
    """The devices meant by auto, cpu, cuda or a list such as cuda:0,cuda:1. Never falls back."""
    wanted = wanted.strip().lower()
    if wanted == "cpu":
        return ["cpu"]
    visible = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if wanted == "auto":
        return visible or ["cpu"]
    if not re.fullmatch(r"cuda|cuda:\d+(\s*,\s*cuda:\d+)*", wanted):
        raise DeviceError(f"{quote(wanted)} is no device; use auto, cpu, cuda or cuda:0,cuda:1")
    named = visible if wanted == "cuda" else [name.strip() for name in wanted.split(",")]
    if not named or not set(named) <= set(visible):
        found = ", ".join(visible) or "no GPU"
        raise DeviceError(f"{wanted} was asked for, but torch {torch.__version__} sees {found}")
    return list(dict.fromkeys(named))


def address(tensor: torch.Tensor) -> int:
    """For a compiled kernel, which knows no strides."""
    assert tensor.is_contiguous()
    return tensor.data_ptr()


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """On the CPU a view of the array, which must not be written to; on a GPU a copy."""
    # from_dlpack, unlike from_numpy, takes read-only arrays (memory maps, Ray's) in silence.
    tensor = from_dlpack(np.require(array, requirements=("C", "A")).reshape(-1)).view(array.shape)
    if device.type == "cuda" and array.nbytes <= _LARGEST_PINNED_BYTES:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An uninitialised tensor. On the CPU it is numpy's, whose huge pages save most page faults."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(shape, f"f{dtype.itemsize}"))


@contextmanager
def exact_products(device: torch.device) -> Iterator[None]:
    """Switches off TF32, bfloat16 products and autocast, whatever the calling program has set."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    with ExitStack() as stack:
        if (chosen := backend.matmul.fp32_precision) not in ("ieee", "none"):
            backend.matmul.fp32_precision = "ieee"
            stack.callback(setattr, backend.matmul, "fp32_precision", chosen)
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.inference_mode())
        yield


@contextmanager
def working_on(name: str) -> Iterator[torch.device]:
    """Exact products on that device, where running out of memory is the input's fault."""
    device = torch.device(name)
    try:
        with exact_products(device):
            yield device
    except torch.OutOfMemoryError:
        raise TooLargeError(f"the batch does not fit in the memory of {device}") from None


def row_chunks(matrix: torch.Tensor, at_least: int = 1, on_cpu: int = 1 << 17) -> list[slice]:
    """Slices of rows, by default small enough that a float64 copy of one stays in cache."""
    rows, width = matrix.shape
    step = max(at_least, (on_cpu if matrix.is_cpu else 1 << 24) // width)
    return [slice(start, start + step) for start in range(0, rows, step)]


def sort_rows(matrix: torch.Tensor) -> torch.Tensor:
    """Each row ascending. May overwrite `matrix`."""
    if not matrix.is_cpu:
        return matrix.sort(dim=1).values
    matrix.numpy().sort(axis=1)  # several times as fast as torch
    return matrix
