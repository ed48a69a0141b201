"""What a run's folder holds: its losses, its validations, and the adapters that are on the disk."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ...checkpoint import ABOUT_KEY, AdapterWeights, checkpoints_in, find_adapter, is_temporary, read_history, step_of
from ...settings import CONFIG_FILE, INFO_FILE, InputError, inline, read_json
from ..adapters.reading import read_adapter
from ..tensor_file import TensorFile

TIME_BINS = 16  # fine enough to keep turbo's eight times apart, but for the two highest


class Draw(NamedTuple):
    step: int
    song: str
    t: float
    loss: float


class Score(NamedTuple):
    """The adapter's loss and the base model's, on the same draws."""

    loss: float
    base_loss: float

    @property
    def gain(self) -> float:
        return 1 - self.loss / self.base_loss


@dataclass(frozen=True)
class Validation:
    """Gains and their errors are shares of the base model's held-out loss."""

    step: int
    loss: float
    base_loss: float
    by_time: dict[float, Score]
    by_song: dict[str, Score]  # empty in older histories
    loss_error: float | None  # None in older histories
    hinted: "Validation | None" = None  # the same draws with the songs' hints, if they have any

    @classmethod
    def of(cls, line: dict[str, Any]) -> "Validation":
        by_time = {t: Score(loss, base_loss) for t, loss, base_loss in sorted(line.get("by_time", []))}
        by_song = {song: Score(loss, base_loss) for song, loss, base_loss in line.get("by_song", [])}
        step = line["step"]
        hinted = None
        if "hinted_val_loss" in line:
            hinted = cls(step, line["hinted_val_loss"], line["hinted_base_val_loss"], {}, {}, line["hinted_gain_error"])
        return cls(step, line["val_loss"], line["base_val_loss"], by_time, by_song, line.get("gain_error"), hinted)

    @property
    def gain(self) -> float:
        return Score(self.loss, self.base_loss).gain

    @property
    def gains_by_time(self) -> list[float]:
        return [(score.base_loss - score.loss) / self.base_loss for score in self.by_time.values()] or [self.gain]

    @property
    def error(self) -> float:
        """The gain's standard error. Older histories have only the spread between the times to go by."""
        if self.loss_error is None:
            return error_along_time(self.gains_by_time)
        return self.loss_error / self.base_loss


class Save(NamedTuple):
    step: int
    path: Path  # an adapter's folder


