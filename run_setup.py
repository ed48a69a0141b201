"""Setting a run up: what it starts from, and what may change on resuming."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

from .base_model import BaseModel, Source, usual_shift
from .checkpoint import AdapterWeights, match_modules, read_adapter, rebuildable
from .console import InputError, listing, say
from .data import Dataset, choose_held_out
from .decoder import ModelConfig
from .device import Peers
from .injection import Adapter, choose_targets, linear_shapes, shape_of
from .options import DEFAULT_LR, FORMER_LOKR_LR, RECIPE, TrainConfig, flag
from .song_files import Song
from .training_state import Checkpoint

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
