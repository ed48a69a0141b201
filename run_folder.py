"""A run on disk: its history, its checkpoints and its adapters. docs/runs.md has the format."""

import contextlib
import dataclasses
import hashlib
import json
import math
import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from .checkpoint import ADAPTER_FILES, AdapterWeights, find_adapter, read_adapter, write_adapter
from .console import InputError, RunError, launch, listing, say, size_text, warn
from .data import SongLoss
from .device import return_freed_pages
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
from .memory import optimizer_bytes
from .options import TrainConfig
from .run_setup import RunFacts, changed_songs
from .training_state import Checkpoint, Events, TrainingState, weights_checksum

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
    write_text(run / METRICS_FILE, "".join(json.dumps(line) + "\n" for line in history))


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
    with whole(checkpoint.path) as draft:
        for subfolder, adapter in adapters.items():
            write_adapter(draft / subfolder, adapter)
        write_tensors(draft / STATE_FILE, checkpoint.tensors, {"format": "pt"})
        record = {
            "format_version": FORMAT_VERSION,
            **checkpoint.record,
            "weights_checksum": weights_checksum(checkpoint.group("weights")),
            "files": {name: file_digest(draft / name) for name in CHECKPOINT_FILES if (draft / name).exists()},
        }
        write_json(draft / RECORD_FILE, record | {"sha256": record_digest(record)})
        if temporary:
            (draft / TEMPORARY_MARK).touch()


def read_checkpoint(path: Path) -> Checkpoint:
    if not (path / RECORD_FILE).exists():
        raise DamagedCheckpoint(f"{path} has no resume state ({RECORD_FILE}); if it is an adapter, use --init-from")
    try:
        record = read_json(path / RECORD_FILE, "resume from another checkpoint")
    except InputError as error:
        raise DamagedCheckpoint(f"{path} is damaged: {error}") from error
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, newer than this trainer's {FORMAT_VERSION}; upgrade it")
    if record.pop("sha256", None) != record_digest(record):
        raise DamagedCheckpoint(f"{path} is damaged: {RECORD_FILE} is not as it was saved; resume from another")
    for name, digest in record["files"].items():
        if not (path / name).is_file() or file_digest(path / name) != digest:
            raise DamagedCheckpoint(f"{path} is damaged: {name} is not as it was saved; resume from another")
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


def remove_for_good(file: Path) -> None:
    """Google Drive counts deleted files against the quota, so the file is emptied first, unless it has another name."""
    if file.is_file() and not file.is_symlink() and file.stat().st_nlink == 1:
        file.write_bytes(b"")
    file.unlink(missing_ok=True)


