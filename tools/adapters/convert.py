"""Rewrites anyone's LoRA, DoRA or LoKr in the form that every loader reads alike, or as one file for ComfyUI."""

import argparse
import re
from pathlib import Path

from ...checkpoint import ADAPTER_FILES, AdapterWeights, read_adapter, rebuildable, write_adapter
from ...console import InputError, inline, listing, say, warn
from ...files import whole
from ...foreign_adapters import PEFT_PICKLE, loader_warnings
from ..arguments import add_model_flags, command_parser, user_path
from .comfyui import comfyui_lengths, write_for_comfyui
from .facts import base_model_for, published_shapes


def read_for_ace_step(path: Path) -> AdapterWeights:
    adapter = read_adapter(path)
    known = published_shapes()["2B"]
    foreign = [name for name in adapter.modules if re.sub(r"^layers\.\d+", "layers.0", name) not in known]
    if foreign:
        raise InputError(f"{path} changes {listing(foreign)}, which no ACE-Step 1.5 decoder has; use another")
    return adapter


def convert_to_folder(options: argparse.Namespace) -> None:
    folder = options.output.resolve()
    if options.model or options.checkpoint_dir:
        raise InputError("--model and --checkpoint-dir serve only --for comfyui; add that, or leave them out")
    if folder.is_file() or any((folder / name).exists() for name in [*ADAPTER_FILES, PEFT_PICKLE]):
        raise InputError(f"{folder} is a file or already holds an adapter; choose a new folder")
    adapter = rebuildable(read_for_ace_step(options.adapter))
    with whole(folder) as draft:
        write_adapter(draft, adapter)
    for text in loader_warnings(adapter.shape, list(adapter.modules)):
        warn(text)
    name = inline(folder.name)
    if folder.suffix.lower() == ".safetensors":
        warn(f"{name} is now a folder; for one file of that name, remove it and add --for comfyui")
    elif "." in name:
        warn(f"the official app fails on the dot in the name {name}; rename the folder before loading it there")
    say(f"Wrote {len(adapter.modules)} modules to {inline(folder)}")


def convert_for_comfyui(options: argparse.Namespace) -> None:
    file = options.output
    if file.suffix != ".safetensors":
        raise InputError(f"--for comfyui writes one file, and {file} is no name for it; end the name in .safetensors")
    if file.name.lower() in ADAPTER_FILES:
        raise InputError(f"other loaders would take {file.name} for their own; choose a name such as mine.safetensors")
    if file.exists():
        raise InputError(f"{file} already exists; choose a new name, or remove it")
    adapter = read_for_ace_step(options.adapter)
    lengths = {}
    if adapter.is_decomposed:
        source = base_model_for(options.adapter, adapter, options.model, options.checkpoint_dir)
        lengths = comfyui_lengths(adapter, source, options.adapter)
        say(f"Rescaled its weight decomposition for {inline(source)}; in ComfyUI it is exact on that model only")
    write_for_comfyui(file, adapter, lengths)
    say(f"Wrote {len(adapter.modules)} modules to {inline(file)}; put it into ComfyUI's models/loras folder")


def main(arguments: list[str]) -> int:
    parser = command_parser("convert", __doc__)
    parser.add_argument("adapter", type=user_path, help="an adapter's file, or the folder that holds one")
    parser.add_argument("output", type=user_path, help="the folder to write; with --for, the .safetensors file")
    parser.add_argument(
        "--for",
        dest="app",
        type=str.lower,
        choices=["comfyui"],
        help="write one file by that app's rules; weight decomposition then needs the base model",
    )
    add_model_flags(parser, None)
    options = parser.parse_args(arguments)
    if options.app:
        convert_for_comfyui(options)
    else:
        convert_to_folder(options)
    return 0
