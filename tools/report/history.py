"""What a run's folder says: where the run stands, what its curves mean, and which songs are hard."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, variance
from typing import Any, NamedTuple

from ...checkpoint import ADAPTER_FILES, AdapterWeights, read_adapter
from ...console import InputError
from ...files import read_json
from ...run_folder import CONFIG_FILE, INFO_FILE, checkpoints_in, read_history

LEAST_GAIN = 0.002  # of the base model's held-out loss; less counts as none
NOTABLE_SHARE = 0.05  # of the best gain
FEWEST_DRAWS = 40
TIME_BINS = 16  # fine enough to keep turbo's eight times apart, but for the two highest


class Draw(NamedTuple):
    song: str
    t: float
    loss: float


@dataclass
class History:
    folder: Path
    info: dict[str, Any]
    settings: dict[str, Any]
    steps: list[dict[str, Any]]
    validations: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: Path) -> "History":
        if not (folder / INFO_FILE).is_file():
            raise InputError(f"{folder} is not a run's folder (it has no {INFO_FILE}); name an earlier --output-dir")
        lines, info = read_history(folder), read_json(folder / INFO_FILE)
        if lacking := {"base_model", "total_steps", "songs"} - info.keys():
            raise InputError(f"{folder / INFO_FILE} lacks {min(lacking)}; resume the run, which writes it again")
        steps, validations = ([line for line in lines if key in line] for key in ("loss", "val_loss"))
        return cls(folder, info, read_json(folder / CONFIG_FILE), steps, validations)

    @property
    def step(self) -> int:
        return self.steps[-1]["step"] if self.steps else 0

    def draws(self, start: float = 0.0, end: float = 1.0) -> list[Draw]:
        """Those of a part of the run, given in shares of its steps."""
        part = self.steps[math.floor(start * len(self.steps)) : math.ceil(end * len(self.steps))]
        return [Draw(*draw) for line in part for draw in line.get("draws", [])]

    def newest_adapter(self) -> Path | None:
        folders = [*reversed(checkpoints_in(self.folder)), self.folder / "final"]
        return next((one for one in folders if any((one / name).is_file() for name in ADAPTER_FILES)), None)

    def read_newest_adapter(self) -> AdapterWeights | None:
        newest = self.newest_adapter()
        try:
            return read_adapter(newest) if newest else None
        except (InputError, OSError):  # a run that goes on may have just pruned it
            return None

    def verdict(self) -> str:
        return held_out_verdict(self.validations) if self.validations else training_verdict(self.draws())

    def songs_by_loss(self) -> list[tuple[str, float]]:
        """Hardest first, over the last quarter of each song's draws."""
        losses = defaultdict(list)
        for draw in without_time(self.draws()):
            losses[draw.song].append(draw.loss)
        means = [(song, fmean(own[len(own) * 3 // 4 :])) for song, own in losses.items()]
        return sorted(means, key=lambda pair: -pair[1])


def by_time(draws: list[Draw]) -> dict[int, tuple[float, float]]:
    """For each bin of times, in order: its mean time and its mean loss."""
    bins = defaultdict(list)
    for draw in draws:
        bins[int(draw.t * TIME_BINS)].append(draw)
    return {key: (fmean(one.t for one in bins[key]), fmean(one.loss for one in bins[key])) for key in sorted(bins)}


def without_time(draws: list[Draw]) -> list[Draw]:
    """Most of a loss's noise is the luck of its time. This moves each bin's mean to the mean of all."""
    means, overall = by_time(draws), fmean(draw.loss for draw in draws) if draws else 0
    return [draw._replace(loss=draw.loss - means[int(draw.t * TIME_BINS)][1] + overall) for draw in draws]


def held_out_verdict(validations: list[dict[str, Any]]) -> str:
    last, best = validations[-1], min(validations, key=lambda line: line["val_loss"])
    base = last["base_val_loss"]
    gain, figures = base - best["val_loss"], f"{last['val_loss']:.4f}, against the base model's {base:.4f}"
    if gain <= LEAST_GAIN * base:
        return f"Not learning: the held-out loss is {figures}. If this lasts, check the captions and try another --lr."
    margin = max(NOTABLE_SHARE * gain, LEAST_GAIN * base / 2)
    if last["val_loss"] > best["val_loss"] + margin:
        return (
            f"Overfitting since step {best['step']}: the held-out loss was {best['val_loss']:.4f} there and is now "
            f"{figures}. Use best/."
        )
    earlier = [line["val_loss"] for line in validations if line["step"] <= last["step"] * 2 / 3]
    if min(earlier, default=base) > best["val_loss"] + margin:
        return f"Still improving: the held-out loss is {figures}. More epochs may help."
    level = next(line for line in validations if line["val_loss"] <= best["val_loss"] + margin)
    return f"Levelled off since step {level['step']}: the held-out loss is {figures}."


def training_verdict(draws: list[Draw]) -> str:
    caveat = "Training loss cannot show overfitting; --val-split can."
    if len(draws) < FEWEST_DRAWS:
        return f"Too early to tell: there are only {len(draws)} losses. {caveat}"
    losses, size = [draw.loss for draw in without_time(draws)], len(draws) // 4
    first, third, last = losses[:size], losses[-2 * size : -size], losses[-size:]

    def fell(before: list[float], after: list[float]) -> bool:
        return fmean(before) - fmean(after) > 3 * math.sqrt((variance(before) + variance(after)) / size)

    figures = f"the training loss went from {fmean(first):.4f} in the first quarter to {fmean(last):.4f} in the last"
    if not fell(first, last):
        return f"Not learning, as far as the noise lets one see: {figures}. {caveat}"
    return f"{'Still improving' if fell(third, last) else 'Levelled off'}: {figures}. {caveat}"
