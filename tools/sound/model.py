"""The decoder for generating: that of speed/ if the folder is there, and else the plain one."""

import contextlib
import importlib.util
from contextlib import AbstractContextManager

import torch

from ...decoder import BaseModel, Source, load_model
from ...settings import InputError


def sampling_model(
    source: Source,
    device: torch.device,
    dtype: torch.dtype,
    int8: bool,
    offload_layers: int | None,
    frames: int,
    rows: int,
) -> AbstractContextManager[BaseModel]:
    if importlib.util.find_spec("...speed", __package__):
        from ...speed import inference

        return inference.sampling_model(source, device, dtype, int8, offload_layers, frames, rows)
    if int8 or offload_layers:
        raise InputError("--quantize and --offload-layers need the project's speed/ folder; copy it beside tools/")
    return contextlib.nullcontext(load_model(source, device, dtype))
