"""Setting a run up: its input is checked, its open settings are decided, and its model is loaded and adapted."""

import contextlib
import dataclasses
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from . import base_model, memory
from .base_model import BaseModel, Source
from .checkpoint import AdapterWeights, match_modules, read_adapter, rebuildable
from .cli import Signals, check_extras, has_tools, import_tool, shell_lines
from .console import Console, InputError, Listener, listing, say, warn
from .data import Dataset, Stream, random_stream, repeats_of, songs_an_update
from .decoder import ModelConfig
from .device import DTYPES, Peers, check_kernels, choose_device, choose_precision, claimed
from .fast import graphs_apply, is_all_ours, padded_sizes
from .files import locked
from .injection import Adapter, choose_targets, injected, linear_shapes, shape_of
from .options import DEFAULT_LR, DERIVED, RECIPE, TrainConfig, with_absolute_paths
from .run_folder import RunFolder
from .song_files import Song, fingerprints, song_files_in_use, trainable_songs
from .training_state import Checkpoint, Events, Progress, RunFacts, accept_resume, check_same_run

# Validating a song is eight forward passes, about the work of four training passes, and gets a tenth of the time.
PASSES_FOR_EACH_HELD_OUT_SONG = 40


@dataclass(frozen=True)
class Run:
    """All that the loop works with."""

    config: TrainConfig  # with every setting decided
    data: Dataset
    model: BaseModel
    adapter: Adapter
    runner: memory.Runner
    peers: Peers
    facts: RunFacts
    resumed: Checkpoint | None
    progress: Progress
    folder: RunFolder
    events: Events


# Which songs are held out


def learned_before(config: TrainConfig, initial: AdapterWeights | None, resumed: Checkpoint | None) -> dict[str, Any]:
    """The fingerprints of the songs that the adapter has learned or had held out, and whether these are all."""
    earlier = resumed.record["identity"] if resumed else initial.about if initial else {}
    return earlier.get("learned", {"songs": [], "held_out": [], "complete": not config.init_from})


def choose_held_out(songs: list[Song], config: TrainConfig, before: dict[str, Any]) -> list[Song]:
    """An earlier split is kept, and new songs are split by the same share. A song's copies and pieces go together."""
    id_of_audio = {song.audio_checksum: song.song_id for song in songs if song.song_id}
    by_origin = defaultdict(list)
    for song in shuffled(songs, config):
        by_origin[id_of_audio.get(song.audio_checksum, song.audio_checksum)].append(song)
    learned = set(before["songs"])
    once_held_out = set(before["held_out"])
    unlearned = [group for group in by_origin.values() if not fingerprints_of(group) & learned]
    held_out = [song for group in unlearned if fingerprints_of(group) & once_held_out for song in group]
    unseen = [group for group in unlearned if not fingerprints_of(group) & once_held_out]
    # A track is not new if its recording was learned whole, or cut elsewhere.
    new_groups = [group for group in unseen if not fingerprints([group[0].recording_id]) & learned]
    wanted = max(1, len(held_out) + round(sum(map(len, new_groups)) * config.val_split))
    new_groups.sort(key=lambda group: len(group) > 1)  # single songs first, which come nearest to the share
    while len(held_out) < wanted and len(new_groups) > 1:  # at least one new song is trained on
        held_out += new_groups.pop(0)
    if len(held_out) == len(songs) or (len(held_out) < wanted and not learned):
        raise InputError(
            f"--val-split {config.val_split} leaves none of the {len(songs)} songs to train on, since copies and "
            "pieces of a song stay together; lower it, or add songs"
        )
    if not held_out:
        warn("going on without validation: it needs songs that the adapter has not learned, so add two or more")
    return held_out


def shuffled(songs: list[Song], config: TrainConfig) -> list[Song]:
    return [songs[number] for number in random_stream(config.seed, Stream.SPLIT).permutation(len(songs))]


def fingerprints_of(songs: list[Song]) -> set[str]:
    return {fingerprint for song in songs for fingerprint in song.fingerprints()}


