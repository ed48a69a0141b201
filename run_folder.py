"""What a run's folder keeps: its events and history, its checkpoints, and the save that it recommends.

docs/formats.md has the keys of each file.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import filelock

from .checkpoint import (
    ADAPTER_FILES,
    CHECKPOINT_FILES,
    FORMAT_VERSION,
    LOKR_FILE,
    LORA_CONFIG,
    LORA_FILE,
    RECORD_FILE,
    STATE_FILE,
    TEMPORARY_MARK,
    UNFINISHED,
    AdapterMetadata,
    AdapterWeights,
    BaseModelRecord,
    ChangedSongs,
    Checkpoint,
    CheckpointRecord,
    DamagedCheckpoint,
    LearnedRecord,
    RunRecord,
    SafetensorsFile,
    State,
    atomic_write,
    changed_songs,
    encode_with_digests,
    file_digest,
    flush_to_disk,
    read_checkpoint,
    read_metadata,
    remove,
    write_adapter,
    write_json,
    write_tensors,
    write_text,
)
from .runtime import (
    InputError,
    RunError,
    detail,
    format_size,
    listing,
    on_rank_zero,
    read_json,
    retry_if_locked,
    say,
    short_path,
    warn,
)
from .settings import CONFIG_FILE, INFO_FILE, OPTIONS, ResolvedConfig, Settings, TrainConfig, settings_of

LOCK_FILE = ".lock"
LONGEST_INNER_PATH = 70  # characters, of what a run writes inside its folder
METRICS_FILE = "metrics.jsonl"
# tools/ writes these four.
REPORT_FILE = "report.html"
LINE_FILE = "line.json"
EXPORT_FOLDER = "export"
EXPORTED_FILE = ".exported.json"  # the digests by which our files in export/ are told from the user's
# All that a run writes beside its checkpoints and its export. Whatever else is in its folder is the user's.
RUN_FILES = [
    *(CONFIG_FILE, INFO_FILE, METRICS_FILE, REPORT_FILE, LINE_FILE),
    *("samples/base_*.wav", "samples/step_*.wav", "tensorboard/*.acestep_lora"),
    *(f"{folder}/{name}" for folder in ("best", "final") for name in ADAPTER_FILES),
]


# The lines of metrics.jsonl, and the events that listeners get. docs/vendoring.md explains each key.


class StepLine(TypedDict):
    step: int
    epoch: int
    loss: float
    lr: float
    grad_norm: float
    draws: list[list[Any]]  # [song, timestep, loss]
    seconds: float
    preserve_loss: NotRequired[float]


class ValidationMetrics(TypedDict):
    val_loss: float
    base_val_loss: float
    by_time: list[list[Any]]  # [timestep, loss, base loss]
    by_song: list[list[Any]]  # [song, loss, base loss]
    gain_error: float


class ValidationLine(ValidationMetrics):
    step: int
    held_out: bool
    hinted_val_loss: NotRequired[float]
    hinted_base_val_loss: NotRequired[float]
    hinted_gain_error: NotRequired[float]


class SongSummary(TypedDict):
    name: str
    title: str
    frames: int
    caption: str
    held_out: bool


class RunSummary(TypedDict):
    base_model: BaseModelRecord
    total_steps: int
    adapted_layers: int
    parameters: int
    songs_an_update: int
    updates_an_epoch: int
    trigger: str | None
    triggers: list[str]
    songs: list[SongSummary]
    split_is_trusted: bool


class RunInfo(RunSummary):
    """The content of run_info.json when a run starts."""

    derived: Settings  # the settings that were left open, with the values that they got
    changed_songs: list[ChangedSongs]
    learned: LearnedRecord


class StartEvent(RunSummary):
    event: Literal["start"]
    step: int
    epochs_done: float
    settings: Settings


class StepEvent(StepLine):
    event: Literal["step"]


class ValidationEvent(ValidationLine):
    event: Literal["validation"]


class SaveEvent(TypedDict):
    event: Literal["save"]
    step: int
    kind: Literal["best", "final", "checkpoint"]
    path: str


class EpochEvent(TypedDict):
    event: Literal["epoch"]
    step: int
    epoch: int
    loss: float | None


Outcome = Literal["finished", "stopped_early", "stopped", "failed"]


class EndEvent(TypedDict):
    event: Literal["end"]
    step: int
    outcome: Outcome
    path: str | None
    problem: str | None
    skipped: int
    best_step: int


Event = StartEvent | StepEvent | ValidationEvent | SaveEvent | EpochEvent | EndEvent
Listener = Callable[[Event], object]


# Writing the folder


@contextlib.contextmanager
def disk_errors_explained() -> Iterator[None]:
    """Turn a failure to write the run's own files into a RunError with its remedy."""
    try:
        yield
    except PermissionError as error:  # its message has the remedy
        raise RunError(str(error)) from error
    except OSError as error:
        raise RunError(f"{error}; check the disk's free space, then resume") from error


