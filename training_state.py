"""What a run is and where it stands: all that a checkpoint holds, and what may change on resuming."""

import contextlib
import dataclasses
import signal
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .base_model import BaseModel, Source, checksum, usual_shift
from .checkpoint import AdapterWeights, match_modules, read_adapter, rebuildable
from .console import InputError, listing, say
from .data import Dataset, Song, choose_held_out
from .decoder import ModelConfig
from .device import Peers
from .injection import Adapter, choose_targets, linear_shapes, shape_of
from .options import DEFAULT_LR, FORMER_LOKR_LR, RECIPE, TrainConfig, flag

# What the runs of earlier releases did, for the settings that their checkpoints do not name.
UNRECORDED_SETTINGS = {"scheduler_type": "cosine", "shift": 3.0, "loss_weighting": "none"}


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

    def count_step(self, songs: int, loss: float) -> None:
        self.step += 1
        self.epoch_loss_sum += loss * songs
        self.epoch_songs += songs

    def advance(self, songs: int, epoch_length: int) -> EpochEnd | None:
        """Moves past a window. One whose update was skipped uses up its songs too."""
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
    """All that changes as a run goes on. The schedule and the random draws follow from the progress."""

    adapter: Adapter
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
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
                _, name, field = key.split("/")
                on_device = value.to(adapter.gradient.device) if isinstance(value, Tensor) else value
                self.optimizer.state[adapter.parameters[name]][field] = on_device
        saved.tensors.clear()
        if saved.record["scaler"]:
            self.scaler.load_state_dict(saved.record["scaler"])
        if weights_checksum(adapter.trained) != saved.record["weights_checksum"]:
            raise InputError(f"the weights loaded from {saved.path} are not the saved ones; resume from another")


# What a run starts from


def initial_adapter(config: TrainConfig, resumed: Checkpoint | None) -> AdapterWeights | None:
    """That of --init-from. A resumed run no longer needs it, so the file may be gone."""
    if not config.init_from or resumed:
        return None
    initial = rebuildable(read_adapter(config.init_from))
    say(f"Starting from {config.init_from}, in its shape and with its targets")
    return initial


def with_defaults(
    config: TrainConfig,
    source: Source | None,
    sizes: ModelConfig,
    initial: AdapterWeights | None,
    resumed: Checkpoint | None,
) -> TrainConfig:
    """A copy with the settings that follow from the model, and from what the run starts from."""
    config = dataclasses.replace(config)
    if initial:
        config = dataclasses.replace(config, **initial.shape)
    elif resumed and config.init_from:
        config = dataclasses.replace(config, **resumed.record["identity"]["shape"])
    if source and not source.repository:
        config.model = str(source.path)
    if config.lr is None:
        has_former_rate = resumed and config.adapter_type == "lokr" and resumed.settings["lr"] == FORMER_LOKR_LR
        config.lr = FORMER_LOKR_LR if has_former_rate else DEFAULT_LR[config.adapter_type]
    if config.timestep_mode is None:
        config.timestep_mode = "discrete" if sizes.is_turbo else "continuous"
    if config.shift is None:
        config.shift = resumed.settings["shift"] if resumed else usual_shift(source.name if source else None)
    if config.cfg_ratio is None:
        config.cfg_ratio = 0.0 if sizes.is_turbo else 0.15
    if config.sample_prompts and config.sample_every is None:
        config.sample_every = config.save_every
    return config


def targets_of(
    decoder: nn.Module, config: TrainConfig, initial: AdapterWeights | None, resumed: Checkpoint | None
) -> list[str]:
    """Also gives the modules of the initial adapter the decoder's names."""
    if initial:
        names = match_modules(initial, linear_shapes(decoder), config.init_from)
        initial.modules = {names[module]: factors for module, factors in initial.modules.items()}
        return [name for name in linear_shapes(decoder) if name in initial.modules]
    if resumed and config.init_from:
        return resumed.record["identity"]["targets"]
    return choose_targets(decoder, config)


