"""What a run is and where it stands: all that a checkpoint holds, and what may change on resuming."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim.lr_scheduler import LRScheduler

from .base_model import checksum
from .console import InputError, Listener, RunError, launch, listing, say, warn
from .injection import Adapter
from .options import TrainConfig, flag

MAX_SKIPS_IN_A_ROW = 5
UPDATES_WATCHED = 3
# What the runs of earlier releases did, for the settings that their checkpoints do not name.
UNRECORDED_SETTINGS = {"scheduler_type": "cosine", "shift": 3.0, "loss_weighting": "none", "hint_ratio": 0.0}


@dataclass
class Checkpoint:
    """docs/runs.md has the keys of both."""

    path: Path
    record: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def step(self) -> int:
        return self.record["progress"]["step"]

    @property
    def settings(self) -> dict[str, Any]:
        return UNRECORDED_SETTINGS | self.record["settings"]

    def group(self, name: str) -> dict[str, Tensor]:
        """`weights` or `average`, under the names of the adapter's parameters."""
        prefix = f"{name}/"
        return {key.removeprefix(prefix): tensor for key, tensor in self.tensors.items() if key.startswith(prefix)}


def weights_checksum(weights: dict[str, Tensor]) -> int:
    return sum(checksum(name, weight, torch.float32) for name, weight in weights.items())


# Where a run stands


class EpochEnd(NamedTuple):
    epoch: int
    mean_loss: float | None  # None if all its updates were skipped


@dataclass
class Progress:
    step: int = 0  # updates made
    epoch: int = 0  # epochs finished
    position: int = 0  # songs of this epoch used up
    skipped: int = 0
    epoch_loss_sum: float = 0.0
    epoch_songs: int = 0
    validated_step: int = 0
    best_loss: float | None = None
    best_step: int = 0
    validations_since_best: int = 0

    def advance(self, songs: int, loss: float | None, epoch_length: int) -> EpochEnd | None:
        """Moves past a window. Without a loss its update was skipped, which uses up the songs but no step."""
        if loss is None:
            self.skipped += 1
        else:
            self.step += 1
            self.epoch_loss_sum += loss * songs
            self.epoch_songs += songs
        self.position += songs
        if self.position < epoch_length:
            return None
        mean_loss = self.epoch_loss_sum / self.epoch_songs if self.epoch_songs else None
        self.epoch += 1
        self.position = 0
        self.epoch_loss_sum = 0.0
        self.epoch_songs = 0
        return EpochEnd(self.epoch, mean_loss)

    def is_validation_due(self, config: TrainConfig) -> bool:
        if not config.val_every or self.validated_step == self.step:
            return False
        return self.step % config.val_every == 0 or self.is_complete(config)

    def is_best(self, held_out_loss: float) -> bool:
        return self.best_loss is None or held_out_loss < self.best_loss

    def count_validation(self, held_out_loss: float) -> None:
        self.validated_step = self.step
        self.validations_since_best += 1
        if self.is_best(held_out_loss):
            self.best_loss = held_out_loss
            self.best_step = self.step
            self.validations_since_best = 0

    def forget_best(self) -> None:
        self.best_loss = None
        self.best_step = 0
        self.validations_since_best = 0

    def has_stopped_improving(self, config: TrainConfig) -> bool:
        return config.early_stop_patience is not None and self.validations_since_best >= config.early_stop_patience

    def is_complete(self, config: TrainConfig) -> bool:
        is_at_the_end = self.step >= config.max_steps if config.max_steps else self.epoch >= config.epochs
        return is_at_the_end or self.has_stopped_improving(config)