class RunFolder:
    """The writer of a run's folder. Only rank 0 uses it, under the lock, and nothing changes before `begin`."""

    def __init__(self, config: ResolvedConfig, updates_export: bool) -> None:
        """updates_export: whether this run's listeners will replace export/ and report.html, as those of tools/ do."""
        self.config = config
        self.updates_export = updates_export
        self.path = Path(config.output_dir)
        self.last_checkpoint: Path | None = None
        self.validations: list[dict[str, Any]] = []
        self.unlogged = ""
        self.whole_log_bytes: int | None = None  # where a write began that has not succeeded yet

    def begin(self, resumed: Checkpoint | None, record: RunRecord, info: RunInfo, asked_device: str) -> bool:
        """Make the folder hold this run alone, up to its starting point. Return whether best/ still counts.

        asked_device: what run_config.json records, so that `auto` chooses again on another machine.
        """
        self.last_checkpoint = path_inside(self.path, resumed)
        resumes_here = self.last_checkpoint is not None
        self.check_space(resumed.step if resumed else 0, info)
        rewritten = [self.path / name for name in (METRICS_FILE, CONFIG_FILE, INFO_FILE)]
        old_export = exported_files(self.path) if self.config.overwrite and not resumes_here else []
        check_not_locked(rewritten if resumes_here else run_files(self.path) + old_export)
        for leftover in [*self.path.glob(f"*{UNFINISHED}"), *self.path.glob(f"*/*{UNFINISHED}")]:
            with contextlib.suppress(PermissionError):
                remove(leftover)

        origin = run_dir_for_checkpoint(resumed.path) if resumed and not resumes_here else self.path
        history = history_up_to(origin, resumed) if resumed else []
        best_counts = resumed is not None and is_best_comparable(origin, resumed, record)
        report = self.path / REPORT_FILE
        if resumed and resumes_here:
            outdated = saves_after(self.path, resumed.step)
            outdated += [] if best_counts else [self.path / "best"]
            outdated += [] if self.updates_export else [report, *exported_files(self.path)]
            self.set_aside(outdated)
        else:
            self.set_aside([] if self.config.overwrite else [self.path / "best"])
            # An export that was not overwritten is all that is left of its run, and now counts as the user's.
            remove_files(self.path, [*old_export, self.path / EXPORTED_FILE])
            # A browser may be showing the report, so it stays for the moment until it is replaced.
            remove_files(
                self.path, [file for file in run_files(self.path) if file != report or not self.updates_export]
            )
            if best_counts and saved_step(origin / "best"):
                with atomic_write(self.path / "best") as temporary:
                    shutil.copytree(origin / "best", temporary, copy_function=shutil.copyfile)
                    temporary.chmod(0o755)  # the origin may be read-only
        self.validations = [line for line in history if "val_loss" in line]
        write_text(self.path / METRICS_FILE, "".join(json.dumps(line) + "\n" for line in history))
        # The one-time orders are left out, so that passing this file to --config can never destroy a run.
        one_time = {"overwrite": False, "resume_from": None, "allow_changed_songs": False}
        write_json(self.path / CONFIG_FILE, settings_of(self.config, OPTIONS) | one_time | {"device": asked_device})
        write_json(self.path / INFO_FILE, {"format_version": FORMAT_VERSION, **info})
        return best_counts

    def check_space(self, step: int, info: RunInfo) -> None:
        """Raise if the disk has no room for the run. A checkpoint is written before an older one is pruned."""
        config = self.config
        intervals = filter(None, [info["updates_an_epoch"] * (config.save_every or 0), config.save_every_steps])
        to_come = 1 + sum((info["total_steps"] - step) // interval for interval in intervals)
        weights_bytes = info["parameters"] * (8 if config.ema_decay else 4)
        state_bytes = weights_bytes + info["parameters"] * config.optimizer_bytes
        states_held = len(list(self.path.glob(f"checkpoints/*/{STATE_FILE}")))
        needed = weights_bytes * (min(to_come, (config.keep_last or to_come) + 1) + 4)  # best/, final/ and export/
        needed += state_bytes * min(to_come, max(1, config.keep_states + 1 - states_held))
        free = shutil.disk_usage(self.path).free
        if needed > free:
            raise InputError(
                f"{self.path} has room for {format_size(free)}, but up to {to_come} checkpoints need "
                f"{format_size(needed)}; "
                "free some disk space, lower --keep-last or --keep-states, or raise --save-every"
            )
        detail(f"Disk: up to {format_size(needed)} for {to_come} checkpoints")

    def set_aside(self, paths: list[Path]) -> None:
        """Move saves that this run would wrongly replace to superseded/, with the history that they belong to."""
        paths = [path for path in paths if path.exists()]
        if not paths:
            return
        check_not_locked(paths)
        aside = self.path / "superseded" / "1"
        while aside.exists():
            aside = aside.with_name(str(int(aside.name) + 1))
        write_text(aside / METRICS_FILE, "".join(json.dumps(line) + "\n" for line in read_history(self.path)))
        for path in paths:
            target = aside / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)  # checkpoints/ may be a link to another disk
            remove_empty_parents(self.path, path)
        say(f"Kept {listing(path.name for path in paths)}, which this run would replace, in {short_path(aside)}")

    def check_place(self) -> None:
        if not self.path.is_dir():
            raise RunError(f"{self.path} was renamed, moved or deleted during the run; resume it where it is now")

    def log(self, line: StepLine | ValidationLine) -> None:
        """Append a line to metrics.jsonl. If that fails, the line goes with the next one, and the run goes on."""
        self.check_place()
        if "val_loss" in line:
            self.validations.append(dict(line))
        self.unlogged += json.dumps(line) + "\n"
        with contextlib.suppress(OSError):
            self.append_to_log()

    def append_to_log(self) -> None:
        with (self.path / METRICS_FILE).open("ab") as file:
            if self.whole_log_bytes is not None and self.whole_log_bytes < file.tell():
                file.truncate(self.whole_log_bytes)  # a full disk has left half a line
            else:
                self.whole_log_bytes = file.tell()
            file.write(self.unlogged.encode())
        self.unlogged = ""
        self.whole_log_bytes = None

    @disk_errors_explained()
    def save_adapter(self, name: str, adapter: AdapterWeights) -> Path:
        self.check_place()
        with atomic_write(self.path / name) as temporary:
            write_adapter(temporary, adapter)
        return self.path / name

    @disk_errors_explained()
    def save_checkpoint(
        self, state: State, record: RunRecord, adapters: Iterable[tuple[str, AdapterWeights]], temporary: bool
    ) -> bool:
        """Write the checkpoint of this step, and return whether that made a new permanent one.

        adapters: each with the name of its folder inside the checkpoint.
        """
        self.check_place()
        try:
            retry_if_locked(self.append_to_log)
            retry_if_locked(flush_to_disk, self.path / METRICS_FILE)
        except OSError as error:
            warn(f"{METRICS_FILE} is behind, and the next save tries again: {error}")
        path = self.path / "checkpoints" / f"step_{state.progress.step:06d}"
        content = CheckpointRecord(**state.record(), **record)
        is_new = path != self.last_checkpoint or is_temporary(path)
        if path != self.last_checkpoint:
            tensors = state.tensors()
            if not all(tensor.isfinite().all() for tensor in tensors.values()):
                raise RunError("the weights or the optimizer hold NaN or infinity and were not saved; lower --lr")
            with atomic_write(path) as staging:
                for subfolder, adapter in adapters:
                    write_adapter(staging / subfolder, adapter)
                write_tensors(staging / STATE_FILE, tensors, {"format": "pt"})
                (staging / RECORD_FILE).write_bytes(encode_with_digests(content, staging))
                if temporary:
                    (staging / TEMPORARY_MARK).touch()
        elif read_json(path / RECORD_FILE)["progress"] != content["progress"]:  # its validation has come since
            with atomic_write(path / RECORD_FILE) as staging:
                staging.write_bytes(encode_with_digests(content, path))
        if not temporary:
            remove(path / TEMPORARY_MARK)
        self.last_checkpoint = path
        return is_new and not temporary

    def prune(self) -> None:
        """Delete what --keep-last and --keep-states do not keep, and every temporary checkpoint but the newest."""
        kept = 0
        for path in reversed(checkpoints_in(self.path)):
            if not checkpoint_files(path):  # it was pruned while another program held its folder
                with contextlib.suppress(OSError):
                    path.rmdir()
                continue
            kept += not is_temporary(path)
            try:
                is_replaced = is_temporary(path) and path != self.last_checkpoint
                if is_replaced or kept > (self.config.keep_last or kept):
                    remove_files(self.path, checkpoint_files(path))
                elif kept > self.config.keep_states:
                    remove_files(self.path, existing_files(path, [RECORD_FILE, STATE_FILE]))
            except OSError as error:
                warn(f"could not prune {path}, and the next save tries again: {error}")


