"""A run on disk: its history, its checkpoints and its adapters. docs/runs.md has the format."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from . import files
from .checkpoint import ADAPTER_FILES, AdapterWeights, find_adapter, read_adapter, write_adapter
from .console import InputError, RunError, launch, listing, say, size_text, warn
from .data import SongLoss
from .device import return_freed_pages
from .memory import optimizer_bytes
from .options import TrainConfig
from .training_state import Checkpoint, EpochEnd, Events, RunFacts, TrainingState, changed_songs, weights_checksum

FORMAT_VERSION = 1
SAFETY_SECONDS = 9 * 60  # so that, with the step in progress, a kill loses about ten minutes at most
CONFIG_FILE = "run_config.json"
INFO_FILE = "run_info.json"
METRICS_FILE = "metrics.jsonl"
REPORT_FILE = "report.html"
RECORD_FILE = "state.json"
STATE_FILE = "state.safetensors"
TEMPORARY_MARK = "temporary"  # in a checkpoint that is kept only until the next one
CHECKPOINT_FILES = [RECORD_FILE, STATE_FILE, *ADAPTER_FILES, *(f"ema/{name}" for name in ADAPTER_FILES)]
RUN_FILES = [
    CONFIG_FILE,
    INFO_FILE,
    METRICS_FILE,
    REPORT_FILE,
    "samples/base_*.wav",
    "samples/step_*.wav",
    "tensorboard/*.acestep_lora",
    *(f"{folder}/{name}" for folder in ("best", "final") for name in ADAPTER_FILES),
]


# The history


def mean_loss(losses: Iterable[SongLoss]) -> float:
    return fmean(one.loss for one in losses)


def step_line(epoch: int, losses: list[SongLoss], lr: float, grad_norm: float, seconds: float) -> dict[str, Any]:
    learned = [one for one in losses if not one.is_preserved]
    preserved = [one for one in losses if one.is_preserved]
    line: dict[str, Any] = {"epoch": epoch, "loss": mean_loss(learned), "lr": lr, "grad_norm": grad_norm}
    line["draws"] = [[one.song, round(one.t, 4), round(one.loss, 5)] for one in learned]
    if preserved:
        line["preserve_loss"] = mean_loss(preserved)
    line["seconds"] = seconds
    return line


def validation_line(losses: list[SongLoss], base_losses: list[SongLoss]) -> dict[str, Any]:
    """Both lists hold the same songs, noise and times, so their differences are paired."""

    def compared_by(field: str) -> list[list]:
        rows = []
        for value in dict.fromkeys(getattr(one, field) for one in losses):
            ours = mean_loss(one for one in losses if getattr(one, field) == value)
            base = mean_loss(one for one in base_losses if getattr(one, field) == value)
            rows.append([value, ours, base])
        return rows

    gains = [base.loss - ours.loss for ours, base in zip(losses, base_losses, strict=True)]
    return {
        "val_loss": mean_loss(losses),
        "base_val_loss": mean_loss(base_losses),
        "by_time": compared_by("t"),
        "by_song": compared_by("song"),
        "gain_error": stdev(gains) / math.sqrt(len(gains)),
    }


def read_history(run: Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, without one that a kill cut short."""
    if not (run / METRICS_FILE).exists():
        return []
    history = []
    for line in (run / METRICS_FILE).read_bytes().splitlines():
        with contextlib.suppress(ValueError):
            entry = json.loads(line)
            if isinstance(entry, dict) and isinstance(entry.get("step"), int):
                history.append(entry)
    return history


def write_history(run: Path, history: list[dict[str, Any]]) -> None:
    files.write_text(run / METRICS_FILE, "".join(json.dumps(line) + "\n" for line in history))


