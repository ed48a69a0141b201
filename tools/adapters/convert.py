"""Makes a run's save ready for both apps, or rewrites anyone's adapter as a folder or as one file for ComfyUI."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from ...checkpoint import ADAPTER_FILES, UNFINISHED, AdapterWeights, atomic_write, write_adapter, write_text
from ...run_folder import find_adapter, run_dir_for_adapter
from ...runtime import InputError, inline, listing, say, user_path, warn
from ..answer import filled, how_to_play
from ..arguments import add_model_flags, command_parser, number
from ..models import Source
from ..playing import loader_warnings
from .card import CARD_FILE, card_of, may_be_replaced
from .choice import read_chosen
from .comfyui import base_weights, write_for_comfyui
from .export import write_export
from .facts import base_model_for, in_first_layer, planning_for, published_shapes
from .foreign import PEFT_PICKLE
from .rebuilding import rebuildable
from .strength import at_strength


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


@dataclass
class Conversion:
    """An adapter that is to be written, and where its base model is if weight decomposition needs that."""

    path: Path
    strength: float = 1.0
    model: str | None = None
    checkpoint_dir: str | None = None

    @cached_property
    def original(self) -> AdapterWeights:
        return read_for_ace_step(self.path)

    @cached_property
    def source(self) -> Source:
        return base_model_for(self.path, self.original, self.model, self.checkpoint_dir)

    def base_weights(self) -> Iterable[tuple[str, Tensor]]:
        return base_weights(self.original, self.source, self.path) if self.original.is_decomposed else []

    def adapter(self) -> AdapterWeights:
        return self.original if self.strength == 1 else at_strength(self.original, self.strength, self.base_weights())

    def export(self, run: Path, suffix: str = "") -> Path:
        """Write both forms into the run's export/, and return the folder."""
        return write_export(run, self.adapter(), planning_for(self.path, self.original), self.base_weights(), suffix)


def convert_into_export(conversion: Conversion) -> None:
    """Export a save under a name with its step. A run's folder gets the run's own export again."""
    file = find_adapter(conversion.path)
    run = run_dir_for_adapter(file)
    if not run:
        raise InputError(f"{conversion.path} is no save in a run's folder; after it, name the folder to write")
    suffix = f"_step{conversion.original.about.get('step', 0)}"
    if (file.parent / "ema").is_dir():
        suffix += "_unaveraged"
    strength = conversion.strength * conversion.original.about.get("strength", 1)  # an export may have one already
    if strength != 1:
        suffix += f"_strength{strength:g}"
    elif conversion.path.samefile(run):
        suffix = ""
    folder = conversion.export(run, suffix)
    say("\n".join(line for paragraph in how_to_play(folder) for line in filled(paragraph)))
    if strength != 1:
        say(f"A strength of {strength:g} is built in, so play it at 1.")


def convert_to_folder(conversion: Conversion, folder: Path) -> None:
    if (conversion.model or conversion.checkpoint_dir) and conversion.strength == 1:
        raise InputError("here --model and --checkpoint-dir serve only --for comfyui and --strength; leave them out")
    check_new_folder(folder)
    adapter = rebuildable(conversion.adapter())
    writes_card = may_be_replaced(folder / CARD_FILE)
    with atomic_write(folder) as draft:
        write_adapter(draft, adapter)
        if writes_card:
            write_text(draft / CARD_FILE, card_of(adapter, planning_for(conversion.path, conversion.original)))
    warn_of_loaders(folder, adapter.shape, list(adapter.modules))
    say(f"Wrote {len(adapter.modules)} modules to {inline(folder)}")
    if writes_card:
        say(f"Its {CARD_FILE} is a model card for the Hub; before you share it, add a licence and what it sounds like")
    else:
        say(f"Kept the {CARD_FILE} that someone wrote or edited there; for a new card, convert into another folder")


def convert_for_comfyui(conversion: Conversion, file: Path) -> None:
    if file.suffix != ".safetensors":
        raise InputError(f"--for comfyui writes one file, and {file} is no name for it; end the name in .safetensors")
    if file.name.lower() in ADAPTER_FILES:
        raise InputError(f"other loaders would take {file.name} for their own; choose a name such as mine.safetensors")
    if file.exists():
        raise InputError(f"{file} already exists; choose a new name, or remove it")
    adapter = conversion.adapter()
    write_for_comfyui(file, adapter, conversion.base_weights())
    if adapter.is_decomposed:
        model = inline(conversion.source)
        say(f"Rescaled its weight decomposition for {model}; in ComfyUI it is exact on that model only")
    say(f"Wrote {len(adapter.modules)} modules to {inline(file)}; put it into ComfyUI's models/loras folder")


def main(arguments: list[str]) -> int:
    parser = command_parser("convert", __doc__)
    parser.add_argument("adapter", type=user_path, help="an adapter's file or folder, or a run's folder")
    outputs = "the folder to write, or the .safetensors file for ComfyUI (default: both, in its run's export/)"
    parser.add_argument("output", type=user_path, nargs="?", help=outputs)
    parser.add_argument("--strength", type=number(float), default=1.0, help="builds this strength in (default: 1)")
    parser.add_argument(
        "--for",
        dest="app",
        type=str.lower,
        choices=["comfyui"],
        help="write one file by that app's rules; weight decomposition then needs the base model",
    )
    add_model_flags(parser, None)
    options = parser.parse_intermixed_args(arguments)
    conversion = Conversion(options.adapter, options.strength, options.model, options.checkpoint_dir)
    if not options.output:
        convert_into_export(conversion)
    elif options.app or options.output.suffix.lower() == ".safetensors":
        convert_for_comfyui(conversion, options.output)
    else:
        convert_to_folder(conversion, options.output.resolve())
    return 0
