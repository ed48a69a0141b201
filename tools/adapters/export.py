"""A finished run's export/: its advised save under the run's name, as a folder and as one file for ComfyUI."""

import contextlib
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor, nn

from ...acestep_lora import Evaluating
from ...checkpoint import (
    ADAPTER_FILES,
    AdapterWeights,
    atomic_write,
    file_digest,
    remove,
    write_adapter,
    write_json,
    write_text,
)
from ...run_folder import Event, checkpoints_in, remove_files
from ...runtime import InputError, inline, read_json, say
from ...settings import TrainConfig
from ..history import add_to_info
from ..models import find_model
from ..playing import API_ADVICE, official_app_advice
from .card import CARD_FILE, card_of
from .comfyui import base_weights, write_for_comfyui
from .facts import planning_for, recorded
from .foreign import parse_key
from .reading import read_adapter

EXPORT_FOLDER = "export"
EXPORTED_FILE = ".exported.json"  # in the run's folder: the digests by which our files are told from the user's


def remove_export(run: Path) -> None:
    """Only the files that are still as they were exported."""
    digests = {}
    with contextlib.suppress(InputError):
        digests = read_json(run / EXPORTED_FILE)
    files = {file: digests.get(file.relative_to(run).as_posix()) for file in (run / EXPORT_FOLDER).rglob("*")}
    remove_files(run, [file for file, digest in files.items() if digest and file_digest(file) == digest])
    remove(run / EXPORTED_FILE)


def free_name(run: Path) -> str:
    """The official app fails on a dot. A number is added where the user keeps an adapter of that name."""
    wanted = Path(os.path.abspath(run)).name.replace(".", "_") or "adapter"

    def is_free(name: str) -> bool:
        folder = run / EXPORT_FOLDER / name
        places = [folder.with_name(f"{name}.safetensors"), *(folder / file for file in ADAPTER_FILES)]
        return not folder.is_file() and not any(map(os.path.lexists, places))

    return next(filter(is_free, (f"{wanted}_{number}" if number > 1 else wanted for number in itertools.count(1))))


def frozen_weights(decoder: nn.Module) -> dict[str, Tensor]:
    """By the names that an adapter's modules get when it is read. An adapted layer holds its frozen one first."""
    weights = {}
    for name, module in decoder.named_modules():
        linear = next((layer for layer in module.modules() if isinstance(layer, nn.Linear)), None)
        if linear and (key := parse_key(f"{name}.alpha")):
            weights[key.module.replace(".", "_")] = linear.weight
    return weights


class Export:
    def __init__(self, config: TrainConfig, evaluating: Evaluating) -> None:
        self.config = config
        self.run = Path(config.output_dir)
        self.evaluating = evaluating
        if not config.overwrite and not checkpoints_in(self.run):
            remove(self.run / EXPORTED_FILE)  # an export that is all that is left of its run now counts as the user's

    def __call__(self, event: Event) -> None:
        if event["event"] == "start":
            remove_export(self.run)
        elif event["event"] == "end" and event["outcome"] in ("finished", "stopped_early") and event["path"]:
            remove_export(self.run)  # a file may have been held open at the start
            self.write(Path(event["path"]))

    def base_weights(self, adapter: AdapterWeights, save: Path) -> Iterable[tuple[str, Tensor]]:
        if not adapter.is_decomposed:
            return []
        with self.evaluating(False) as model:
            if model.name is None:  # the caller's decoder, which has no file
                weights = frozen_weights(model.decoder)
                return [(name, weights[name.replace(".", "_")]) for name in adapter.modules]
        # The run's own copy may be quantised or offloaded.
        return base_weights(adapter, find_model(self.config.model or "turbo", self.config.checkpoint_dir), save)

    def write(self, save: Path) -> None:
        adapter = read_adapter(save)
        planning = planning_for(save, adapter)
        name = free_name(self.run)
        folder = self.run / EXPORT_FOLDER / name
        with atomic_write(folder.parent) as temporary:
            write_adapter(temporary / name, adapter)
            write_for_comfyui(temporary / f"{name}.safetensors", adapter, self.base_weights(adapter, save))
            if not os.path.lexists(folder / CARD_FILE):
                write_text(temporary / name / CARD_FILE, card_of(adapter, planning))
            files = {file.relative_to(temporary).as_posix(): file for file in temporary.rglob("*") if file.is_file()}
            digests = {f"{EXPORT_FOLDER}/{place}": file_digest(file) for place, file in sorted(files.items())}
            write_json(self.run / EXPORTED_FILE, digests)
        add_to_info(self.run, export=name)
        tell_how_to_play(folder, adapter, planning)


def tell_how_to_play(folder: Path, adapter: AdapterWeights, planning: str) -> None:
    say(f"Official app: load the folder {inline(folder)}")
    say(f"  {official_app_advice(adapter, recorded(adapter, 'name'))}")
    say(f"ComfyUI: put {inline(folder)}.safetensors into models/loras")
    trigger = adapter.trigger_phrase
    caption = "Use a caption like those of your songs."
    if trigger:
        caption = f'Put the trigger word{"s" if "," in trigger else ""} "{inline(trigger)}" in the caption.'
    say(f"{caption} {API_ADVICE}")
    say(planning)