@dataclass
class History:
    folder: Path
    info: dict[str, Any]
    settings: dict[str, Any]
    steps: list[dict[str, Any]]
    validations: list[Validation]
    outcome: str | None = None  # only the run itself can tell: "training", or the outcome in its `end` event

    @classmethod
    def read(cls, folder: Path) -> "History":
        if not (folder / INFO_FILE).is_file():
            raise InputError(
                f"{inline(folder)} is not a run's folder (it has no {INFO_FILE}); name an earlier --output-dir"
            )
        info = read_json(folder / INFO_FILE)
        if lacking := {"base_model", "total_steps", "songs"} - info.keys():
            raise InputError(f"{folder / INFO_FILE} lacks {min(lacking)}; resume the run, which writes it again")
        lines = read_history(folder)
        steps = [line for line in lines if "loss" in line]
        validations = [Validation.of(line) for line in lines if "val_loss" in line]
        return cls(folder, info, read_json(folder / CONFIG_FILE), steps, validations)

    @property
    def step(self) -> int:
        return self.steps[-1]["step"] if self.steps else 0

    @property
    def is_finished(self) -> bool:
        final = save_in(self.folder / "final")
        return final is not None and final.step == self.step

    @property
    def split_is_trusted(self) -> bool:
        """False if the adapter may have learned held-out songs before this run. Older runs did not keep track."""
        return self.info.get("split_is_trusted", not self.settings.get("init_from"))

    @property
    def holds_songs_out(self) -> bool:
        """Even with --val-split it may not, if the adapter that it went on from had learned them all."""
        return any(song["held_out"] for song in self.info.get("songs", []))

    @property
    def hint_ratio(self) -> float:
        return self.settings.get("hint_ratio") or 0

    def draws(self) -> list[Draw]:
        return [Draw(line["step"], *draw) for line in self.steps for draw in line.get("draws", [])]

    def songs_by_loss(self) -> list[tuple[str, float]]:
        """Hardest first, over the last quarter of each song's draws."""
        losses = losses_by_song(without_time(self.draws()))
        means = {song: fmean(own[len(own) * 3 // 4 :]) for song, own in losses.items()}
        return [(song, means[song]) for song in sorted(means, key=lambda song: -means[song])]

    def validation_nearest(self, step: int) -> Validation | None:
        return min(self.validations, key=lambda validation: abs(validation.step - step), default=None)

    def saves(self) -> list[Save]:
        """One for each saved step, oldest first. Checkpoints that the next one replaces count only if all do."""
        checkpoints = checkpoints_in(self.folder)
        lasting = [path for path in checkpoints if not is_temporary(path)]
        saves = {}
        # Of several folders with the same step, the later one here has the name that a user knows best.
        for folder in [*lasting, self.folder / "best", self.folder / "final"]:
            save = save_in(folder)
            if save and save.step <= self.step:  # after going back to an earlier step, others may be ahead
                saves[save.step] = save
        if saves:
            return sorted(saves.values())
        return [save for save in map(save_in, checkpoints[-1:]) if save]

    def name_of(self, save: Save) -> str:
        return save.path.relative_to(self.folder).as_posix() + "/"

    def read_newest_adapter(self) -> AdapterWeights | None:
        candidates = [*checkpoints_in(self.folder)[-1:], self.folder / "best", self.folder / "final"]
        saves = [save for save in map(save_in, candidates) if save]
        return read_adapter(max(saves).path) if saves else None


def save_in(folder: Path) -> Save | None:
    """None if the folder holds no adapter, or no longer does. A checkpoint's average is what was validated."""
    path = folder / "ema" if (folder / "ema").is_dir() else folder
    try:
        metadata = TensorFile(find_adapter(path)).metadata
    except (InputError, OSError):
        return None
    if folder.parent.name == "checkpoints" and folder.name.startswith("step_"):
        return Save(step_of(folder), path)
    step = json.loads(metadata.get(ABOUT_KEY, "{}")).get("step")
    return Save(step, path) if step else None


def error_along_time(gains: list[float]) -> float:
    """The standard error of their mean. A gain really differs with the time, so only neighbours are compared."""
    if len(gains) < 2:
        return 0.0
    variance = fmean((later - earlier) ** 2 for earlier, later in pairwise(gains)) / 2
    return math.sqrt(variance / len(gains))


def time_bin(draw: Draw) -> int:
    return int(draw.t * TIME_BINS)


def by_time(draws: list[Draw]) -> dict[int, list[Draw]]:
    bins = defaultdict(list)
    for draw in draws:
        bins[time_bin(draw)].append(draw)
    return dict(sorted(bins.items()))


def losses_by_song(draws: list[Draw]) -> dict[str, list[float]]:
    losses = defaultdict(list)
    for draw in draws:
        losses[draw.song].append(draw.loss)
    return losses


def mean_loss(draws: list[Draw]) -> float:
    return fmean(draw.loss for draw in draws)


def without_time(draws: list[Draw]) -> list[Draw]:
    """Most of a loss's noise is the luck of its time. This moves each bin's mean to the mean of all."""
    if not draws:
        return []
    overall = mean_loss(draws)
    luck = {key: mean_loss(own) - overall for key, own in by_time(draws).items()}
    return [draw._replace(loss=draw.loss - luck[time_bin(draw)]) for draw in draws]


def without_song(draws: list[Draw]) -> list[Draw]:
    """The same for the luck of the song. A song that came only a few times has no mean to go by."""
    overall = mean_loss(draws)
    luck = {song: fmean(own) - overall for song, own in losses_by_song(draws).items() if len(own) >= 4}
    return [draw._replace(loss=draw.loss - luck.get(draw.song, 0)) for draw in draws]


def evened_out(draws: list[Draw]) -> list[Draw]:
    """The training loss as the verdict judges it and the report plots it."""
    return without_song(without_time(draws)) if draws else []


def history_in(folder: Path) -> History | None:
    """None for other trainers' runs. A damaged history of ours is no reason to refuse the adapter either."""
    try:
        return History.read(folder)
    except InputError:
        return None