def run_files(run: Path) -> list[Path]:
    """Return the files that a run has written in this folder. Whatever else is there belongs to the user."""
    files = [file for pattern in RUN_FILES for file in run.glob(pattern)]
    return files + [file for checkpoint in checkpoints_in(run) for file in checkpoint_files(checkpoint)]


def exported_files(run: Path) -> list[Path]:
    """Return the files in export/ that are still as they were exported. All others there are the user's."""
    return [file for file in sorted((run / EXPORT_FOLDER).rglob("*")) if is_exported(run, file)]


def is_exported(run: Path, file: Path) -> bool:
    try:
        digests = read_json(run / EXPORTED_FILE).get(file.relative_to(run).as_posix())
    except InputError:
        return False
    # While a file is being replaced, it has two digests with a space between them.
    return isinstance(digests, str) and file.is_file() and file_digest(file) in digests.split()


def path_inside(run: Path, checkpoint: Checkpoint | None) -> Path | None:
    """Return a checkpoint's path in this run's folder, however it was named, or None if it is another run's."""
    same = (path for path in checkpoints_in(run) if checkpoint and path.samefile(checkpoint.path))
    return next(same, None)


# Where a run starts from


@dataclass(frozen=True)
class Origin:
    """What a run starts from: a checkpoint, the adapter of --init-from, or nothing."""

    checkpoint: Checkpoint | None = None
    adapter: AdapterWeights | None = None
    run_dir: Path | None = None  # of the run that saved it
    base_model: BaseModelRecord | None = None
    learned: LearnedRecord | None = None  # None if that is not known
    settings: Settings = field(default_factory=dict)  # those of the resumed run
    fixed_settings: Settings = field(default_factory=dict)  # those that the adapter of --init-from dictates

    @property
    def model(self) -> str | None:
        """Return its base model as --model would name it. An adapter holds no path, but its run's folder may."""
        name = self.base_model and self.base_model.get("name")
        if name and self.run_dir and (self.run_dir / CONFIG_FILE).is_file():
            used = Path(str(read_json(self.run_dir / CONFIG_FILE).get("model")))
            if used.is_absolute() and used.exists():
                return str(used)
        return Path(name).name if name else None


