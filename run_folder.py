"""A run's folder: its checkpoints, its history and its adapters, to and from disk. docs/runs.md has the format."""

import contextlib
import dataclasses
import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from .checkpoint import ADAPTER_FILES, AdapterWeights, find_adapter, read_adapter, write_adapter
from .console import InputError, RunError, listing, say, size_text, warn
from .files import (
    UNFINISHED,
    TensorFile,
    draft_of,
    file_digest,
    flush_to_disk,
    read_json,
    remove,
    rename,
    whole,
    write_json,
    write_tensors,
    write_text,
)
from .options import TrainConfig

FORMAT_VERSION = 1
RECORD_FILE, STATE_FILE, METRICS_FILE = "state.json", "state.safetensors", "metrics.jsonl"
CONFIG_FILE, INFO_FILE, REPORT_FILE = "run_config.json", "run_info.json", "report.html"
CHECKPOINT_FILES = [RECORD_FILE, STATE_FILE, *ADAPTER_FILES, *(f"ema/{name}" for name in ADAPTER_FILES)]
RUN_FILES = [CONFIG_FILE, INFO_FILE, METRICS_FILE, REPORT_FILE, "samples/base_*.wav", "samples/step_*.wav"]
RUN_FILES += [
    "tensorboard/*.acestep_lora",
    *(f"{folder}/{name}" for folder in ("best", "final") for name in ADAPTER_FILES),
]


class DamagedCheckpoint(InputError):
    pass


@dataclass
class Checkpoint:
    path: Path
    record: dict[str, Any]
    tensors: dict[str, Tensor]


def record_digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted(
        (path for path in run.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name)), key=step_of
    )