@contextlib.contextmanager
def ctrl_c_held_back() -> Iterator[None]:
    """Raises a KeyboardInterrupt after the block instead of inside it. A handler of the host's own is left alone."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    presses = []
    try:
        signal.signal(signal.SIGINT, lambda number, frame: presses.append(number))
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if presses:
        raise KeyboardInterrupt


@dataclass
class TrainingState:
    """All that changes in a run. The schedule and the random draws follow from the progress, and are not saved."""

    adapter: Adapter
    optimizer: torch.optim.Optimizer
    scheduler: LRScheduler
    scaler: GradScaler
    progress: Progress
    is_whole: bool = True  # False in the middle of an update, and for good if an error ended one there

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        self.is_whole = False
        yield
        self.is_whole = True

    def snapshot(self, path: Path) -> Checkpoint:
        """A copy on the CPU, which another thread can write while training goes on."""
        tensors = {f"weights/{name}": weight for name, weight in self.adapter.trained.items()}
        tensors |= {f"average/{name}": weight for name, weight in self.adapter.average.items()}
        counters = {}
        for name, weight in self.adapter.parameters.items():
            for key, value in self.optimizer.state.get(weight, {}).items():
                if isinstance(value, Tensor):
                    tensors[f"optimizer/{name}/{key}"] = value
                else:
                    counters[f"optimizer/{name}/{key}"] = value
        record = {
            "progress": dataclasses.asdict(self.progress),
            "scaler": self.scaler.state_dict(),
            "optimizer_counters": counters,
        }
        return Checkpoint(path, record, {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()})

    def restore(self, saved: Checkpoint) -> None:
        adapter = self.adapter
        weights = saved.group("weights")
        average = saved.group("average") or weights  # a run may begin to average when it is resumed
        for name, weight in weights.items():
            adapter.trained[name].copy_(weight)
        for name, weight in adapter.average.items():
            weight.copy_(average[name])
        for key, value in (saved.tensors | saved.record["optimizer_counters"]).items():
            if key.startswith("optimizer/"):
                _, name, part = key.split("/")
                on_device = value.to(adapter.gradient.device) if isinstance(value, Tensor) else value
                self.optimizer.state[adapter.parameters[name]][part] = on_device
        saved.tensors.clear()
        if saved.record["scaler"]:
            self.scaler.load_state_dict(saved.record["scaler"])
        if weights_checksum(adapter.trained) != saved.record["weights_checksum"]:
            raise InputError(f"the weights loaded from {saved.path} are not the saved ones; resume from another")


# Whether a checkpoint belongs to the run


@dataclass(frozen=True)
class RunFacts:
    """What a run's files record of it, beside its state."""

    identity: dict[str, Any]  # what a checkpoint must share with the run that resumes it
    settings: dict[str, Any]
    total_steps: int
    derived: dict[str, Any]  # the settings that the run worked out by itself
    about: dict[str, Any]  # what its adapters record
    start: dict[str, Any]  # the `start` event
    song_changes: list[dict[str, Any]] = field(default_factory=list)  # the steps and songs of --allow-changed-songs


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    changed = [name for name in new if name in old and old[name] != new[name]]
    return [f"{flag(name)} was {old[name]} and is now {new[name]}" for name in changed]


def changed_songs(resumed: Checkpoint, identity: dict[str, Any]) -> list[str]:
    changed = set()
    for part in ("songs", "hints"):
        old = resumed.record["identity"].get(part, {})
        changed |= {name for name, checksum in identity[part].items() if old.get(name, checksum) != checksum}
    return sorted(changed)


def refuse_resume(resumed: Checkpoint, reasons: list[str]) -> InputError:
    return InputError(
        f"{resumed.path} belongs to a different run: {'; '.join(reasons)}. "
        "Resume with its settings (--config run_config.json), or start a new run from it with --init-from."
    )


def check_same_run(resumed: Checkpoint, now: dict[str, Any], allow_changed_songs: bool) -> None:
    then = resumed.record["identity"]
    reasons = differences(then["shape"] | then["fixed"], now["shape"] | now["fixed"])
    if then["window_size"] != now["window_size"]:
        reasons.append(
            f"an update had {then['window_size']} songs and now has {now['window_size']} "
            "(--batch-size x --gradient-accumulation x processes)"
        )
    if added := sorted(now["songs"].keys() - then["songs"].keys()):
        reasons.append(f"songs added: {listing(added)}")
    if missing := sorted(then["songs"].keys() - now["songs"].keys()):
        reasons.append(f"songs missing: {listing(missing)}")
    if not (added or missing) and then.get("repeats", {}) != now["repeats"]:
        reasons.append("the songs are repeated differently (--song-repeats, --dataset-repeats)")
    if other_targets := sorted(set(now["targets"]) ^ set(then["targets"])):
        reasons.append(f"the target modules differ in {listing(other_targets, 3)}")
    if reasons:
        raise refuse_resume(resumed, reasons)
    changed = changed_songs(resumed, now)
    if changed and not allow_changed_songs:
        raise InputError(
            f"since {resumed.path} was saved, these songs changed: {listing(changed)}. If they were only prepared "
            "again, or their captions corrected, add --allow-changed-songs to go on with them."
        )


