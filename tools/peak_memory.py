"""Tells how much memory a run really takes."""

import sys

import psutil
import torch

from ..run_folder import Event
from ..runtime import detail, format_size


def peak_memory(device: torch.device) -> int:
    """The most that this process has held on the device. MPS tells only what it holds now, its cache included."""
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_reserved(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


class PeakMemory:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.has_told = False

    def __call__(self, event: Event) -> None:
        if event["event"] == "step" and not self.has_told:
            self.has_told = True
            detail(f"Measured peak memory after the first update: {format_size(peak_memory(self.device))}")