def find_origin(config: TrainConfig, read_initial_adapter: Callable[[Path], AdapterWeights]) -> Origin:
    """Read what the run starts from. A resumed run does not need the adapter of --init-from, which may be gone."""
    if resumed := on_rank_zero(lambda: checkpoint_to_resume(config)):
        identity = resumed.record["identity"]
        return Origin(
            checkpoint=resumed,
            run_dir=run_dir_for_checkpoint(resumed.path),
            base_model=identity["base_model"],
            learned=identity.get("learned"),
            settings=resumed.record["settings"],
            fixed_settings=identity["shape"] if config.init_from else {},
        )
    if not config.init_from:
        return Origin()
    file = find_adapter(Path(config.init_from))
    origin = origin_of_adapter(file, read_initial_adapter)
    save = file.parent if file.name in ADAPTER_FILES else file
    say(f"Starting from {short_path(save)}, in its shape and with its targets")
    return origin


def origin_of_adapter(path: Path, read_initial_adapter: Callable[[Path], AdapterWeights]) -> Origin:
    file = find_adapter(path)
    adapter = read_initial_adapter(file)
    run_dir = run_dir_for_adapter(file)
    return Origin(
        adapter=adapter,
        run_dir=run_dir,
        base_model=adapter.about.get("base_model"),
        learned=learned_record(adapter, run_dir),
        fixed_settings=adapter.shape,
    )