def accept_resume(resumed: Checkpoint, facts: RunFacts) -> RunFacts:
    """The checks that need the loaded model, and a note of all that differs. The result records changed songs."""
    old_model = resumed.record["identity"]["base_model"]
    if old_model["fingerprint"] != facts.identity["base_model"]["fingerprint"]:
        raise refuse_resume(resumed, [f"the base model was {old_model['name']} and now has other weights"])
    if resumed.step > facts.total_steps:
        raise InputError(
            f"{resumed.path} is past this run's {facts.total_steps} updates; raise --epochs or --max-steps"
        )
    say(f"Resuming from {resumed.path}, after step {resumed.step}")
    planned_steps = resumed.record["total_steps"]
    if planned_steps != facts.total_steps:
        say(f"The schedule changes from {planned_steps} to {facts.total_steps} updates; the rate follows the new one")
    for change in differences(resumed.settings, facts.settings):
        say(f"Note: {change}")
    song_changes = resumed.record.get("changed_songs", [])
    if changed := changed_songs(resumed, facts.identity):
        say(f"Note: going on with other values in {listing(changed)}")
        song_changes = [*song_changes, {"step": resumed.step, "songs": changed}]
    return dataclasses.replace(facts, song_changes=song_changes)


# Listening to a run, and watching it


class Events:
    """Hands each event to the listeners. Under torchrun only the first process has any."""

    def __init__(self, listeners: Iterable[Listener], stop: threading.Event | None, in_background: bool) -> None:
        self.stop = stop
        self.in_background = in_background  # whether files may still be on their way when later events come
        self.listeners = list(listeners) if launch().rank == 0 else []
        self.stop_requested = False

    def should_stop(self) -> bool:
        return self.stop_requested or (self.stop is not None and self.stop.is_set())

    def emit(self, event: str, step: int, **values: Any) -> None:
        for listener in self.listeners:
            answer = listener({"event": event, "step": step, **values})
            # Only a truth value counts, because a listener may end with a call that returns something else.
            is_truth_value = isinstance(answer, bool | np.bool_) or getattr(answer, "dtype", None) is torch.bool
            if is_truth_value and answer:
                self.stop_requested = True


class Watchdog:
    """Tells when training goes wrong: numbers that are not finite, and layers that do not learn."""

    def __init__(self, parameters: dict[str, Tensor], scaler: GradScaler, first_step: int, total_steps: int) -> None:
        self.parameters = parameters
        self.scaler = scaler
        self.skips_in_a_row = 0
        self.last_watched = min(UPDATES_WATCHED, total_steps) if first_step == 0 else 0
        self.had_gradient: set[str] = set()
        self.first_sizes = self.sizes() if self.last_watched else {}

    def advice(self) -> str:
        lower_rate = "a lower --lr, from an earlier checkpoint if need be"
        if self.scaler.is_enabled():
            return f"fp16 overflows easily: try --precision bf16 or --precision fp32, or {lower_rate}"
        return f"Try {lower_rate}"

    def sizes(self) -> dict[str, float]:
        return {name: float(weight.detach().abs().sum()) for name, weight in self.parameters.items()}

    def gradients(self) -> dict[str, Tensor]:
        return {name: weight.grad for name, weight in self.parameters.items() if weight.grad is not None}

    def skipped(self, step: int, songs: list[str], bad_songs: list[str]) -> None:
        """Reports an update that was not made, and ends the run after a streak of them."""
        bad_tensors = [name for name, gradient in self.gradients().items() if not gradient.norm().isfinite()]
        is_calibrating = self.scaler.is_enabled() and not bad_songs and self.scaler.get_scale() >= 1
        warn(
            f"skipped the update after step {step}: the {'loss' if bad_songs else 'gradient'} is not finite for "
            f"{listing(dict.fromkeys(bad_songs or songs))} (tensors: {listing(bad_tensors, 3) or 'none'})"
            + ("; GradScaler lowers its scale, which is normal now and then" if is_calibrating else "")
        )
        if not is_calibrating:
            self.skips_in_a_row += 1
        if self.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise RunError(f"training diverged: {MAX_SKIPS_IN_A_ROW} updates in a row were not finite. {self.advice()}")

    def updated(self, step: int) -> None:
        self.skips_in_a_row = 0
        if step > self.last_watched:
            return
        layer_of = {name: name.rpartition(".")[0] for name in self.parameters}
        self.had_gradient |= {layer_of[name] for name, gradient in self.gradients().items() if gradient.any()}
        if step < self.last_watched:
            return
        layers = list(dict.fromkeys(layer_of.values()))
        moved = {layer_of[name] for name, size in self.sizes().items() if size != self.first_sizes[name]}
        if unreached := [layer for layer in layers if layer not in self.had_gradient]:
            warn(f"no gradient reached {listing(unreached)}; check the targets and --cfg-ratio")
        if still := [layer for layer in layers if layer in self.had_gradient and layer not in moved]:
            warn(f"{listing(still)} have not moved after {step} updates; raise --lr")
