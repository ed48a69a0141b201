"""Writing a run's export/: a save as a folder for the official app, and as one file for ComfyUI."""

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
from ...run_folder import EXPORT_FOLDER, EXPORTED_FILE, Event, check_not_locked, exported_files, remove_files
from ...runtime import RunError, inline, short_path
from ...settings import TrainConfig, without
from ..answer import export_step, resume_step
from ..history import History, add_to_info
from ..models import find_model
from .card import CARD_FILE, card_of
from .comfyui import base_weights, write_for_comfyui
from .exported import RECOMMENDED_KEY, read_export_record, single_file
from .facts import planning_for
from .foreign import parse_key
from .reading import read_adapter


def free_name(run: Path, suffix: str, ours: list[Path]) -> str:
    """Return the run's name without dots, which the official app fails on. A name of the user's gets a number."""
    wanted = (Path(os.path.abspath(run)).name or "adapter") + suffix
    wanted = wanted.replace(".", "_")

    def is_free(name: str) -> bool:
        folder = run / EXPORT_FOLDER / name
        places = [single_file(folder), *(folder / file for file in ADAPTER_FILES)]
        return not folder.is_file() and all(place in ours or not os.path.lexists(place) for place in places)

    return next(filter(is_free, (f"{wanted}_{number}" if number > 1 else wanted for number in itertools.count(1))))


def write_export(
    run: Path, adapter: AdapterWeights, planning: str, weights: Iterable[tuple[str, Tensor]], suffix: str = ""
) -> Path:
    """Write both forms, and return the folder. No file is replaced until all the new ones are on the disk.

    weights: as `base_weights` gives them.
    suffix: what follows the run's name. Without one this is the run's own export, which replaces the earlier one.
    """
    ours = exported_files(run)
    record = read_export_record(run)
    name = free_name(run, suffix, ours)
    export = run / EXPORT_FOLDER
    earlier = export / record[RECOMMENDED_KEY]
    digests = {}
    with atomic_write(export) as temporary:
        write_adapter(temporary / name, adapter)
        write_for_comfyui(single_file(temporary / name), adapter, weights)
        card = export / name / CARD_FILE
        if card in ours or not os.path.lexists(card):
            write_text(temporary / name / CARD_FILE, card_of(adapter, planning))
        for staged in sorted(filter(Path.is_file, temporary.rglob("*"))):
            target = export / staged.relative_to(temporary)
            key = target.relative_to(run).as_posix()
            digests[key] = file_digest(staged)
            if target in ours and record[key] == digests[key]:
                remove(staged)  # it is the same, and an app may have it open
            else:
                check_not_locked([target])
        # After a kill between two renames, both the old files and the new ones must count as ours.
        write_json(run / EXPORTED_FILE, record | {key: f"{record.get(key, '')} {new}" for key, new in digests.items()})
    if not suffix:
        its_files = [file for file in ours if file.parent == earlier or file == single_file(earlier)]
        replaced = {file.relative_to(run).as_posix(): file for file in its_files if record[RECOMMENDED_KEY]}
        remove_files(run, list(without(replaced, digests).values()))
        record = without(record, replaced) | {RECOMMENDED_KEY: name}
    write_json(run / EXPORTED_FILE, record | digests)
    if not suffix:
        add_to_info(run, export=name)
    return export / name


def export_failure(history: History, error: Exception) -> RunError:
    """Return the error of an export that could not be written, with the lines that go on."""
    place = inline(short_path(history.folder / EXPORT_FOLDER))
    steps = [export_step(history.folder), *([] if history.is_finished else [resume_step(history)])]
    return RunError("\n".join([f"the run is saved, but {place} could not be written: {error}", *map(str, steps)]))


def frozen_weights(decoder: nn.Module) -> dict[str, Tensor]:
    """Return a decoder's weights by the names of an adapter's modules. An adapted layer holds its frozen one first."""
    weights = {}
    for name, module in decoder.named_modules():
        linear = next((layer for layer in module.modules() if isinstance(layer, nn.Linear)), None)
        if linear and (key := parse_key(f"{name}.alpha")):
            weights[key.module.replace(".", "_")] = linear.weight
    return weights


class Export:
    """The listener that exports the recommended save when a run ends. After a stop it takes only a measured one."""

    def __init__(self, config: TrainConfig, evaluating: Evaluating) -> None:
        self.config = config
        self.run = Path(config.output_dir)
        self.evaluating = evaluating

    def __call__(self, event: Event) -> None:
        if event["event"] != "end" or event["outcome"] == "failed":
            return
        history = History.read(self.run)
        save = history.recommended
        if not save or (event["outcome"] == "stopped" and not history.validation_of(save.name)):
            return
        path = self.run / save.name
        try:
            adapter = read_adapter(path)
            write_export(self.run, adapter, planning_for(path, adapter), self.base_weights(adapter, path))
        except Exception as error:  # whatever it was, the user needs the line that exports
            raise export_failure(history, error) from error

    def base_weights(self, adapter: AdapterWeights, save: Path) -> Iterable[tuple[str, Tensor]]:
        if not adapter.is_decomposed:
            return []
        with self.evaluating(False) as model:
            if model.name is None:  # the caller's decoder, which has no file
                weights = frozen_weights(model.decoder)
                return [(name, weights[name.replace(".", "_")]) for name in adapter.modules]
        # The run's own copy may be quantised or offloaded.
        return base_weights(adapter, find_model(self.config.model or "turbo", self.config.checkpoint_dir), save)