def remove_files(folder: Path, files: list[Path]) -> None:
    """Also removes the folders that this empties, but leaves whatever else the user keeps in them."""
    for file in files:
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
    draft = draft_of(path)
    rename(path, draft)
    for name in ours if TEMPORARY_MARK in ours else [STATE_FILE]:
        remove_for_good(draft / name)
    remove(draft)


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

    def checkpoints_to_come(self, step: int, facts: RunFacts) -> int:
        intervals = [facts.start["updates_an_epoch"] * self.config.save_every, self.config.save_every_steps]
        steps = {facts.total_steps}
        for interval in filter(None, intervals):
            steps.update(range(interval, facts.total_steps, interval))
        return sum(later > step for later in steps)

    def check_space(self, resumed: Checkpoint | None, facts: RunFacts) -> None:
        """Counts only what is still to be written. Each checkpoint is written before an old one is pruned."""
        config = self.config
        checkpoints = self.checkpoints_to_come(resumed.step if resumed else 0, facts)
        adapter_bytes = 4 * facts.start["parameters"]
        adapters_each = 2 if config.ema_decay else 1
        state_bytes = adapters_each * adapter_bytes + optimizer_bytes(facts.start["parameters"], config)
        present = checkpoints_in(self.path)
        free = shutil.disk_usage(self.path).free
        if not self.holds(resumed):
            replaced = [*self.own_files(), *(file for path in present for file in path.rglob("*"))]
            free += sum(file.stat().st_size for file in replaced) if config.overwrite else 0
            present = []
        new_checkpoints = checkpoints
        if config.keep_last:
            new_checkpoints = min(checkpoints, max(0, config.keep_last - len(present)) + 1)
        present_states = sum((path / STATE_FILE).exists() for path in present)
        new_states = min(new_checkpoints, max(0, config.keep_states - present_states) + 1)
        new_adapters = new_checkpoints * adapters_each + (3 if config.val_split else 1)
        needed = new_adapters * adapter_bytes + new_states * state_bytes
        if needed > free:
            raise InputError(
                f"{self.path} has room for {size_text(free)}, but the run's {checkpoints} checkpoints need "
                f"{size_text(needed)}; free some disk space, lower --keep-last or --keep-states, or raise --save-every"
            )
        say(f"Disk: up to {size_text(needed)} for {checkpoints} checkpoints; --keep-last N keeps only the newest N")

    def begin(self, resumed: Checkpoint | None, facts: RunFacts) -> bool:
        """Makes the folder the history of this run alone, up to its starting point.

        Returns whether the best validation so far still counts.
        """
        self.check_space(resumed, facts)
        history = history_up_to(resumed) if resumed else []
        for folder in (".", "checkpoints", "best", "final", "samples"):
            for draft in list((self.path / folder).glob(f".*{UNFINISHED}")):
                remove(draft)
        best_counts = False
        if resumed and self.holds(resumed):
            best_counts = self.go_back_to(resumed, facts)
        else:
            self.clear()
        write_history(self.path, history)
        # The one-time orders are left out, so that passing this file to --config can never destroy a run.
        one_time = {"overwrite": False, "resume_from": None, "allow_changed_songs": False}
        write_json(self.path / CONFIG_FILE, dataclasses.asdict(self.config) | one_time)
        info = {"format_version": FORMAT_VERSION, **facts.start, "derived": facts.derived}
        write_json(self.path / INFO_FILE, info | {"changed_songs": song_changes(resumed, facts)})
        return best_counts

    def clear(self) -> None:
        files = self.own_files()
        if not self.config.overwrite and self.has_adapter("best"):
            self.set_aside([])
            if self.holds_initial_adapter():  # the same command must find it again after a kill
                files = [file for file in files if file.parent.name != "best"]
        for path in checkpoints_in(self.path):
            remove_checkpoint(path)
        remove_files(self.path, files)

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
            with whole(aside / name) as draft:
                shutil.copytree(self.path / name, draft)
        for path in later_checkpoints:
            (aside / "checkpoints").mkdir(exist_ok=True)
            rename(path, aside / "checkpoints" / path.name)
        kept = [*adapters, *(path.name for path in later_checkpoints)]
        say(f"Kept {listing(kept)}, which this run would replace, in {aside}")

    def log(self, step: int, figures: dict[str, Any]) -> None:
        if launch().rank == 0:
            with (self.path / METRICS_FILE).open("a", encoding="utf-8", newline="\n") as file:
                file.write(json.dumps({"step": step, **figures}) + "\n")


def song_changes(resumed: Checkpoint | None, facts: RunFacts) -> list[dict[str, Any]]:
    """Each time that --allow-changed-songs let the run go on: the step and the songs."""
    if not resumed:
        return []
    earlier = resumed.record.get("changed_songs", [])
    changed = changed_songs(resumed, facts.identity)
    return [*earlier, {"step": resumed.step, "songs": changed}] if changed else earlier


# Saving while training goes on


class Save(NamedTuple):
    kind: str  # checkpoint, temporary, best or final
    step: int
    path: Path
    written: Future