def split(
    songs: list[Song], config: TrainConfig, before: dict[str, Any], resumed: Checkpoint | None
) -> tuple[list[Song], list[Song]]:
    """Those to train on, and those held out."""
    if not config.val_split:
        return songs, []
    if not resumed:
        names = [song.name for song in choose_held_out(songs, config, before)]
    else:
        # The first release did not store the names, and split by the seed alone.
        by_seed = shuffled(songs, config)[: max(1, round(len(songs) * config.val_split))]
        names = resumed.record["identity"].get("held_out", [song.name for song in by_seed])
    return [song for song in songs if song.name not in names], [song for song in songs if song.name in names]


# The settings that were left open


def with_defaults(
    config: TrainConfig, source: Source | None, sizes: ModelConfig, training: list[Song], held_out: list[Song]
) -> TrainConfig:
    songs_each_update = min(songs_an_update(config), sum(repeats_of(song, config) for song in training))
    passes_an_update = max(1, songs_each_update) * config.noise_draws
    defaults = {
        "lr": DEFAULT_LR[config.adapter_type],
        "timestep_mode": "discrete" if sizes.is_turbo else "continuous",
        "shift": base_model.usual_shift(source.name if source else None),
        "cfg_ratio": 0.0 if sizes.is_turbo else 0.15,
        "hint_ratio": 0.5 if any(song.has_hints for song in training) else 0.0,
        "val_every": math.ceil(PASSES_FOR_EACH_HELD_OUT_SONG * len(held_out) / passes_an_update),
        "sample_every": config.save_every if config.sample_prompts else None,
    }
    changes: dict[str, Any] = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    if not held_out:
        changes["val_every"] = None
    if source and not source.repository:
        changes["model"] = source.path
    return dataclasses.replace(config, **changes)


def inherited(config: TrainConfig, initial: AdapterWeights | None, resumed: Checkpoint | None) -> TrainConfig:
    """The adapter of --init-from gives its shape, and on resuming, what is unset comes from the checkpoint."""
    changes = initial.shape if initial else {}
    if resumed:
        changes = {name: resumed.settings.get(name) for name in DERIVED if getattr(config, name) is None}
        if not config.val_split:
            changes.pop("val_every", None)
        if config.init_from:
            changes |= resumed.record["identity"]["shape"]
    return dataclasses.replace(config, **changes)


def check_hints(songs: list[Song], config: TrainConfig) -> None:
    lacking = [song.title for song in songs if not song.has_hints]
    if not (config.hint_ratio and lacking):
        return
    words = ["acestep-lora", "prepare", config.tensor_dir, "--tensor-dir", config.tensor_dir, "--hints"]
    words += ["--model", config.model, *(["--checkpoint-dir", config.checkpoint_dir] if config.checkpoint_dir else [])]
    remedy = f"To make them, run:\n{shell_lines(words)}"
    if len(lacking) == len(songs):
        raise InputError(f"--hint-ratio is {config.hint_ratio:g}, but no song has hints. {remedy}")
    warn(f"{listing(lacking, 50)} lack hints, and are always used without. {remedy}")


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


# What the run records of itself


def learned_after(data: Dataset, before: dict[str, Any]) -> dict[str, Any]:
    trained = list(data.repeats)
    songs = fingerprints_of(trained).union(before["songs"], fingerprints([song.recording_id for song in trained]))
    held_out = fingerprints_of(data.held_out).union(before["held_out"]) - songs
    without_id = fingerprints_of([song for song in trained if not song.song_id]).union(before.get("without_id", []))
    # Another tool's song is known by its latents alone, so one that is gone may be back as `prepare` encodes it.
    newly_prepared = fingerprints_of([song for song in data.held_out if song.song_id]) - set(before["held_out"])
    may_be_back = newly_prepared and without_id - fingerprints_of(data.songs)
    complete = before["complete"] and not may_be_back and fingerprints_of(data.held_out).isdisjoint(before["songs"])
    return dict(songs=sorted(songs), held_out=sorted(held_out), without_id=sorted(without_id), complete=complete)