def checkpoint_to_resume(config: TrainConfig) -> Checkpoint | None:
    """Return the checkpoint of --resume-from, or None for a new run. Raise if starting would replace a run unasked."""
    run = Path(config.output_dir)
    wanted = config.resume_from
    if wanted == "latest" and checkpoints_in(run):
        return latest_valid_checkpoint(run)
    resumed = None
    if wanted and wanted != "latest":
        if not Path(wanted).is_dir():
            raise InputError(f"--resume-from {wanted} is not a folder; name a checkpoint, or `latest`")
        is_a_run = bool(checkpoints_in(Path(wanted)))
        resumed = latest_valid_checkpoint(Path(wanted)) if is_a_run else read_checkpoint(Path(wanted))
        if path_inside(run, resumed):
            return resumed
    if wanted == "latest" and not saved_step(run / "final"):
        say(f"{short_path(run)} has no checkpoint yet; starting afresh")
    elif run_files(run) and not config.overwrite:
        resume = "" if wanted == "latest" else "give --resume-from latest to go on with it, "
        raise InputError(f"{run} already holds a run; {resume}add --overwrite, or choose another --output-dir")
    first = config.init_from
    if first and not resumed and run_dir_for_adapter(find_adapter(Path(first))) == run.resolve():
        raise InputError(f"a new run here would replace {first}, which --init-from names; choose another folder")
    return resumed


# Which save to use


def find_adapter(path: Path) -> Path:
    """Return the file of weights that a user means by a file, an adapter's folder or a run's folder."""
    if path.name == LORA_CONFIG and path.is_file():
        path = path.parent
    if path.is_file():
        return path
    if (path / INFO_FILE).is_file():
        run, path = path, recommended_save(path, read_history(path))
        if read_json(run / INFO_FILE).get("outcome") == "failed":
            remedy = f"resume it, or name a save's own folder, such as {path}"
            raise InputError(f"the run in {run} failed, so no save is recommended; {remedy}")
    for folder in (path, path / "adapter", path / "final", path / "final" / "adapter"):  # as other trainers have them
        for patterns in ([LORA_FILE, LOKR_FILE], ["adapter_model.bin"], ["[!.]*.safetensors"]):
            found = sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
            if len(found) > 1:
                raise InputError(f"{folder} holds {listing(file.name for file in found)}; name the file that you mean")
            if found:
                return found[0]
    raise InputError(f"{path} is not an adapter; name a .safetensors file, or the folder that holds one")


def recommended_save(run: Path, history: list[dict[str, Any]]) -> Path:
    """Return best/, or final/ if that is the best or nothing was measured. Raise if no save can be recommended."""
    steps = {name: step for name in ("final", "best") if (step := saved_step(run / name))}
    if not steps:
        saves = checkpoints_in(run)
        remedy = f"resume it, or name one of its saves, such as {saves[-1]}" if saves else "resume it"
        raise InputError(f"{run} has no final/ or best/, because its run has not finished; {remedy}")
    measured = {name: one for name in steps if (one := measurement_of(read_save_metadata(run / name), history))}
    if "best" in steps and "best" not in measured:  # a release saved it, and its line is lost
        return run / ("final" if steps["best"] == steps.get("final") else "best")
    name = min(measured, key=lambda name: relative_loss(measured[name]), default="final")
    if measured and is_harmful(measured[name]):
        raise InputError(
            f"every save of {run} is worse than the base model; train again with a lower --lr. "
            f"To use one all the same, name its own folder, such as {run / name}"
        )
    return run / name


def measurement_of(metadata: AdapterMetadata, history: list[dict[str, Any]]) -> Mapping[str, Any] | None:
    """Return a save's own validation. The releases stored none in a save, so theirs go by the line of their step."""
    if "validation" in metadata:
        return metadata["validation"]
    lines = (line for line in history if "val_loss" in line and line["step"] == metadata.get("step"))
    return next(lines, None)


