"""Rewrites anyone's LoRA, DoRA or LoKr in the form that every loader reads alike, or as one file for ComfyUI."""

import argparse
from pathlib import Path
from typing import Any

from ...checkpoint import ADAPTER_FILES, UNFINISHED, AdapterWeights, atomic_write, write_adapter, write_text
from ...runtime import InputError, inline, listing, say, user_path, warn
from ..arguments import add_model_flags, command_parser
from ..playing import loader_warnings
from .card import CARD_FILE, card_of, may_be_replaced
from .choice import read_chosen
from .comfyui import base_weights, write_for_comfyui
from .facts import base_model_for, in_first_layer, planning_for, published_shapes
from .foreign import PEFT_PICKLE
from .rebuilding import rebuildable


def read_for_ace_step(path: Path) -> AdapterWeights:
    adapter = read_chosen(path)
    known = published_shapes()["2B"]
    foreign = [name for name in adapter.modules if in_first_layer(name) not in known]
    if foreign:
        raise InputError(f"{path} changes {listing(foreign)}, which no ACE-Step 1.5 decoder has; use another")
    return adapter


def check_new_folder(folder: Path) -> None:
    holds_adapter = any((folder / name).exists() for name in [*ADAPTER_FILES, PEFT_PICKLE])
    was_cut_short = (folder / UNFINISHED).exists()
    if folder.is_file() or (holds_adapter and not was_cut_short):
        raise InputError(f"{folder} is a file or already holds an adapter; choose a new folder")


def warn_of_loaders(folder: Path, shape: dict[str, Any], modules: list[str]) -> None:
    for text in loader_warnings(shape, modules):
        warn(text)
    if "." in folder.name:
        name = inline(folder.name)
        warn(f"the official app fails on the dot in the name {name}; rename the folder before loading it there")


def convert_to_folder(options: argparse.Namespace) -> None:
    folder = options.output.resolve()
    if options.model or options.checkpoint_dir:
        raise InputError("--model and --checkpoint-dir serve only --for comfyui; add that, or leave them out")
    check_new_folder(folder)
    adapter = rebuildable(read_for_ace_step(options.adapter))
    writes_card = may_be_replaced(folder / CARD_FILE)
    with atomic_write(folder) as draft:
        write_adapter(draft, adapter)
        if writes_card:
            write_text(draft / CARD_FILE, card_of(adapter, planning_for(options.adapter, adapter)))
    warn_of_loaders(folder, adapter.shape, list(adapter.modules))
    say(f"Wrote {len(adapter.modules)} modules to {inline(folder)}")
    if writes_card:
        say(f"Its {CARD_FILE} is a model card for the Hub; before you share it, add a licence and what it sounds like")
    else:
        say(f"Kept the {CARD_FILE} that someone wrote or edited there; for a new card, convert into another folder")


def convert_for_comfyui(options: argparse.Namespace) -> None:
    file = options.output
    if file.suffix != ".safetensors":
        raise InputError(f"--for comfyui writes one file, and {file} is no name for it; end the name in .safetensors")
    if file.name.lower() in ADAPTER_FILES:
        raise InputError(f"other loaders would take {file.name} for their own; choose a name such as mine.safetensors")
    if file.exists():
        raise InputError(f"{file} already exists; choose a new name, or remove it")
    adapter = read_for_ace_step(options.adapter)
    if adapter.is_decomposed:
        source = base_model_for(options.adapter, adapter, options.model, options.checkpoint_dir)
        write_for_comfyui(file, adapter, base_weights(adapter, source, options.adapter))
        say(f"Rescaled its weight decomposition for {inline(source)}; in ComfyUI it is exact on that model only")
    else:
        write_for_comfyui(file, adapter, [])
    say(f"Wrote {len(adapter.modules)} modules to {inline(file)}; put it into ComfyUI's models/loras folder")


def main(arguments: list[str]) -> int:
    parser = command_parser("convert", __doc__)
    parser.add_argument("adapter", type=user_path, help="an adapter's file or folder, or a run's folder")
    parser.add_argument("output", type=user_path, help="the folder to write, or the .safetensors file for ComfyUI")
    parser.add_argument(
        "--for",
        dest="app",
        type=str.lower,
        choices=["comfyui"],
        help="write one file by that app's rules; weight decomposition then needs the base model",
    )
    add_model_flags(parser, None)
    options = parser.parse_args(arguments)
    if options.app or options.output.suffix.lower() == ".safetensors":
        convert_for_comfyui(options)
    else:
        convert_to_folder(options)
    return 0
