"""The decoder for generating, on the fast path and within the device's memory."""

import contextlib
from collections.abc import Iterator

import torch

from ..decoder import BaseModel, Source, empty_decoder
from ..runtime import say
from .batches import BatchSize
from .hardware import free_memory, has_own_memory, use_device
from .loading import load_packed
from .plan import check_host_memory, choose_plan, inference_estimate
from .runner import Runner, transformed


@contextlib.contextmanager
def sampling_model(
    source: Source,
    device: torch.device,
    dtype: torch.dtype,
    int8: bool,
    offload_layers: int | None,
    frames: int,
    rows: int,
) -> Iterator[BaseModel]:
    """offload_layers: None offloads as many as the memory requires. frames, rows: of the longest song to generate."""
    if offload_layers is None and not has_own_memory(device):
        offload_layers = 0
    estimate = inference_estimate(empty_decoder(source.config), BatchSize(1, frames, rows), device, dtype, int8)
    # Without gradients no layer keeps anything, which takes the memory of recomputing them all.
    plan = choose_plan(estimate, free_memory(device), checkpointing=True, offloaded=offload_layers, graphs=False)
    check_host_memory(estimate, plan, device)
    if plan.offloaded:
        say(f"Memory: offloading {plan.offloaded} of {estimate.layers} layers")
    with use_device(device):
        model = load_packed(source, device, dtype, int8, plan.offloaded)
        with transformed(model, Runner(model, plan)):
            yield model