def identity_of(config: TrainConfig, data: Dataset, targets: list[str], before: dict[str, Any]) -> dict[str, Any]:
    """The base model joins once it is loaded."""
    songs = {song.name: song for song in data.songs}
    songs |= {f"--preserve-dir's {song.name}": song for song in data.preserved}
    return {
        "shape": shape_of(config),
        "targets": targets,
        "fixed": {name: getattr(config, name) for name in ("seed", "val_split", "optimizer_type")},
        "window_size": data.window_size,
        "songs": {name: song.checksum for name, song in songs.items()},
        "hints": {name: song.hinted_checksum for name, song in songs.items() if config.hint_ratio},
        "held_out": [song.name for song in data.held_out],
        "repeats": {song.name: count for song, count in data.repeats.items() if count > 1},
        "learned": learned_after(data, before),
    }


def describe_run(
    config: TrainConfig, data: Dataset, model: BaseModel, adapter: Adapter, identity: dict[str, Any], derived: list[str]
) -> RunFacts:
    base = {"name": model.name, "family": model.sizes.family, "fingerprint": model.fingerprint}
    settings = {name: getattr(config, name) for name in RECIPE}
    settings["target_modules"] = list(config.target_modules)  # as it comes back from JSON
    total_steps = config.max_steps or config.epochs * data.windows_an_epoch
    about = {"base_model": base, "songs": len(data.repeats), "settings": settings, "learned": identity["learned"]}
    triggers = sorted({song.trigger for song in data.songs if song.trigger})
    if len(triggers) == 1:
        about["trigger"] = triggers[0]
    elif triggers:
        about["triggers"] = triggers
        warn(f"the songs have several trigger words ({listing(triggers)}); all are learned, each with its songs")
    songs = [
        {"name": song.name, "title": song.title, "frames": song.frames, "caption": song.caption}
        | {"held_out": song not in data.repeats}
        for song in data.songs
    ]
    start = {
        "base_model": base,
        "total_steps": total_steps,
        "adapted_layers": len(adapter.layers),
        "parameters": adapter.gradient.numel(),
        "songs_an_update": min(data.window_size, len(data.turns)),
        "updates_an_epoch": data.windows_an_epoch,
        "trigger": about.get("trigger"),
        "songs": songs,
        "split_is_trusted": identity["learned"]["complete"],
    }
    derived_values = {name: getattr(config, name) for name in derived}
    return RunFacts(identity | {"base_model": base}, settings, total_steps, derived_values, about, start)


def check_peers(peers: Peers, facts: RunFacts) -> None:
    """For one, `auto` may choose fp16 on one card and bf16 on another, whose gradients do not add up."""
    ours = facts.identity | facts.settings | {"base_model": facts.identity["base_model"]["fingerprint"]}
    everyones = peers.gather([ours])
    if different := [name for name in ours if any(theirs[name] != ours[name] for theirs in everyones)]:
        raise InputError(
            f"the processes differ in {listing(different)}; give every machine the same, by flag if need be"
        )


# All of it, in order


