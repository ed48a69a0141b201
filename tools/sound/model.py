"""The decoder for generating, on the fast path and within the device's memory."""

import contextlib
from collections.abc import Iterator

import torch

from ...base_model import BaseModel, Source, empty_decoder, load_model
from ...console import say
from ...device import claimed, free_memory, has_own_memory
from ...memory import BatchSize, Runner, check_host_memory, choose_plan, inference_needs, transformed


@contextlib.contextmanager
def sampling_model(
    source: Source, device: torch.device, dtype: torch.dtype, int8: bool, offload_layers: int | None, load: BatchSize
) -> Iterator[BaseModel]:
    """offload_layers: None offloads as many as the memory requires. load: the longest song to generate."""
    if offload_layers is None and not has_own_memory(device):
        offload_layers = 0
    needs = inference_needs(empty_decoder(source), load, device, dtype, int8)
    # Without gradients no layer keeps anything, which takes the memory of recomputing them all.
    plan = choose_plan(needs, free_memory(device), checkpointing=True, offloaded=offload_layers, graphs=False)
    check_host_memory(needs, plan, device)
    if plan.offloaded:
        say(f"Memory: offloading {plan.offloaded} of {needs.layers} layers")
    with claimed(device):
        model = load_model(source, device, dtype, int8, plan.offloaded)
        with transformed(model, Runner(model, plan)):
            yield model