def read_checkpoint(path: Path) -> Checkpoint:
    if not (path / RECORD_FILE).exists():
        raise DamagedCheckpoint(f"{path} has no resume state ({RECORD_FILE}); if it is an adapter, use --init-from")
    try:
        record = read_json(path / RECORD_FILE, "resume from another checkpoint")
    except InputError as error:
        raise DamagedCheckpoint(f"{path} is damaged: {error}") from error
    if isinstance(version := record.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, newer than this trainer's {FORMAT_VERSION}; upgrade it")
    changed = [RECORD_FILE] if record.pop("sha256", None) != record_digest(record) else []
    for name, digest in ({} if changed else record["files"]).items():
        if not (path / name).is_file() or file_digest(path / name) != digest:
            changed.append(name)
    if changed:
        raise DamagedCheckpoint(f"{path} is damaged: {listing(changed)} is not as it was saved; resume from another")
    return Checkpoint(path, record, TensorFile(path / STATE_FILE).read_all())


def newest_whole(run: Path) -> Checkpoint:
    for path in reversed(checkpoints_in(run)):
        try:
            return read_checkpoint(path)
        except DamagedCheckpoint as error:
            warn(f"passing over a checkpoint: {error}")
    raise InputError(
        f"no checkpoint in {run} can be resumed; start a new run from one of its adapters with --init-from"
    )


def read_history(run: Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, without one that a kill cut short."""
    history = []
    for line in (run / METRICS_FILE).read_bytes().splitlines() if (run / METRICS_FILE).exists() else []:
        with contextlib.suppress(ValueError):
            if isinstance(entry := json.loads(line), dict) and isinstance(entry.get("step"), int):
                history.append(entry)
    return history


def remove_files(folder: Path, files: list[Path]) -> None:
    """Removes the folders that this empties too, but leaves whatever else the user keeps in them."""
    for file in files:
        file.unlink()
        for parent in file.relative_to(folder).parents[:-1]:
            with contextlib.suppress(OSError):
                (folder / parent).rmdir()


def remove_checkpoint(path: Path) -> None:
    ours = [path / name for name in CHECKPOINT_FILES if (path / name).exists()]
    if len(ours) == sum(file.is_file() for file in path.rglob("*")):
        rename(path, draft_of(path))  # so that a kill leaves no half of it
        remove(draft_of(path))
    else:
        remove_files(path, ours)


class RunFolder:
    """Only the first process uses one, under the folder's lock. Nothing changes on disk before `begin`."""

    def __init__(self, config: TrainConfig) -> None:
        self.config, self.path = config, Path(config.output_dir)

    def own_files(self) -> list[Path]:
        return [file for pattern in RUN_FILES for file in self.path.glob(pattern)]

    def holds(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.path.resolve() in [path.resolve() for path in checkpoints_in(self.path)]

    def starting_point(self) -> Checkpoint | None:
        wanted, resumed = self.config.resume_from, None
        if wanted == "latest":
            if checkpoints_in(self.path):
                return newest_whole(self.path)
            if not any((self.path / "final" / name).exists() for name in ADAPTER_FILES):
                say(f"{self.path} has no checkpoint yet; starting afresh")
                return None
        elif wanted:
            if not Path(wanted).is_dir():
                raise InputError(f"--resume-from {wanted} is not a folder; name a checkpoint, or `latest`")
            resumed = newest_whole(Path(wanted)) if checkpoints_in(Path(wanted)) else read_checkpoint(Path(wanted))
            if self.holds(resumed):
                return resumed
        if (self.own_files() or checkpoints_in(self.path)) and not self.config.overwrite:
            resume = "" if wanted else "add --resume-from latest to go on with it, "
            raise InputError(
                f"{self.path} already holds a run; {resume}add --overwrite, or choose another --output-dir"
            )
        first = self.config.init_from and not resumed and find_adapter(Path(self.config.init_from)).resolve()
        if first and any(first.is_relative_to(one.resolve()) for one in self.own_files() + checkpoints_in(self.path)):
            raise InputError(f"--overwrite would delete {first}, which --init-from names; choose another --output-dir")
        return resumed

    def best_step(self) -> int | None:
        with contextlib.suppress(InputError):
            return read_adapter(self.path / "best").about.get("step")
        return None

    def check_space(self, checkpoints: int, adapter_bytes: int, state_bytes: int) -> None:
        """A new checkpoint is written before an old one is pruned, hence one more of each than are kept."""
        config = self.config
        kept = min(checkpoints, (config.keep_last or checkpoints) + 1)
        adapters = kept * (2 if config.ema_decay else 1) + (3 if config.val_split else 1)
        needed = adapters * adapter_bytes + min(kept, config.keep_states + 1) * state_bytes
        present = [*self.own_files(), *(file for path in checkpoints_in(self.path) for file in path.rglob("*"))]
        free = shutil.disk_usage(self.path).free + sum(file.stat().st_size for file in present)
        if needed > free:
            raise InputError(
                f"{self.path} has room for {size_text(free)}, but the run's {checkpoints} checkpoints need "
                f"{size_text(needed)}; free some disk space, lower --keep-last or --keep-states, or raise --save-every"
            )

    def begin(self, resumed: Checkpoint | None, info: dict[str, Any]) -> None:
        """Makes the folder the history of this run alone, up to its starting point."""
        step, validated = (resumed.record["progress"][key] for key in ("step", "validated_step")) if resumed else (0, 0)
        history = read_history(resumed.path.parent.parent) if resumed else []
        for folder in (".", "checkpoints", "best", "final", "samples"):
            for draft in list((self.path / folder).glob(f".*{UNFINISHED}")):
                remove(draft)
        if resumed and self.holds(resumed):
            self.set_aside([path for path in checkpoints_in(self.path) if step_of(path) > step])
        else:
            for path in checkpoints_in(self.path):
                remove_checkpoint(path)
            remove_files(self.path, self.own_files())
        history = [line for line in history if line["step"] <= (validated if "val_loss" in line else step)]
        write_text(self.path / METRICS_FILE, "".join(json.dumps(line) + "\n" for line in history))
        # Without the two one-time orders, so that passing this file to --config can never destroy a run.
        write_json(self.path / CONFIG_FILE, dataclasses.asdict(self.config) | {"overwrite": False, "resume_from": None})
        write_json(self.path / INFO_FILE, {"format_version": FORMAT_VERSION, **info})

    def set_aside(self, later: list[Path]) -> None:
        if not later:
            return
        aside = self.path / "superseded" / str(1 + len(list(self.path.glob("superseded/*"))))
        while aside.exists():
            aside = aside.with_name(f"{aside.name}+")
        (aside / "checkpoints").mkdir(parents=True)
        write_text(aside / METRICS_FILE, "".join(json.dumps(line) + "\n" for line in read_history(self.path)))
        for path in later:
            rename(path, aside / "checkpoints" / path.name)
        for name in ("best", "final"):
            if (self.path / name).is_dir():
                shutil.copytree(self.path / name, aside / name)
        say(f"Moved {listing(path.name for path in later)}, which came after the resumed step, to {aside}")

    def log(self, event: dict[str, Any]) -> None:
        if event["event"] in ("step", "validation"):
            with (self.path / METRICS_FILE).open("a", encoding="utf-8", newline="\n") as file:
                file.write(json.dumps({key: value for key, value in event.items() if key != "event"}) + "\n")

    def save_adapter(self, name: str, adapter: AdapterWeights) -> Path:
        with whole(self.path / name) as draft:
            write_adapter(draft, adapter)
        return self.path / name

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step:06d}"

    def save_checkpoint(
        self,
        path: Path,
        record: dict[str, Any],
        tensors: dict[str, Tensor],
        adapters: Iterator[tuple[str, AdapterWeights]],
    ) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise RunError("the weights or the optimizer hold NaN or infinity and were not saved; lower --lr")
        flush_to_disk(self.path / METRICS_FILE)
        with whole(path) as draft:
            for subfolder, adapter in adapters:
                write_adapter(draft / subfolder, adapter)
            write_tensors(draft / STATE_FILE, tensors, {"format": "pt"})
            files = {name: file_digest(draft / name) for name in CHECKPOINT_FILES if (draft / name).exists()}
            record = {"format_version": FORMAT_VERSION, **record, "files": files}
            write_json(draft / RECORD_FILE, record | {"sha256": record_digest(record)})

    def prune(self) -> None:
        for age, path in enumerate(reversed(checkpoints_in(self.path))):
            try:
                if self.config.keep_last and age >= self.config.keep_last:
                    remove_checkpoint(path)
                elif age >= self.config.keep_states:
                    for name in (RECORD_FILE, STATE_FILE):
                        (path / name).unlink(missing_ok=True)
            except OSError as error:  # on Windows, while another program has the adapter open
                warn(f"could not prune {path} ({error.strerror}); the next save tries again")