@contextlib.contextmanager
def set_up(
    config: TrainConfig,
    decoder: nn.Module | None,
    null_condition: Tensor | None,
    listeners: list[Listener],
    stop: threading.Event | None,
    has_own_loss: bool,
    evaluating: Callable,
) -> Iterator[Run]:
    """Afterwards the locks are released, and a lent decoder is as it was. evaluating: lends the model to previews."""
    with contextlib.ExitStack() as undo:
        # The input. Whatever can be checked is checked before the weights are downloaded or loaded.
        derived = [name for name in (*DERIVED, "precision") if getattr(config, name) in (None, "auto")]
        config = with_absolute_paths(config if decoder is None else base_model.settings_for_lent(decoder, config))
        check_extras(config)
        song_files = undo.enter_context(song_files_in_use(config.tensor_dir))
        preserved_files = undo.enter_context(song_files_in_use(config.preserve_dir)) if config.preserve_dir else []
        source = None
        if decoder is None:
            source = base_model.find_model(config.model, config.checkpoint_dir)
            decoder = base_model.empty_decoder(source)
        sizes = source.config if source else base_model.config_of_lent(decoder)
        songs = trainable_songs(song_files, sizes, config.skip_invalid)
        preserved = trainable_songs(preserved_files, sizes, config.skip_invalid)

        # The device, and the other processes.
        device = choose_device(config.device)
        precision, reason = choose_precision(config.precision, device)
        config = dataclasses.replace(config, precision=precision)
        check_kernels(device, precision, config.optimizer_type)
        undo.enter_context(claimed(device))
        peers = Peers.join(device)

        # What the run starts from. A resumed one no longer needs the adapter of --init-from, which may be gone.
        peers.on_rank_zero(lambda: undo.enter_context(locked(Path(config.output_dir))))
        resumed = peers.on_rank_zero(RunFolder(config).starting_point)
        initial = None
        if config.init_from and not resumed:
            if has_tools():
                import_tool("adapters.choice", "--init-from").tell_choice(Path(config.init_from))
            initial = rebuildable(read_adapter(config.init_from))
            say(f"Starting from {config.init_from}, in its shape and with its targets")
        before = learned_before(config, initial, resumed)
        training, held_out = split(songs, config, before, resumed)
        config = with_defaults(inherited(config, initial, resumed), source, sizes, training, held_out)
        check_hints(songs, config)
        data = Dataset(training, held_out, preserved, sizes, config)
        targets = targets_of(decoder, config, initial, resumed)
        identity = identity_of(config, data, targets, before)
        if resumed:
            check_same_run(resumed, identity, config.allow_changed_songs)
        say(f"Device: {device}, in {precision} ({reason})")
        # The previews' prompts are encoded here, while the device is still empty.
        tools = import_tool("listeners", "the report").Tools(config, device, targets) if has_tools() else None

        # The plan. Conditions are padded with graphs or without, so that it changes no rounding.
        if device.type == "cuda" and config.fast_kernels and is_all_ours(decoder):
            data.padded_rows = padded_sizes(data)
        with_graphs = graphs_apply(config, device, decoder, has_own_loss)
        plan = memory.plan_training(decoder, targets, data, config, device, with_graphs)

        # The frozen model, the adapter on it, and the paths that make them fast and lean.
        with memory.errors_explained(config, device, InputError, "while loading the model"):
            if source:
                int8 = config.quantize == "int8"
                model = base_model.load_model(source, device, DTYPES[precision], int8, plan.offloaded)
            else:
                model = base_model.lent_model(decoder, null_condition, config, device)
            runner = memory.Runner(model, plan, is_all_ours(decoder))
            undo.enter_context(base_model.borrowed(model.decoder, config.gradient_checkpointing))
            # A short song may have more condition rows than tokens.
            tokens = max(max(batch.tokens(sizes), batch.rows) for batch in memory.largest_batches(data).values())
            adapter = undo.enter_context(injected(model.decoder, targets, config, device, model.dtype, tokens))
            if initial:
                adapter.start_from(initial.modules)
            undo.enter_context(memory.transformed(model, runner, config.fast_kernels, config.compile))
        model.decoder.train()

        facts = describe_run(config, data, model, adapter, identity, derived)
        check_peers(peers, facts)
        if resumed:
            facts = accept_resume(resumed, facts)
        progress = Progress(**resumed.record["progress"]) if resumed else Progress()
        # A caller's listener may look at the run's files, so they are written before it hears of them.
        in_background = all(isinstance(listener, Signals) for listener in listeners)
        of_tools = tools.listeners(partial(evaluating, model, adapter), in_background) if tools else []
        events = Events([Console(dataclasses.asdict(config)), *of_tools, *listeners], stop, in_background)
        yield Run(config, data, model, adapter, runner, peers, facts, resumed, progress, RunFolder(config), events)
