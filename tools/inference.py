"""The decoder for generating and measuring: that of speed/ if the folder is there, and else the plain one."""

import argparse
import contextlib
import importlib.util
from contextlib import AbstractContextManager

import torch

from ..decoder import BaseModel, Source, load_model
from ..runtime import DTYPES, InputError, choose_precision, say
from ..settings import Parser
from .arguments import add_device_flag, number


def add_decoder_flags(parser: Parser) -> None:
    add_device_flag(parser)
    add = parser.add_argument
    add("--precision", choices=["auto", *DTYPES], default="auto", help="the decoder's compute dtype")
    add("--quantize", choices=["none", "int8"], default="none", help="how to store the decoder's weights")
    add("--offload-layers", "--blocks-to-swap", type=number(int, least=0), help="default: as memory requires")


def inference_model(
    source: Source, device: torch.device, options: argparse.Namespace, frames: int, rows: int
) -> AbstractContextManager[BaseModel]:
    """frames, rows: of the longest song and the longest condition."""
    precision, reason = choose_precision(options.precision, device, source.config.family)
    say(f"Loading {source} on {device}, in {precision} ({reason})")
    int8 = options.quantize == "int8"
    if importlib.util.find_spec("..speed", __package__):
        from ..speed import inference

        return inference.sampling_model(source, device, DTYPES[precision], int8, options.offload_layers, frames, rows)
    if int8 or options.offload_layers:
        raise InputError("--quantize and --offload-layers need the project's speed/ folder; copy it beside tools/")
    return contextlib.nullcontext(load_model(source, device, DTYPES[precision]))
