"""Writes a copy of a model with an adapter baked into its weights."""

import json
import math
import shutil
from pathlib import Path

import torch

from ...base_model import COMFY_PREFIX, INDEX_FILE, SILENCE_FILE, WEIGHTS_FILE, Source, empty_decoder
from ...checkpoint import AdapterWeights, match_modules, read_adapter
from ...console import InputError, RunError, progress_bar, say, size_text, warn
from ...files import UNFINISHED, whole
from ..arguments import add_model_flags, command_parser, number, user_path
from .facts import adaptable_shapes, base_model_for

NOTABLE_ROUNDING = 0.1


def model_files(source: Source) -> dict[Path, Path]:
    """Each file's place in the new folder, and where it is now."""
    if source.is_single_file:
        return {Path(source.path.name): source.path}
    weights = [source.file(WEIGHTS_FILE, INDEX_FILE), *map(source.file, sorted(set(source.index.values())))]
    if source.repository:
        say("The model's Python files are not fetched; for the official app, copy them from its own model folder")
        return {Path(file.name): file for file in [*weights, source.file("config.json"), source.file(SILENCE_FILE)]}
    files = {file.relative_to(source.path): file for file in sorted(source.path.rglob("*")) if file.is_file()}
    return {place: file for place, file in files.items() if place.parts[0] not in (".git", ".cache")}


def offsets_in(file: Path) -> dict[str, int]:
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(size))
    header.pop("__metadata__", None)
    return {key.removeprefix(COMFY_PREFIX): 8 + size + entry["data_offsets"][0] for key, entry in header.items()}


def bake(
    folder: Path,
    source: Source,
    adapter: AdapterWeights,
    modules: dict[str, str],
    shapes: dict[str, tuple[int, ...]],
    strength: float,
) -> float:
    """Overwrites the adapted weights inside the copied files, so all else stays byte for byte and memory stays small.

    Returns the error of rounding to the stored dtype, as a share of the change.
    """
    offsets = {key: at for shard in set(source.index.values()) for key, at in offsets_in(folder / shard).items()}
    changed = rounded = 0.0
    for key, stored in source.tensors(shapes):
        change = strength * adapter.change(modules[key], stored.float())
        merged = (stored + change).to(stored.dtype).contiguous()
        if not merged.isfinite().all():
            raise RunError(f"{key} would hold NaN or infinity; lower --strength")
        changed += float(change.square().sum())
        rounded += float((merged.float() - (stored + change)).square().sum())
        with (folder / source.index[key]).open("r+b") as stream:
            stream.seek(offsets[key])
            stream.write(merged.view(torch.uint8).numpy().data)
    return math.sqrt(rounded / changed) if changed else 0.0


def main(arguments: list[str]) -> int:
    parser = command_parser("merge", __doc__)
    add_model_flags(parser, None)
    parser.add_argument("--adapter", type=user_path, required=True, help="any LoRA or LoKr")
    parser.add_argument("--output-dir", type=user_path, required=True, help="a new or empty folder")
    parser.add_argument("--strength", type=number(float), default=1.0, help="scales the change (default: 1)")
    options = parser.parse_args(arguments)
    folder = options.output_dir.resolve()
    if folder.is_file() or (folder.is_dir() and any(UNFINISHED not in file.name for file in folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder; choose a new one")
    adapter = read_adapter(options.adapter)
    source = base_model_for(options.adapter, adapter, options.model, options.checkpoint_dir)
    if not source.repository and folder.is_relative_to(source.path.resolve()):
        raise InputError(f"{folder} is inside the model's own folder; choose one outside it")
    layers = adaptable_shapes(empty_decoder(source))
    names = match_modules(adapter, layers, options.adapter)
    modules = {f"decoder.{name}.weight": module for module, name in names.items()}
    shapes = {key: layers[names[module]] for key, module in modules.items()}
    source.locate(shapes)

    files = model_files(source)
    needed = sum(file.stat().st_size for file in files.values())
    free = shutil.disk_usage(next(one for one in (folder, *folder.parents) if one.exists())).free
    if needed > free:
        raise InputError(f"{folder} has room for {size_text(free)}, but the model needs {size_text(needed)}; free some")
    with whole(folder) as draft:
        for place, file in progress_bar(files.items(), "Copying"):
            (draft / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, draft / place)
        rounding = bake(draft, source, adapter, modules, shapes, options.strength)
    if rounding > NOTABLE_ROUNDING:
        warn(f"rounding to the model's dtype adds an error of {rounding:.0%} of the change; an adapter has none")
    say(f"Merged {len(modules)} weights of {source} at strength {options.strength:g} into {folder}")
    return 0
