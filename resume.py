"""Going on from earlier work: the adapter that a run starts from, and whether a checkpoint belongs to the run."""

import dataclasses
from typing import Any

from torch import nn

from .checkpoint import AdapterWeights, match_modules, read_adapter, rebuildable
from .console import InputError, listing, say
from .data import Dataset
from .injection import choose_targets, linear_shapes, shape_of
from .options import DEFAULT_LR, TrainConfig, flag
from .run import Run
from .run_folder import Checkpoint


def starting_adapter(config: TrainConfig, saved: Checkpoint | None) -> tuple[TrainConfig, AdapterWeights | None]:
    """--init-from decides the adapter's shape. On resuming, the checkpoint knows it, so the file may be gone."""
    first = rebuildable(read_adapter(config.init_from)) if config.init_from and not saved else None
    if first:
        config = dataclasses.replace(config, **first.shape)
        say(f"Starting from {config.init_from}, in its shape and with its targets")
    elif config.init_from and saved:
        config = dataclasses.replace(config, **saved.record["identity"]["shape"])
    return dataclasses.replace(config, lr=config.lr or DEFAULT_LR[config.adapter_type]), first


def targets_of(
    decoder: nn.Module, config: TrainConfig, first: AdapterWeights | None, saved: Checkpoint | None
) -> list[str]:
    if first:
        names = match_modules(first, linear_shapes(decoder), config.init_from)
        first.modules = {names[module]: factors for module, factors in first.modules.items()}
        return [name for name in linear_shapes(decoder) if name in first.modules]
    return saved.record["identity"]["targets"] if saved and config.init_from else choose_targets(decoder, config)


def identity_of(config: TrainConfig, data: Dataset, targets: list[str]) -> dict[str, Any]:
    fixed = {name: getattr(config, name) for name in ("seed", "val_split", "optimizer_type")}
    songs = {song.name: song.checksum for song in data.songs}
    songs |= {f"--preserve-dir's {song.name}": song.checksum for song in data.preserved}
    return {
        "shape": shape_of(config),
        "targets": targets,
        "fixed": fixed,
        "window_size": data.window_size,
        "songs": songs,
    }


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [
        f"{flag(name)} was {old[name]} and is now {value}"
        for name, value in new.items()
        if old.get(name, value) != value
    ]


def check_same_run(saved: Checkpoint, now: dict[str, Any]) -> None:
    """Called before the weights load, and again once their fingerprint is known."""
    then = saved.record["identity"]
    found = differences(then["shape"] | then["fixed"], now["shape"] | now["fixed"])
    if then["window_size"] != now["window_size"]:
        found.append(
            f"an update had {then['window_size']} songs and now has {now['window_size']} "
            "(--batch-size x --gradient-accumulation x processes)"
        )
    old, new = then["songs"], now["songs"]
    changed = {name for name in old.keys() & new.keys() if old[name] != new[name]}
    for what, names in (("added", new.keys() - old.keys()), ("missing", old.keys() - new.keys()), ("changed", changed)):
        found += [f"songs {what}: {listing(sorted(names))}"] if names else []
    if other := set(now["targets"]) ^ set(then["targets"]):
        found.append(f"the target modules differ in {listing(sorted(other), 3)}")
    if now.get("base_model", then["base_model"])["fingerprint"] != then["base_model"]["fingerprint"]:
        found.append(f"the base model was {then['base_model']['name']} and now has other weights")
    if found:
        raise InputError(
            f"{saved.path} belongs to a different run: {'; '.join(found)}. "
            "Resume with its settings (--config run_config.json), or start a new run from it with --init-from."
        )


def announce_resume(saved: Checkpoint, settings: dict[str, Any], total_steps: int) -> None:
    step, planned = saved.record["progress"]["step"], saved.record["total_steps"]
    if step > total_steps:
        raise InputError(f"{saved.path} is past this run's {total_steps} updates; raise --epochs or --max-steps")
    say(f"Resuming from {saved.path}, after step {step}")
    if planned != total_steps:
        say(f"The schedule changes from {planned} to {total_steps} updates; the rate follows the new one")
    for change in differences(saved.record["settings"], settings):
        say(f"Note: {change}")


def review_best(run: Run, saved: Checkpoint) -> None:
    """The best loss so far counts only while best/ holds its adapter and the held-out draws are the same."""
    progress, then = run.state.progress, saved.record["settings"]
    same_draws = all(then[name] == getattr(run.config, name) for name in ("chunk_duration", "timestep_mode"))
    if progress.best_step and not (same_draws and run.peers.from_first(run.folder.best_step) == progress.best_step):
        progress.best_loss, progress.best_step, progress.validations_since_best = None, 0, 0
        say("best/ starts again from the next validation")
