"""From settings to a run that is ready for its first step. What can be checked is checked before the weights load."""

import dataclasses
import importlib.util
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .base_model import Source, empty_decoder, fill, find_model, load_null_condition
from .console import InputError, listing, say, size_text
from .data import Dataset, Song, Stream, Window, song_paths, trainable_songs
from .decoder import Decoder
from .device import DTYPES, Peers, check_grad_scaler, choose_device, choose_precision, claimed, free_memory, work_dtype
from .files import locked
from .injection import Adapter
from .memory import explained, plan_memory, remedies
from .model import Model, borrowed, check_lent, facts_of, fingerprint_of, first_weight
from .objective import Times
from .options import RECIPE, TrainConfig, has_tools
from .progress import Console
from .resume import announce_resume, check_same_run, identity_of, review_best, starting_adapter, targets_of
from .run import Listener, Run
from .run_folder import RunFolder
from .state import TrainingState
from .watchdog import Watchdog

# A validation is eight forward passes a song, about four training songs' work, and gets a tenth of the time.
TRAINING_SONGS_PER_HELD_OUT_SONG = 40


def require_extras(config: TrainConfig) -> None:
    for name, wanted, packages, extra in [
        ("--optimizer-type adamw8bit", config.optimizer_type == "adamw8bit", ["bitsandbytes"], "8bit"),
        ("--tensorboard", config.tensorboard, ["tensorboard"], "tensorboard"),
        ("--sample-every", config.sample_every, ["diffusers", "av"], "audio"),
    ]:
        if wanted and not all(map(importlib.util.find_spec, packages)):
            raise InputError(
                f'{name} needs {listing(packages)}; in the project\'s folder, run: pip install ".[{extra}]"'
            )
        if wanted and extra != "8bit" and not has_tools():
            raise InputError(f"{name} needs the project's tools/ folder; copy it beside {Path(__file__).name}")


def resolved(config: TrainConfig, is_turbo: bool, source: Source | None) -> TrainConfig:
    """With the model's defaults filled in, and paths that hold from any working directory."""
    paths = ["tensor_dir", "checkpoint_dir", "output_dir", "preserve_dir", "init_from"]
    paths += ["resume_from"] if config.resume_from != "latest" else []
    changes: dict[str, Any] = {
        name: Path(path).expanduser().absolute() for name in paths if (path := getattr(config, name))
    }
    if source and not source.repository:
        changes["model"] = source.path
    if config.timestep_mode is None:
        changes["timestep_mode"] = "discrete" if is_turbo else "continuous"
    if config.cfg_ratio is None:
        changes["cfg_ratio"] = 0.0 if is_turbo else 0.15
    return dataclasses.replace(config, **changes)


def load_model(source: Source, decoder: Decoder, config: TrainConfig, device: torch.device) -> Model:
    dtype, int8 = DTYPES[config.precision], config.quantize == "int8"
    size = sum(weight.numel() for weight in decoder.parameters()) * (1 if int8 else dtype.itemsize)
    if size > (free := free_memory(device)):
        raise InputError(
            f"the weights need {size_text(size)}, and {device} has {size_text(free)} free; {remedies(config)}"
        )
    null_condition = load_null_condition(source)
    with explained(config, InputError, "while loading the model"):
        fingerprint = fill(decoder, source, "decoder.", device, dtype, int8, work_dtype(device, dtype))
    return Model(decoder, null_condition, fingerprint, device, dtype, dtype)


def lent_model(decoder: nn.Module, null: Tensor | None, config: TrainConfig, device: torch.device) -> Model:
    if config.cfg_ratio and null is None:
        raise InputError("condition dropout needs null_condition; pass the model's null_condition_emb, or cfg_ratio=0")
    if null is not None:
        if null.ndim == 0 or facts_of(decoder).condition_width not in (0, null.shape[-1]):
            raise InputError(f"null_condition has the shape {list(null.shape)}; pass this model's null_condition_emb")
        null = null.detach().to("cpu", torch.float32, copy=True).reshape(-1, null.shape[-1])[:1]
    return Model(decoder, null, fingerprint_of(decoder), device, DTYPES[config.precision], first_weight(decoder).dtype)


def checked_input(
    config: TrainConfig, decoder: nn.Module | None
) -> tuple[TrainConfig, Source | None, Times, list[list[Song]]]:
    """The resolved settings, the model's files unless it is lent, the times, and the songs to learn and to preserve."""
    config = dataclasses.replace(config) if decoder is None else check_lent(decoder, config)
    require_extras(config)
    paths = [song_paths(Path(one).expanduser()) if one else [] for one in (config.tensor_dir, config.preserve_dir)]
    source = find_model(config.model, config.checkpoint_dir) if decoder is None else None
    facts = source.config if source else facts_of(decoder)
    config = resolved(config, facts.is_turbo, source)
    times = Times(config.timestep_mode == "discrete", facts.timestep_mu, facts.timestep_sigma)
    return config, source, times, [trainable_songs(group, facts, config.skip_invalid) for group in paths]


def validation_interval(config: TrainConfig, data: Dataset) -> int | None:
    songs_a_step = min(data.window_size, len(data.training)) * config.noise_draws
    return config.val_every or math.ceil(TRAINING_SONGS_PER_HELD_OUT_SONG * len(data.held_out) / songs_a_step) or None


