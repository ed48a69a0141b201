"""What a run's folder holds: its losses, its validations, its saves, and how it ended."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from ..checkpoint import write_json
from ..run_folder import is_harmful, measurement_of, read_history, read_save_metadata, recommended_save, saved_step
from ..runtime import InputError, inline, read_json
from ..settings import CONFIG_FILE, INFO_FILE

TIME_BINS = 16  # fine enough to keep turbo's eight times apart, but for the two highest
LEAST_GAIN = 0.0005  # the noise of a paired gain shrinks with the change, so it would call any tiny gain clear


class Draw(NamedTuple):
    step: int
    song: str
    t: float
    loss: float


class Score(NamedTuple):
    """The adapter's loss and the base model's, on the same draws."""

    loss: float
    base_loss: float
    error: float = 0.0  # the standard error of their difference, where it was recorded

    @classmethod
    def of(cls, line: Mapping[str, Any], mode: str = "") -> "Score":
        return cls(line[f"{mode}val_loss"], line[f"{mode}base_val_loss"], line.get(f"{mode}gain_error", 0.0))

    @property
    def gain(self) -> float:
        return 1 - self.loss / self.base_loss

    @property
    def noise(self) -> float:
        return 2 * self.error / self.base_loss

    @property
    def helps(self) -> bool:
        return self.gain > max(self.noise, LEAST_GAIN)

    @property
    def harms(self) -> bool:
        return is_harmful({"val_loss": self.loss, "base_val_loss": self.base_loss, "gain_error": self.error})


class Validation(NamedTuple):
    step: int
    plain: Score
    hinted: Score | None  # the same draws with the songs' hints, if they have any
    by_time: dict[float, Score]
    by_song: dict[str, Score]
    is_held_out: bool  # else it was measured on learned songs
    is_harmful: bool

    @classmethod
    def of(cls, line: Mapping[str, Any]) -> "Validation":
        return cls(
            step=line["step"],
            plain=Score.of(line),
            hinted=Score.of(line, "hinted_") if "hinted_val_loss" in line else None,
            by_time={t: Score(*losses) for t, *losses in sorted(line.get("by_time", []))},
            by_song={song: Score(*losses) for song, *losses in line.get("by_song", [])},
            is_held_out=line.get("held_out", True),
            is_harmful=is_harmful(line),
        )


class Save(NamedTuple):
    step: int
    name: str  # its folder, from the run's

    def __str__(self) -> str:
        return f"{self.name}/ (step {self.step})"


@dataclass
class History:
    folder: Path
    info: dict[str, Any]
    settings: dict[str, Any]
    lines: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: Path) -> "History":
        if not (folder / INFO_FILE).is_file():
            raise InputError(
                f"{inline(folder)} is not a run's folder (it has no {INFO_FILE}); name an earlier --output-dir"
            )
        info = read_json(folder / INFO_FILE)
        if lacking := {"base_model", "total_steps", "songs"} - info.keys():
            raise InputError(f"{folder / INFO_FILE} lacks {min(lacking)}; resume the run, which writes it again")
        return cls(folder, info, read_json(folder / CONFIG_FILE), read_history(folder))

    @cached_property
    def steps(self) -> list[dict[str, Any]]:
        return [line for line in self.lines if "loss" in line]

    @cached_property
    def validations(self) -> dict[int, Validation]:
        return {line["step"]: Validation.of(line) for line in self.lines if "val_loss" in line}

    @property
    def step(self) -> int:
        return self.steps[-1]["step"] if self.steps else 0

    @cached_property
    def outcome(self) -> str | None:
        """That of the `end` event. None while the run goes on, and after a kill. Older runs go by their final/."""
        has_final = self.step and saved_step(self.folder / "final") == self.step
        return self.info.get("outcome", "finished" if has_final else None)

    @property
    def is_finished(self) -> bool:
        return self.outcome in ("finished", "stopped_early")

    @property
    def split_is_trusted(self) -> bool:
        """False if the adapter may have learned held-out songs before this run. Older runs did not keep track."""
        return self.info.get("split_is_trusted", not self.settings.get("init_from"))

    @cached_property
    def recommended(self) -> Save | None:
        if self.outcome == "failed":
            return None
        try:
            path = recommended_save(self.folder, self.lines)
        except InputError:
            return None
        return Save(saved_step(path), path.name)

    def validation_of(self, save: str) -> Validation | None:
        """Return the measurement of exactly the weights in this folder of the run, or None if they have none."""
        metadata = read_save_metadata(self.folder / save)
        if "validation" not in metadata and (self.folder / save / "ema").is_dir():
            return None  # a release's checkpoint, whose step has the line of its average
        measurement = measurement_of(metadata, self.lines)
        return Validation.of({**measurement, "step": metadata["step"]}) if measurement else None

    @cached_property
    def last_validation(self) -> Validation | None:
        """Return the newest measurement. That of final/ counts even if its line is lost."""
        known = filter(None, [self.validation_of("final"), *self.validations.values()])
        return max(known, key=lambda validation: validation.step, default=None)

    @cached_property
    def draws(self) -> list[Draw]:
        """Evened out for their timesteps, whose luck is most of a loss's noise."""
        draws = [Draw(line["step"], *draw) for line in self.steps for draw in line.get("draws", [])]
        return evened_out([draw for draw in draws if math.isfinite(draw.loss)], lambda draw: int(draw.t * TIME_BINS))


def losses_by(draws: list[Draw], group_of: Callable[[Draw], Any]) -> dict[Any, list[float]]:
    losses = defaultdict(list)
    for draw in draws:
        losses[group_of(draw)].append(draw.loss)
    return losses


def evened_out(draws: list[Draw], group_of: Callable[[Draw], Any]) -> list[Draw]:
    """Moves each group's median to the median of all."""
    overall = median(draw.loss for draw in draws) if draws else 0
    luck = {group: median(losses) - overall for group, losses in losses_by(draws, group_of).items()}
    return [draw._replace(loss=draw.loss - luck[group_of(draw)]) for draw in draws]


def history_in(folder: Path | None) -> History | None:
    """None for other trainers' runs. A damaged history of ours is no reason to refuse the adapter either."""
    try:
        return History.read(folder) if folder else None
    except InputError:
        return None


def add_to_info(folder: Path, **facts: object) -> None:
    """A run writes run_info.json anew when it starts or resumes, so these never outlive their run."""
    write_json(folder / INFO_FILE, read_json(folder / INFO_FILE) | facts)