def held_out_names(songs: list[Song], config: TrainConfig, resumed: Checkpoint | None) -> list[str]:
    if not resumed:
        return choose_held_out(songs, config)
    # Earlier releases did not store the names, and split by the seed alone.
    return resumed.record["identity"].get("held_out") or choose_held_out(songs, config, minding_twins=False)


# Whether a checkpoint belongs to the run


def identity_of(config: TrainConfig, data: Dataset, targets: list[str]) -> dict[str, Any]:
    """What a checkpoint must share with the run that resumes it. The base model joins once it is loaded."""
    songs = {song.name: song.checksum for song in data.songs}
    songs |= {f"--preserve-dir's {song.name}": song.checksum for song in data.preserved}
    turns = Counter(data.song_of(turn).name for turn in data.turns)
    return {
        "shape": shape_of(config),
        "targets": targets,
        "fixed": {name: getattr(config, name) for name in ("seed", "val_split", "optimizer_type")},
        "window_size": data.window_size,
        "songs": songs,
        "held_out": [data.songs[number].name for number in data.held_out],
        "repeats": {name: count for name, count in turns.items() if count > 1},
    }


@dataclass(frozen=True)
class RunFacts:
    """What a run's files record of it, beside its state."""

    identity: dict[str, Any]
    settings: dict[str, Any]
    total_steps: int
    derived: dict[str, Any]  # the settings that the run worked out by itself
    about: dict[str, Any]  # what its adapters record
    start: dict[str, Any]  # the `start` event


def describe_run(
    config: TrainConfig, data: Dataset, model: BaseModel, adapter: Adapter, identity: dict[str, Any], derived: list[str]
) -> RunFacts:
    base_model = {"name": model.name, "family": model.sizes.family, "fingerprint": model.fingerprint}
    settings = {name: getattr(config, name) for name in RECIPE}
    settings["target_modules"] = list(config.target_modules)  # as it comes back from JSON
    total_steps = config.max_steps or config.epochs * data.windows_an_epoch
    triggers = {song.trigger for song in data.songs if song.trigger}
    trigger = triggers.pop() if len(triggers) == 1 else None
    about = {"base_model": base_model, "songs": len(data.training), "settings": settings}
    if trigger:
        about["trigger"] = trigger
    songs = [
        {
            "name": song.name,
            "title": song.title,
            "frames": song.frames,
            "caption": song.caption,
            "held_out": number in data.held_out,
        }
        for number, song in enumerate(data.songs)
    ]
    start = {
        "base_model": base_model,
        "total_steps": total_steps,
        "adapted_layers": len(adapter.layers),
        "parameters": adapter.gradient.numel(),
        "songs_an_update": min(data.window_size, len(data.turns)),
        "updates_an_epoch": data.windows_an_epoch,
        "trigger": trigger,
        "songs": songs,
    }
    derived_values = {name: getattr(config, name) for name in derived}
    return RunFacts(identity | {"base_model": base_model}, settings, total_steps, derived_values, about, start)


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    changed = [name for name in new if name in old and old[name] != new[name]]
    return [f"{flag(name)} was {old[name]} and is now {new[name]}" for name in changed]


def changed_songs(resumed: Checkpoint, identity: dict[str, Any]) -> list[str]:
    old = resumed.record["identity"]["songs"]
    return sorted(name for name, checksum in identity["songs"].items() if old.get(name, checksum) != checksum)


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


def accept_resume(resumed: Checkpoint, facts: RunFacts) -> None:
    """The checks that need the loaded model, and a note of all that differs."""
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
    if changed := changed_songs(resumed, facts.identity):
        say(f"Note: going on with other values in {listing(changed)}")


def check_peers(peers: Peers, facts: RunFacts) -> None:
    """For one, `auto` may choose fp16 on one card and bf16 on another, whose gradients do not add up."""
    ours = facts.identity | facts.settings | {"base_model": facts.identity["base_model"]["fingerprint"]}
    everyones = peers.gather([ours])
    if different := [name for name in ours if any(theirs[name] != ours[name] for theirs in everyones)]:
        raise InputError(
            f"the processes differ in {listing(different)}; give every machine the same, by flag if need be"
        )