def check_peers(peers: Peers, identity: dict[str, Any], settings: dict[str, Any]) -> None:
    """Among other things, `auto` may choose fp16 on one card and bf16 on another, whose gradients do not add up."""
    ours = identity | settings | {"base_model": identity["base_model"]["fingerprint"]}
    first = peers.from_first(lambda: ours)
    if different := [name for name in ours if peers.any(ours[name] != first[name])]:
        raise InputError(
            f"the processes differ in {listing(different)}; give every machine the same, by flag if need be"
        )


def prepare_run(config: TrainConfig, decoder: nn.Module | None, null_condition: Tensor | None, stack: ExitStack) -> Run:
    """The stack undoes everything: the lock, the adapter on the decoder, the memory cap and the seeding."""
    config, source, times, (songs, preserved) = checked_input(config, decoder)
    device = choose_device(config.device)
    config.precision, reason = choose_precision(config.precision, device)
    check_grad_scaler(config.precision, device)
    stack.enter_context(claimed(device))
    peers, folder = Peers.join(device), RunFolder(config)
    data = Dataset(songs, preserved, config, times.draw, peers.rank, peers.count)
    config.val_every = validation_interval(config, data)
    total_steps = config.max_steps or config.epochs * math.ceil(len(data.training) / data.window_size)

    peers.from_first(lambda: stack.enter_context(locked(folder.path)))
    saved = peers.from_first(folder.starting_point)
    config, first = starting_adapter(config, saved)
    module: Any = empty_decoder(source) if source else decoder
    identity = identity_of(config, data, targets_of(module, config, first, saved))
    if saved:
        check_same_run(saved, identity)

    say(f"Device: {device}, in {config.precision} ({reason})")
    model = load_model(source, module, config, device) if source else lent_model(module, null_condition, config, device)
    family = facts_of(module).family
    identity["base_model"] = {"name": source and source.name, "family": family, "fingerprint": model.fingerprint}
    settings = {name: getattr(config, name) for name in RECIPE} | {"target_modules": list(config.target_modules)}
    check_peers(peers, identity, settings)
    if saved:
        check_same_run(saved, identity)
        announce_resume(saved, settings, total_steps)

    stack.enter_context(borrowed(module, config))
    with explained(config, InputError, "while making the adapter"):
        adapter = Adapter(module, identity["targets"], config)
        adapter.start_from(first.modules if first else {})
        state = TrainingState(adapter.parameters, config, total_steps, saved)
    stack.enter_context(adapter.attached())
    module.train()
    return Run(
        config=config,
        data=data,
        times=times,
        model=model,
        adapter=adapter,
        state=state,
        watchdog=Watchdog(adapter, state, total_steps),
        peers=peers,
        folder=RunFolder(config),
        total_steps=total_steps,
        identity=identity,
        about={"base_model": identity["base_model"], "songs": len(data.training), "settings": settings},
        resumed=saved,
    )


def rehearse(run: Run, compute_gradient: Callable[[Window], object]) -> None:
    """Plans the memory and tries the heaviest batch, so that a song that cannot fit fails now and not an hour in."""
    config, data, model = run.config, run.data, run.model
    song, copies = data.heaviest_batch()
    pending_bytes = 0 if run.state.optimizer.state else run.state.optimizer_bytes()
    plan_memory(model, run.adapter, config, data.frames_used(song) * copies, song.rows * copies, pending_bytes)
    if model.device.type == "cpu" and len(data.training) <= data.window_size and not config.compile:
        return  # the first update holds every song, and on a CPU a rehearsal takes minutes
    with explained(config, InputError, f"on the longest song, {song.name}"):
        optimizer_stand_in = torch.empty(pending_bytes, dtype=torch.uint8, device=model.device)
        compute_gradient(Window([song], [data.examples(song, 0, 1, Stream.VALIDATE, 0, 0) * copies], []))
        del optimizer_stand_in


def begin(run: Run, listeners: Iterable[Listener]) -> None:
    """The first change to the run's folder. Until here, any failure has left an earlier run as it was."""
    config, data, saved = run.config, run.data, run.resumed
    info = {
        "base_model": run.about["base_model"],
        "total_steps": run.total_steps,
        "adapted_layers": len(run.adapter.layers),
        "parameters": run.state.gradient.numel(),
        "songs_an_update": min(data.window_size, len(data.training)),
        "songs": [
            {"name": song.name, "frames": song.frames, "caption": song.caption, "held_out": number in data.held_out}
            for number, song in enumerate(data.songs)
        ],
    }

    def open_folder() -> None:
        by_epoch = run.total_steps // (math.ceil(len(data.training) / data.window_size) * config.save_every)
        count = min(run.total_steps, 1 + by_epoch + run.total_steps // (config.save_every_steps or run.total_steps + 1))
        weights = run.state.gradient.nbytes
        run.folder.check_space(count, weights, weights * (2 if config.ema_decay else 1) + run.state.optimizer_bytes())
        run.folder.begin(saved, info)
        run.listeners = [run.folder.log, Console(config), *tool_listeners(run), *listeners]

    run.peers.from_first(open_folder)
    if saved and run.peers.from_first(lambda: run.folder.holds(saved)):
        run.saved_step, run.last_checkpoint = run.state.progress.step, saved.path
    if saved:
        review_best(run, saved)
    run.emit("start", **info)


def tool_listeners(run: Run) -> list[Listener]:
    if not has_tools():
        return []
    return importlib.import_module(".tools.listeners", __package__).listeners_for(run)