def history_up_to(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    validated_step = checkpoint.record["progress"]["validated_step"]
    history = read_history(checkpoint.path.parent.parent)
    return [line for line in history if line["step"] <= (validated_step if "val_loss" in line else checkpoint.step)]


# Checkpoints


class DamagedCheckpoint(InputError):
    pass


def record_digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first."""
    paths = [path for path in run.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(paths, key=step_of)


def is_temporary(checkpoint: Path) -> bool:
    return (checkpoint / TEMPORARY_MARK).exists()


def write_checkpoint(checkpoint: Checkpoint, adapters: dict[str, AdapterWeights], temporary: bool) -> None:
    """adapters: by their folders within the checkpoint."""
    if not all(tensor.isfinite().all() for tensor in checkpoint.tensors.values()):
        raise RunError("the weights or the optimizer hold NaN or infinity and were not saved; lower --lr")
    with files.whole(checkpoint.path) as draft:
        for subfolder, adapter in adapters.items():
            write_adapter(draft / subfolder, adapter)
        files.write_tensors(draft / STATE_FILE, checkpoint.tensors, {"format": "pt"})
        record = {
            "format_version": FORMAT_VERSION,
            **checkpoint.record,
            "weights_checksum": weights_checksum(checkpoint.group("weights")),
            "files": {name: files.file_digest(draft / name) for name in CHECKPOINT_FILES if (draft / name).exists()},
        }
        files.write_json(draft / RECORD_FILE, record | {"sha256": record_digest(record)})
        if temporary:
            (draft / TEMPORARY_MARK).touch()


def amend_checkpoint(checkpoint: Checkpoint, temporary: bool) -> None:
    """For a step that is saved already. Its validation may have come since, or it may now be meant to last."""
    record = files.read_json(checkpoint.path / RECORD_FILE)
    if record["progress"]["validated_step"] != checkpoint.record["progress"]["validated_step"]:
        del record["sha256"]
        record |= {name: checkpoint.record[name] for name in ("progress", "scaler")}
        files.write_json(checkpoint.path / RECORD_FILE, record | {"sha256": record_digest(record)})
    if not temporary:
        (checkpoint.path / TEMPORARY_MARK).unlink(missing_ok=True)


def read_checkpoint(path: Path) -> Checkpoint:
    if not (path / RECORD_FILE).exists():
        raise DamagedCheckpoint(f"{path} has no resume state ({RECORD_FILE}); if it is an adapter, use --init-from")
    try:
        record = files.read_json(path / RECORD_FILE, "resume from another checkpoint")
    except InputError as error:
        raise DamagedCheckpoint(f"{path} is damaged: {error}") from error
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, newer than this trainer's {FORMAT_VERSION}; upgrade it")
    if record.pop("sha256", None) != record_digest(record):
        raise DamagedCheckpoint(f"{path} is damaged: {RECORD_FILE} is not as it was saved; resume from another")
    for name, digest in record["files"].items():
        if not (path / name).is_file() or files.file_digest(path / name) != digest:
            raise DamagedCheckpoint(f"{path} is damaged: {name} is not as it was saved; resume from another")
    return Checkpoint(path, record, files.TensorFile(path / STATE_FILE).read_all())


def newest_whole(run: Path) -> Checkpoint:
    for path in reversed(checkpoints_in(run)):
        try:
            return read_checkpoint(path)
        except DamagedCheckpoint as error:
            warn(f"passing over a checkpoint: {error}")
    raise InputError(
        f"no checkpoint in {run} can be resumed; start a new run from one of its adapters with --init-from"
    )


def remove_for_good(file: Path) -> None:
    """Google Drive counts deleted files against the quota, so the file is emptied first, unless it has another name."""
    if file.is_file() and not file.is_symlink() and file.stat().st_nlink == 1:
        file.write_bytes(b"")
    file.unlink(missing_ok=True)


def remove_files(folder: Path, unwanted: list[Path]) -> None:
    """Also removes the folders that this empties, but leaves whatever else the user keeps in them."""
    for file in unwanted:
        file.unlink()
        for parent in file.relative_to(folder).parents[:-1]:
            with contextlib.suppress(OSError):
                (folder / parent).rmdir()


def remove_state(checkpoint: Path) -> None:
    if checkpoint.is_symlink():  # its files are another run's
        return
    (checkpoint / RECORD_FILE).unlink(missing_ok=True)
    remove_for_good(checkpoint / STATE_FILE)


def remove_checkpoint(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
        return
    ours = [name for name in (*CHECKPOINT_FILES, TEMPORARY_MARK) if (path / name).exists()]
    holds_users_files = len(ours) < sum(file.is_file() for file in path.rglob("*"))
    if holds_users_files:
        remove_state(path)
        remove_files(path, [path / name for name in ours if (path / name).exists()])
        return
    # Under another name first, so that a kill leaves no half of it.
    draft = files.draft_of(path)
    files.rename(path, draft)
    for name in ours if TEMPORARY_MARK in ours else [STATE_FILE]:
        remove_for_good(draft / name)
    files.remove(draft)


def prune(run: Path, keep_last: int | None, keep_states: int) -> None:
    paths = checkpoints_in(run)
    lasting = [path for path in reversed(paths) if not is_temporary(path)]
    outdated = [path for path in paths[:-1] if path not in lasting]
    if keep_last:
        outdated += lasting[keep_last:]
    for path in [*outdated, *lasting[keep_states:keep_last]]:
        try:
            if path in outdated:
                remove_checkpoint(path)
            else:
                remove_state(path)
        except OSError as error:  # on Windows, while another program has the adapter open
            warn(f"could not prune {path} ({error.strerror}); the next save tries again")


# The folder


class RunFolder:
    """Only the first process changes it, under the folder's lock. Nothing changes before `begin`."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.path = Path(config.output_dir)

    def own_files(self) -> list[Path]:
        return [file for pattern in RUN_FILES for file in self.path.glob(pattern)]

    def holds(self, checkpoint: Checkpoint | None) -> bool:
        own_paths = [path.resolve() for path in checkpoints_in(self.path)]
        return checkpoint is not None and checkpoint.path.resolve() in own_paths

    def has_adapter(self, name: str) -> bool:
        return any((self.path / name / file).exists() for file in ADAPTER_FILES)

    def adapter_step(self, name: str) -> int:
        """The step at which best/ or final/ was saved, or 0 if that cannot be told."""
        try:
            return read_adapter(self.path / name).about.get("step", 0)
        except InputError:
            return 0

    def holds_initial_adapter(self) -> bool:
        if not self.config.init_from:
            return False
        first = find_adapter(Path(self.config.init_from)).resolve()
        return any(first.is_relative_to(path.resolve()) for path in self.own_files() + checkpoints_in(self.path))

    def starting_point(self) -> Checkpoint | None:
        """The checkpoint to resume, if any. Refuses to start where that would replace a run unasked."""
        wanted = self.config.resume_from
        if wanted == "latest" and checkpoints_in(self.path):
            return newest_whole(self.path)
        resumed = None
        if wanted and wanted != "latest":
            if not Path(wanted).is_dir():
                raise InputError(f"--resume-from {wanted} is not a folder; name a checkpoint, or `latest`")
            resumed = newest_whole(Path(wanted)) if checkpoints_in(Path(wanted)) else read_checkpoint(Path(wanted))
            if self.holds(resumed):
                return resumed
        if self.config.overwrite:
            if not resumed and self.holds_initial_adapter():
                first = self.config.init_from
                raise InputError(f"--overwrite would delete {first}, which --init-from names; choose another folder")
        elif wanted == "latest" and not self.has_adapter("final"):
            say(f"{self.path} has no checkpoint yet; starting afresh")
        elif self.own_files() or checkpoints_in(self.path):
            resume = "" if wanted == "latest" else "give --resume-from latest to go on with it, "
            raise InputError(
                f"{self.path} already holds a run; {resume}add --overwrite, or choose another --output-dir"
            )
        return resumed

    def check_space(self, resumed: Checkpoint | None, facts: RunFacts) -> None:
        """Sets the folder's greatest size against what it holds now. A checkpoint is written before one is pruned."""
        config = self.config
        step = resumed.step if resumed else 0
        intervals = filter(None, {facts.start["updates_an_epoch"] * config.save_every, config.save_every_steps})
        to_come = 1 + sum(max(0, (facts.total_steps - 1) // interval - step // interval) for interval in intervals)
        present = checkpoints_in(self.path)
        kept = min(to_come + (len(present) if self.holds(resumed) else 0), (config.keep_last or math.inf) + 1)
        adapter_bytes = 4 * facts.start["parameters"]
        weights_bytes = adapter_bytes * (2 if config.ema_decay else 1)
        state_bytes = weights_bytes + optimizer_bytes(facts.start["parameters"], config)
        needed = kept * weights_bytes + min(kept, config.keep_states + 1) * state_bytes
        needed += adapter_bytes * (3 if config.val_split else 1)
        needed = max(0, needed - sum(file.stat().st_size for path in present for file in path.rglob("*.safetensors")))
        free = shutil.disk_usage(self.path).free
        if needed > free:
            raise InputError(
                f"{self.path} has room for {size_text(free)}, but up to {to_come} checkpoints need "
                f"{size_text(needed)}; free some disk space, lower --keep-last or --keep-states, or raise --save-every"
            )
        say(f"Disk: up to {size_text(needed)} for {to_come} checkpoints; --keep-last N keeps only the newest N")

    def begin(self, resumed: Checkpoint | None, facts: RunFacts) -> bool:
        """Makes the folder the history of this run alone, up to its starting point.

        Returns whether the best validation so far still counts.
        """
        self.check_space(resumed, facts)
        self.as_begun = self.path.stat()
        history = history_up_to(resumed) if resumed else []
        for folder in (".", "checkpoints", "best", "final", "samples"):
            for draft in list((self.path / folder).glob(f".*{files.UNFINISHED}")):
                files.remove(draft)
        best_counts = False
        if resumed and self.holds(resumed):
            best_counts = self.go_back_to(resumed, facts)
        else:
            self.clear()
        write_history(self.path, history)
        # The one-time orders are left out, so that passing this file to --config can never destroy a run.
        one_time = {"overwrite": False, "resume_from": None, "allow_changed_songs": False}
        files.write_json(self.path / CONFIG_FILE, dataclasses.asdict(self.config) | one_time)
        info = {"format_version": FORMAT_VERSION, **facts.start, "derived": facts.derived}
        files.write_json(self.path / INFO_FILE, info | {"changed_songs": facts.song_changes})
        return best_counts

    def clear(self) -> None:
        unwanted = self.own_files()
        if not self.config.overwrite and self.has_adapter("best"):
            self.set_aside([])
            if self.holds_initial_adapter():  # the same command must find it again after a kill
                unwanted = [file for file in unwanted if file.parent.name != "best"]
        for path in checkpoints_in(self.path):
            remove_checkpoint(path)
        remove_files(self.path, unwanted)

    def go_back_to(self, resumed: Checkpoint, facts: RunFacts) -> bool:
        later = [path for path in checkpoints_in(self.path) if step_of(path) > resumed.step]
        best_counts = self.best_still_counts(resumed, facts, is_rewound=bool(later))
        outdated = []
        if self.has_adapter("best") and facts.identity["held_out"] and not best_counts:
            outdated.append("best")
        if self.adapter_step("final") > resumed.step:
            outdated.append("final")
        if later or outdated:
            self.set_aside(later)
        for name in outdated:
            remove_files(self.path, [file for file in self.own_files() if file.parent == self.path / name])
        return best_counts

    def best_still_counts(self, resumed: Checkpoint, facts: RunFacts, is_rewound: bool) -> bool:
        """It does while best/ holds its adapter and the held-out draws are the same."""
        best_step = self.adapter_step("best")
        songs = changed_songs(resumed, facts.identity)
        settings = [name for name, value in resumed.settings.items() if facts.settings.get(name) != value]
        if best_step >= resumed.step and not (is_rewound or songs or settings):
            return True  # after a kill, best/ may be ahead of the checkpoint, and the same run is about to get there
        if {"chunk_duration", "timestep_mode", "shift"} & set(settings) or set(songs) & set(facts.identity["held_out"]):
            return False
        return best_step == resumed.record["progress"]["best_step"]

    def set_aside(self, later_checkpoints: list[Path]) -> None:
        """Keeps what the run is about to replace."""
        number = 1
        while (self.path / "superseded" / str(number)).exists():
            number += 1
        aside = self.path / "superseded" / str(number)
        write_history(aside, read_history(self.path))
        adapters = [name for name in ("best", "final") if self.has_adapter(name)]
        for name in adapters:
            with files.whole(aside / name) as draft:
                shutil.copytree(self.path / name, draft)
        for path in later_checkpoints:
            (aside / "checkpoints").mkdir(exist_ok=True)
            files.rename(path, aside / "checkpoints" / path.name)
        kept = [*adapters, *(path.name for path in later_checkpoints)]
        say(f"Kept {listing(kept)}, which this run would replace, in {aside}")

    def check_place(self) -> None:
        """A run whose folder is gone must end. If the folder was only renamed, its last save follows it."""
        if (self.path / files.LOCK_FILE).exists():
            return
        old_path = self.path
        beside = [path for path in old_path.parent.glob("*") if path.is_dir()]
        self.path = next((path for path in beside if os.path.samestat(path.stat(), self.as_begun)), old_path)
        if self.path != old_path:
            raise RunError(f"{old_path} was renamed during the run; resume it in {self.path}")
        if not (old_path / METRICS_FILE).exists():
            write_history(old_path, [])
            raise RunError(
                f"{old_path} was moved or deleted during the run; add the checkpoint to it, and resume there"
            )

    def log(self, step: int, figures: dict[str, Any]) -> None:
        if launch().rank == 0:
            try:
                self.check_place()
            finally:  # the step is saved in any case, and its line goes with it
                with (self.path / METRICS_FILE).open("a", encoding="utf-8", newline="\n") as file:
                    file.write(json.dumps({"step": step, **figures}) + "\n")


# Saving while training goes on


class Saver:
    """Saves the run. A checkpoint is copied and then written in a thread, whose event or error `wait` delivers."""

    def __init__(
        self, folder: RunFolder, state: TrainingState, facts: RunFacts, resumed: Checkpoint | None, events: Events
    ) -> None:
        self.folder = folder
        self.state = state
        self.progress = state.progress
        self.facts = facts
        self.events = events
        self.writes = launch().rank == 0
        self.writer = ThreadPoolExecutor(1, "save")
        self.writing: Future | None = None
        self.first_step = state.progress.step
        self.has_ended = False
        # These two say what is on the disk, and so change only once a write has ended.
        self.last_checkpoint = resumed.path if resumed and folder.holds(resumed) else None
        self.best_step = folder.adapter_step("best") if self.writes and state.progress.best_step else 0
        # A run that resumes into a new folder saves at once, so that this folder is enough to go on.
        self.due_at = 0.0 if resumed and not self.last_checkpoint else time.monotonic() + SAFETY_SECONDS

    def exported(self, weights: dict, step: int) -> AdapterWeights:
        return self.state.adapter.export(weights, self.facts.about | {"step": step})

    def save_adapter(self, name: str) -> None:
        """best/ or final/, with the averaged weights if the run keeps an average."""
        if not self.writes:
            return
        self.folder.check_place()
        step = self.progress.step
        path = self.folder.path / name
        try:
            with files.whole(path) as draft:
                write_adapter(draft, self.exported(self.state.adapter.average or self.state.adapter.trained, step))
        except PermissionError as error:  # on Windows, while the user listens to it
            if name != "best":
                raise
            warn(f"best/ could not be replaced at step {step} ({error}); close the program that has it open")
            return
        if name == "best":
            self.best_step = step
        self.events.emit("save", step, kind=name, path=str(path))

    def save_if_due(self, epoch_end: EpochEnd | None) -> None:
        config = self.folder.config
        step = self.progress.step
        due_by_steps = config.save_every_steps and step % config.save_every_steps == 0 and step > self.first_step
        due_by_epochs = epoch_end and epoch_end.epoch % config.save_every == 0
        if step and (due_by_steps or due_by_epochs):
            self.save_checkpoint()
        elif step and time.monotonic() >= self.due_at:
            self.save_checkpoint(temporary=True)
        if self.writing and (self.writing.done() or not self.events.in_background):
            self.wait()

    def save_checkpoint(self, temporary: bool = False, pruning: bool = True) -> None:
        if not self.writes:
            return
        self.wait()  # so that there is never more than one copy
        self.folder.check_place()
        self.due_at = time.monotonic() + SAFETY_SECONDS
        return_freed_pages()  # or the copy comes on top of what the passes left, and sets a CPU's peak
        checkpoint = self.state.snapshot(self.folder.path / "checkpoints" / f"step_{self.progress.step:06d}")
        checkpoint.record |= {
            "identity": self.facts.identity,
            "settings": self.facts.settings,
            "total_steps": self.facts.total_steps,
            "changed_songs": self.facts.song_changes,
        }
        self.writing = self.writer.submit(self.write, checkpoint, temporary, pruning)

    def write(self, checkpoint: Checkpoint, temporary: bool, pruning: bool) -> Path | None:
        """Returns the path if it is one to announce."""
        path = checkpoint.path
        was_lasting = (path / RECORD_FILE).exists() and not is_temporary(path)
        with contextlib.suppress(FileNotFoundError):
            files.flush_to_disk(self.folder.path / METRICS_FILE)
        if (path / RECORD_FILE).exists():
            amend_checkpoint(checkpoint, temporary)
        else:
            adapters = {"": self.exported(checkpoint.group("weights"), checkpoint.step)}
            if average := checkpoint.group("average"):
                adapters["ema"] = self.exported(average, checkpoint.step)
            write_checkpoint(checkpoint, adapters, temporary)
        self.last_checkpoint = path
        if pruning:
            prune(self.folder.path, self.folder.config.keep_last, self.folder.config.keep_states)
        return None if temporary or was_lasting else path

    def wait(self) -> None:
        writing, self.writing = self.writing, None
        if writing and (path := writing.result()):
            self.events.emit("save", step_of(path), kind="checkpoint", path=str(path))

    def finish(self) -> Path:
        """Saves where the run stands, announces the end, and returns the adapter to load."""
        self.save_checkpoint()
        self.wait()
        path = self.last_checkpoint
        outcome = "stopped"
        if self.progress.is_complete(self.folder.config):
            self.save_adapter("final")
            path = self.folder.path / "final"
            outcome = "stopped_early" if self.progress.has_stopped_improving(self.folder.config) else "finished"
        assert path is not None
        self.announce_end(outcome, path)
        return path

    def announce_end(self, outcome: str, path: Path | None) -> None:
        if not self.has_ended:
            self.has_ended = True
            values = {"path": path and str(path), "skipped": self.progress.skipped, "best_step": self.best_step}
            self.events.emit("end", self.progress.step, outcome=outcome, **values)

    def rescue(self, interrupted: bool) -> None:
        """Saves the last whole step. The error that ended the run is the one to raise, so later ones only warn."""
        attempts: list[Callable] = [self.wait, self.folder.check_place]
        if self.progress.step and self.state.is_whole:
            # After a failure nothing is pruned, because these weights may be worse than the ones before.
            attempts += [lambda: self.save_checkpoint(pruning=interrupted), self.wait]
        for attempt in attempts:
            try:
                attempt()
            except (Exception, KeyboardInterrupt) as error:
                warn(f"while saving step {self.progress.step}: {str(error) or repr(error)}")
        with contextlib.suppress(Exception, KeyboardInterrupt):
            self.announce_end("stopped" if interrupted else "failed", self.last_checkpoint if interrupted else None)

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """However the block ends, the last whole step is on the disk and no write is still going on."""
        with self.writer:
            try:
                yield
            except BaseException as error:
                if not self.writes:
                    raise
                self.rescue(interrupted=not isinstance(error, Exception))
                last = self.last_checkpoint
                kept = f"The last checkpoint is {last}." if last else "Nothing was saved."
                if isinstance(error, OSError):
                    advice = "check the disk's free space and permissions, then resume"
                    raise RunError(f"{error}; {advice}. {kept}") from error
                error.add_note(kept)
                raise