class Saver:
    """Copies what is to be saved, and writes it in a thread. Its events and errors arrive in the training thread."""

    def __init__(
        self, folder: RunFolder, state: TrainingState, facts: RunFacts, resumed: Checkpoint | None, events: Events
    ) -> None:
        self.folder = folder
        self.state = state
        self.facts = facts
        self.events = events
        self.song_changes = song_changes(resumed, facts)
        self.writes = launch().rank == 0
        self.writer = ThreadPoolExecutor(1, "save")
        self.pending: deque[Save] = deque()
        self.saved_at = time.monotonic()
        self.has_ended = False
        # These two say what is on the disk, and so change only once a write has ended.
        self.last_checkpoint = resumed.path if resumed and folder.holds(resumed) else None
        self.best_step = folder.adapter_step("best") if self.writes and state.progress.best_step else 0

    def is_overdue(self) -> bool:
        return time.monotonic() - self.saved_at >= SAFETY_SECONDS

    def exported(self, weights: dict, step: int) -> AdapterWeights:
        return self.state.adapter.export(weights, self.facts.about | {"step": step})

    def save_adapter(self, name: str) -> None:
        """best/ or final/, with the averaged weights if the run keeps an average."""
        if not self.writes:
            return
        self.make_room()
        path = self.folder.path / name
        adapter = self.exported(self.state.adapter.average or self.state.adapter.trained, self.state.progress.step)

        def write() -> None:
            with whole(path) as draft:
                write_adapter(draft, adapter)

        self.submit(name, path, write)

    def save_checkpoint(self, temporary: bool = False, pruning: bool = True) -> None:
        step = self.state.progress.step
        path = self.folder.path / "checkpoints" / f"step_{step:06d}"
        if any(save.path == path for save in self.pending):
            self.wait()
        if not self.writes or (path == self.last_checkpoint and (temporary or not is_temporary(path))):
            return
        self.make_room()
        self.saved_at = time.monotonic()
        return_freed_pages()  # or the copy comes on top of what the passes left, and sets a CPU's peak
        checkpoint = self.state.snapshot(path)
        checkpoint.record |= {
            "identity": self.facts.identity,
            "settings": self.facts.settings,
            "total_steps": self.facts.total_steps,
            "changed_songs": self.song_changes,
        }

        def write() -> None:
            flush_to_disk(self.folder.path / METRICS_FILE)
            if (path / RECORD_FILE).exists():  # this step was saved for safety, and is now to last
                (path / TEMPORARY_MARK).unlink(missing_ok=True)
            else:
                adapters = {"": self.exported(checkpoint.group("weights"), step)}
                if average := checkpoint.group("average"):
                    adapters["ema"] = self.exported(average, step)
                write_checkpoint(checkpoint, adapters, temporary)
            if pruning:
                prune(self.folder.path, self.folder.config.keep_last, self.folder.config.keep_states)

        self.submit("temporary" if temporary else "checkpoint", path, write)

    def make_room(self) -> None:
        """Earlier steps' saves end first, which bounds the copies and sends each event while its files are there."""
        while self.pending and self.pending[0].step < self.state.progress.step:
            self.finish_oldest()

    def submit(self, kind: str, path: Path, write: Callable[[], None]) -> None:
        self.pending.append(Save(kind, self.state.progress.step, path, self.writer.submit(write)))

    def report_written(self) -> None:
        while self.pending and self.pending[0].written.done():
            self.finish_oldest()

    def wait(self) -> None:
        while self.pending:
            self.finish_oldest()

    def finish_oldest(self) -> None:
        error = self.pending[0].written.exception()
        save = self.pending.popleft()
        if isinstance(error, PermissionError) and save.kind == "best":  # on Windows, while the user listens to it
            warn(f"best/ could not be replaced at step {save.step} ({error}); close the program that has it open")
            return
        if error:
            raise error
        if save.kind == "best":
            self.best_step = save.step
        elif save.kind != "final":
            self.last_checkpoint = save.path
        if save.kind != "temporary":
            self.events.emit("save", save.step, kind=save.kind, path=str(save.path))

    def finish(self, is_complete: bool) -> Path:
        """Waits for the last writes, announces the end, and returns the adapter to load."""
        self.wait()
        path = self.folder.path / "final" if is_complete else self.last_checkpoint
        assert path is not None
        if not is_complete:
            self.announce_end("stopped", path)
        elif self.state.progress.has_stopped_improving(self.folder.config):
            self.announce_end("stopped_early", path)
        else:
            self.announce_end("finished", path)
        return path

    def announce_end(self, outcome: str, path: Path | None) -> None:
        if self.has_ended:
            return
        self.has_ended = True
        progress = self.state.progress
        values = {"path": path and str(path), "skipped": progress.skipped, "best_step": self.best_step}
        self.events.emit("end", progress.step, outcome=outcome, **values)

    def wait_despite_errors(self) -> None:
        while self.pending:
            step = self.pending[0].step
            try:
                self.finish_oldest()
            except (Exception, KeyboardInterrupt) as error:
                warn(f"while saving step {step}: {error!r}")

    def rescue(self, interrupted: bool) -> None:
        """Saves the last whole step. The error that ended the run is the one to raise, so later ones only warn."""
        self.wait_despite_errors()
        if self.state.progress.step and self.state.is_whole:
            try:
                # After a failure nothing is pruned, because these weights may be worse than the ones before.
                self.save_checkpoint(pruning=interrupted)
            except Exception as error:
                warn(f"step {self.state.progress.step} could not be saved: {error}")
            self.wait_despite_errors()
        with contextlib.suppress(Exception, KeyboardInterrupt):
            if interrupted:
                self.announce_end("stopped", self.last_checkpoint)
            else:
                self.announce_end("failed", None)

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """However the block ends, the last whole step is on the disk and no write is still going on."""
        with self.writer:
            try:
                yield
            except BaseException as error:
                self.rescue(interrupted=not isinstance(error, Exception))
                if not self.writes:
                    raise
                kept = (
                    f"The last checkpoint is {self.last_checkpoint}." if self.last_checkpoint else "Nothing was saved."
                )
                if isinstance(error, OSError):
                    advice = "check the disk's free space and permissions, then resume"
                    raise RunError(f"{error}; {advice}. {kept}") from error
                error.add_note(kept)
                raise