def ranked_loss(measurement: Mapping[str, Any], key: str = "val_loss") -> float:
    """Return the loss by which saves are ranked: those without hints and with, weighted as they are in training."""
    weight = measurement.get("hinted_weight", 0)
    return (1 - weight) * measurement[key] + weight * measurement.get(f"hinted_{key}", 0)


def relative_loss(measurement: Mapping[str, Any]) -> float:
    """Return the ranked loss as a share of the base model's, which compares even if the songs have changed."""
    return ranked_loss(measurement) / ranked_loss(measurement, "base_val_loss")


def is_harmful(validation: Mapping[str, Any]) -> bool:
    """Return whether the adapter is clearly worse than the base model, both without hints and with them."""
    verdicts = []
    for mode in ("", "hinted_") if "hinted_val_loss" in validation else ("",):
        base_loss = validation[f"{mode}base_val_loss"]
        # Two standard errors. A tiny change has a tiny error and a blow-up a huge one, so the margin has limits.
        margin = min(max(2 * validation.get(f"{mode}gain_error", 0), 0.0005 * base_loss), 0.05 * base_loss)
        verdicts.append(validation[f"{mode}val_loss"] > base_loss + margin)
    return all(verdicts)


def read_save_metadata(folder: Path) -> AdapterMetadata:
    """Return what the adapter in a save's folder records, which is nothing if there is none."""
    try:
        return read_metadata(SafetensorsFile(find_adapter(folder)))
    except ValueError:
        return {}


def saved_step(folder: Path) -> int:
    """Return the step of the adapter in a save's folder, or 0 if there is none."""
    return read_save_metadata(folder).get("step", 0)


def run_dir_for_adapter(adapter_file: Path) -> Path | None:
    """Return the folder of the run that saved this adapter, if the adapter still lies where the run put it."""
    file = adapter_file.resolve()
    for folder in (parent for parent in file.parents[1:4] if (parent / INFO_FILE).is_file()):
        if file.relative_to(folder).parts[0] in ("best", "final", "checkpoints") or is_exported(folder, file):
            return folder
    return None


def run_dir_for_checkpoint(checkpoint: Path) -> Path:
    """Return the folder of a checkpoint's run. Its path may have `..` or a link, and checkpoints/ may be a link."""
    as_named = Path(os.path.abspath(checkpoint)).parent.parent
    return as_named if (as_named / INFO_FILE).exists() else checkpoint.resolve().parent.parent


def learned_record(adapter: AdapterWeights, run: Path | None) -> LearnedRecord | None:
    """Return the record of an adapter's songs, from its run's folder. Older adapters hold it themselves."""
    return adapter.about.get("learned") or (read_json(run / INFO_FILE).get("learned") if run else None)


# The history


def read_history(run: Path) -> list[dict[str, Any]]:
    """Return the lines of metrics.jsonl, leaving out one that a kill cut short."""
    if not (run / METRICS_FILE).exists():
        return []
    history = []
    for line in retry_if_locked((run / METRICS_FILE).read_bytes).splitlines():
        with contextlib.suppress(ValueError):
            entry = json.loads(line)
            if isinstance(entry, dict) and isinstance(entry.get("step"), int):
                history.append(entry)
    return history


def history_up_to(run: Path, resumed: Checkpoint) -> list[dict[str, Any]]:
    """Return the lines that a run had written when it saved this checkpoint."""
    validated_step = resumed.record["progress"]["validated_step"]
    return [
        line for line in read_history(run) if line["step"] <= (validated_step if "val_loss" in line else resumed.step)
    ]


def saves_after(run: Path, step: int) -> list[Path]:
    """Return the saves and previews that a run made after this step."""
    final = [run / "final"] if saved_step(run / "final") > step else []
    numbered = [*run.glob("samples/step_[0-9]*_*.wav"), *checkpoints_in(run)]
    return final + [path for path in numbered if step_of(path) > step]


