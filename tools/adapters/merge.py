"""Writes a copy of a model with one or more adapters baked into its weights."""

import math
import shutil
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

from ...checkpoint import UNFINISHED, atomic_write
from ...decoder import INDEX_FILE, SILENCE_FILE, WEIGHTS_FILE, empty_decoder
from ...injection import match_modules
from ...runtime import InputError, RunError, format_size, inline, progress_bar, say, user_path, warn
from ..arguments import add_model_flags, command_parser
from ..models import Source
from ..tensor_file import TensorFile
from .choice import ChosenAdapter, add_adapter_flags, chosen_adapters, shared_base_model
from .facts import adaptable_shapes, module_change

NOTABLE_ROUNDING = 0.1


class Contribution(NamedTuple):
    """One adapter's part in the change of one weight."""

    adapter: ChosenAdapter
    module: str


class Target(NamedTuple):
    """A weight of the model that changes."""

    shape: tuple[int, ...]
    contributions: list[Contribution]


def targets_in(source: Source, chosen: list[ChosenAdapter]) -> dict[str, Target]:
    """By the weight's key in the model's files."""
    shapes = adaptable_shapes(empty_decoder(source.config))
    contributions = defaultdict(list)
    for adapter in chosen:
        for module, layer in match_modules(adapter.weights, shapes, adapter.path).items():
            contributions[layer].append(Contribution(adapter, module))
    return {f"decoder.{layer}.weight": Target(shapes[layer], contributions[layer]) for layer in contributions}


def model_files(source: Source) -> dict[Path, Path]:
    """Each file's place in the new folder, and where it is now."""
    if source.is_single_file:
        return {Path(source.path.name): source.path}
    if source.repository:
        say("The model's Python files are not fetched; for the official app, copy them from its own model folder")
        files = [source.file(name) for name in ["config.json", SILENCE_FILE, *sorted(set(source.index.values()))]]
        files.append(source.file(WEIGHTS_FILE, INDEX_FILE))
        return {Path(file.name): file for file in files}
    places = {file.relative_to(source.path): file for file in sorted(source.path.rglob("*")) if file.is_file()}
    return {place: file for place, file in places.items() if place.parts[0] not in (".git", ".cache")}


def check_room(folder: Path, files: list[Path]) -> None:
    needed = sum(file.stat().st_size for file in files)
    nearest_existing = next(one for one in (folder, *folder.parents) if one.exists())
    free = shutil.disk_usage(nearest_existing).free
    if needed > free:
        raise InputError(
            f"{folder} has room for {format_size(free)}, but the model needs {format_size(needed)}; free some"
        )


def bake(folder: Path, source: Source, targets: dict[str, Target]) -> float:
    """Overwrites the adapted weights inside the copied files, so all else stays byte for byte and memory stays small.

    Returns the error of rounding to the stored dtype, as a share of the change.
    """
    squared_change = 0.0
    squared_rounding = 0.0
    files = source.locate({key: target.shape for key, target in targets.items()})
    for key, file in progress_bar(files.items(), "Merging"):
        assert isinstance(file, TensorFile)
        stored = file.read(key)
        change = torch.zeros(stored.shape)
        for adapter, module in targets[key].contributions:
            change += adapter.strength * module_change(adapter.weights, module, stored.float())
        exact = stored + change
        merged = exact.to(stored.dtype)
        if not merged.isfinite().all():
            raise RunError(f"{key} would hold NaN or infinity; lower --strength")
        squared_change += float(change.square().sum())
        squared_rounding += float((merged - exact).square().sum())
        with (folder / source.index[key]).open("r+b") as copy:
            copy.seek(file.spans[key].start)
            copy.write(merged.view(torch.uint8).numpy().data)
    return math.sqrt(squared_rounding / squared_change) if squared_change else 0.0


def main(arguments: list[str]) -> int:
    parser = command_parser("merge", __doc__)
    add_model_flags(parser, None)
    add_adapter_flags(parser, required=True)
    parser.add_argument("--output-dir", type=user_path, required=True, help="a new or empty folder")
    options = parser.parse_args(arguments)
    folder = options.output_dir.resolve()
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir()) and not (folder / UNFINISHED).exists()):
        raise InputError(f"{folder} is not an empty folder; choose a new one")
    chosen = chosen_adapters(options)
    source = shared_base_model(chosen, options.model, options.checkpoint_dir)
    if not source.repository and folder.is_relative_to(source.path.resolve()):
        raise InputError(f"{folder} is inside the model's own folder; choose one outside it")
    targets = targets_in(source, chosen)
    source.locate({key: target.shape for key, target in targets.items()})  # a bad model is refused before the copying
    files = model_files(source)
    check_room(folder, list(files.values()))

    with atomic_write(folder) as draft:
        for place, file in progress_bar(files.items(), "Copying"):
            (draft / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, draft / place)
        rounding = bake(draft, source, targets)
    if rounding > NOTABLE_ROUNDING:
        warn(f"rounding to the model's dtype adds an error of {rounding:.0%} of the change; an adapter has none")
    say(f"Merged {len(targets)} weights of {inline(source)} into {inline(folder)}")
    for adapter in chosen:
        say(f"  {inline(adapter.path)} at strength {adapter.strength:g}")
    return 0