def is_best_comparable(run: Path, resumed: Checkpoint, record: RunRecord) -> bool:
    """Return whether best/ can still be compared with new validations after a resume.

    It can if best/ holds the checkpoint's best, and validation has the same songs, noise and timesteps.
    """
    best_step = saved_step(run / "best")
    songs = changed_songs(resumed.record["identity"], record["identity"])
    settings = [name for name, old in resumed.record["settings"].items() if record["settings"].get(name, old) != old]
    is_newest = all(step_of(path) <= resumed.step for path in checkpoints_in(run))
    if best_step >= resumed.step and is_newest and not songs and not settings:
        return True  # after a kill best/ may be ahead of the checkpoint, and the same run is about to get there again
    held_out = record["identity"]["held_out"]
    has_other_songs = any(name in held_out or not held_out for name in songs)
    has_other_draws = any(name in settings for name in ("chunk_duration", "timestep_mode", "shift"))
    has_other_ranking = "hint_ratio" in settings and record["ranks_with_hints"]
    is_its_best = best_step == resumed.record["progress"]["best_step"]
    return is_its_best and not (has_other_songs or has_other_draws or has_other_ranking)


# The lock


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make this process the folder's only writer. A new folder into which nothing was written is removed again."""
    is_new = not folder.exists()
    probe = folder / str(os.getpid()).rjust(LONGEST_INNER_PATH, "_")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe.mkdir(exist_ok=True)
        remove(probe)
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}); choose another, with a short path") from error
    try:
        lock = filelock.FileLock(folder / LOCK_FILE).acquire(timeout=1)  # a scanner may hold this file too
    except filelock.Timeout as error:
        # On a drive without the system's locks, the file itself is the lock, and it outlives a kill.
        remedy = f"stop it or choose another folder. If none is running, delete {folder / LOCK_FILE}"
        raise InputError(f"another run is using {folder}; {remedy}") from error
    except (OSError, NotImplementedError) as error:
        raise InputError(f"{folder} cannot be locked ({error}); choose one on a local disk") from error
    try:
        with lock:
            yield
    finally:
        with contextlib.suppress(OSError):
            if is_new and set(os.listdir(folder)) <= {LOCK_FILE}:
                shutil.rmtree(folder)


# Finding and deleting checkpoints


def step_of(path: Path) -> int:
    """Return the step in the name of a checkpoint or a preview."""
    return int(path.name.split("_")[1])


def checkpoints_in(run: Path) -> list[Path]:
    """Return the folders of a run's checkpoints, oldest first."""
    return sorted(
        (path for path in run.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name)), key=step_of
    )


def is_temporary(checkpoint: Path) -> bool:
    return (checkpoint / TEMPORARY_MARK).exists()


def latest_valid_checkpoint(run: Path) -> Checkpoint:
    """Read the newest checkpoint that is not damaged."""
    for path in reversed(checkpoints_in(run)):
        try:
            return read_checkpoint(path)
        except DamagedCheckpoint as error:
            warn(f"passing over a checkpoint: {error}")
    raise InputError(f"no checkpoint in {run} can be resumed; start a new run from one of them with --init-from")


def existing_files(checkpoint: Path, names: list[str]) -> list[Path]:
    """Return the named files that exist in a checkpoint. A symlinked one gives none, since another run owns them."""
    return [] if checkpoint.is_symlink() else [checkpoint / name for name in names if (checkpoint / name).exists()]


def checkpoint_files(checkpoint: Path) -> list[Path]:
    """Return a checkpoint's files in the order for deleting them.

    The record goes first and the temporary mark last, so what a kill leaves is neither resumed nor kept for good.
    """
    return [checkpoint] if checkpoint.is_symlink() else existing_files(checkpoint, [*CHECKPOINT_FILES, TEMPORARY_MARK])


def remove_files(folder: Path, files: list[Path]) -> None:
    """Remove the files, and the folders that this empties. Whatever else the user keeps in them stays."""
    for file in files:
        # Google Drive counts deleted files against the quota, so the largest is emptied, unless it has another name.
        if file.name == STATE_FILE and file.is_file() and not file.is_symlink() and file.stat().st_nlink == 1:
            retry_if_locked(file.write_bytes, b"")
        remove(file)
        remove_empty_parents(folder, file)


def remove_empty_parents(folder: Path, file: Path) -> None:
    for parent in file.relative_to(folder).parents[:-1]:
        with contextlib.suppress(OSError):
            (folder / parent).rmdir()


def check_not_locked(paths: list[Path]) -> None:
    """Raise if another program keeps one of these files open, so that no change fails halfway."""
    for path in paths if os.name == "nt" else []:
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            retry_if_locked(file.open, "r+b").close()
            retry_if_locked(os.replace, file, file)
