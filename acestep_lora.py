"""Train LoRA, DoRA and LoKr adapters for ACE-Step 1.5.

This file is the whole procedure, in reading order:

1. the optimizer, the schedule (LinearLR, then cosine, in a SequentialLR) and the GradScaler;
2. epochs, and the windows of songs that make one update each, with the remainder flushed;
3. one pass: autocast, noising, the loss, backward;
4. the update: unscale, clip, step;
5. validation;
6. `fit`, the loop over these, which also saves (checkpoint.py writes the adapter's safetensors);
7. `train`, which checks the input, sets everything up and calls `fit`.
"""

import os
import sys

if not __package__:
    # This block is no part of training. It lets the relative imports below work without an installed package,
    # so that our `data` and `checkpoint` never shadow a host repository's modules of those names.
    __path__ = [os.path.dirname(os.path.abspath(__file__))]
    __package__ = __name__
    if __spec__ is not None:
        __package__ = __spec__.name
        __spec__.submodule_search_locations = __path__
        sys.modules.setdefault(__package__, sys.modules[__name__])

import dataclasses
import itertools
import math
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingLR, LinearLR, LRScheduler, SequentialLR

from .base_model import (
    BaseModel,
    borrowed,
    config_of_lent,
    empty_decoder,
    find_model,
    lent_model,
    load_decoder,
    load_model,
    settings_for_lent,
)
from .checkpoint import load_adapter
from .cli import check_extras, has_tools, import_tool, run_command
from .console import Console, InputError, Listener, RunError, say, warn
from .data import Batch, Dataset, Example, SongLoss, Window, prefetched, to_batch
from .device import DTYPES, Peers, check_kernels, choose_device, choose_precision, claimed, peak_memory, seeded
from .fast import Graphs, graphs_apply
from .files import locked
from .injection import Adapter, injected
from .memory import Runner, errors_explained, optimizer_bytes, plan_training, transformed
from .options import DERIVED, TrainConfig, with_absolute_paths
from .run_folder import RunFolder, Saver, step_line, validation_line
from .run_setup import (
    RunFacts,
    accept_resume,
    check_peers,
    check_same_run,
    describe_run,
    held_out_names,
    identity_of,
    initial_adapter,
    targets_of,
    with_defaults,
)
from .song_files import song_files_in_use, trainable_songs
from .training_state import Checkpoint, Events, Progress, TrainingState, Watchdog, ctrl_c_held_back

__all__ = ["InputError", "RunError", "TrainConfig", "TrainResult", "load_adapter", "load_decoder", "train"]

LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class TrainResult:
    steps: int
    adapter_path: Path  # final/, or the checkpoint of a run that was asked to stop
    finished: bool


# 1. The optimizer, the schedule and the scaler


def make_optimizer(weights: list[Tensor], config: TrainConfig) -> Optimizer:
    assert config.lr is not None
    if config.optimizer_type == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(weights, lr=config.lr, weight_decay=config.weight_decay)
    # On MPS, the fused kernel does not take a GradScaler's arguments in every version of torch.
    fused = weights[0].device.type in ("cpu", "cuda", "xpu")
    return AdamW(weights, lr=config.lr, weight_decay=config.weight_decay, fused=fused)


def make_schedule(optimizer: Optimizer, config: TrainConfig, total_steps: int, steps_done: int) -> LRScheduler:
    """The rate rises from a tenth of its peak, and then falls to a hundredth."""
    assert config.lr is not None
    warmup_steps = min(config.warmup_steps, max(1, total_steps // 10))
    later_steps = max(1, total_steps - warmup_steps)
    scheduler: LRScheduler
    if config.scheduler_type == "cosine":
        scheduler = CosineAnnealingLR(optimizer, T_max=later_steps, eta_min=0.01 * config.lr)
    elif config.scheduler_type == "linear":
        scheduler = LinearLR(optimizer, start_factor=1.0, end_factor=0.01, total_iters=later_steps)
    else:
        scheduler = ConstantLR(optimizer, factor=1.0)
    if warmup_steps:
        warmup = LinearLR(optimizer, start_factor=0.1, total_iters=warmup_steps)
        scheduler = SequentialLR(optimizer, [warmup, scheduler], milestones=[warmup_steps])
    # On resuming, the steps are replayed. A loaded schedule would keep its old length, and rise again beyond it.
    with warnings.catch_warnings(action="ignore"):  # torch warns of steps that come before the optimizer's
        for _ in range(steps_done):
            scheduler.step()
    return scheduler


def make_scaler(device: torch.device, config: TrainConfig) -> GradScaler:
    """Small gradients vanish in fp16, the default on MPS and older cards, unless the loss is scaled up.

    In bf16 and fp32 the scaler is disabled, and its calls pass straight through.
    """
    scaler = GradScaler(device.type, enabled=config.precision == "fp16")
    # It sets itself up at its first use, which must also happen in a process whose first window holds no song.
    scaler.scale(torch.zeros((), device=device))
    return scaler


# 2. Epochs and windows


def windows(data: Dataset, first_epoch: int, position: int) -> Iterator[Window]:
    """The songs of each update: batch size x accumulation x processes of them, epoch after epoch."""
    for epoch in itertools.count(first_epoch):
        turns = data.shuffled_turns(epoch)
        while position + data.window_size <= len(turns):
            yield data.load_window(turns[position : position + data.window_size], epoch, position)
            position += data.window_size
        # The remainder is flushed: the songs left over make a shorter window, with an update of their own.
        remainder = turns[position:]
        if remainder:
            yield data.load_window(remainder, epoch, position)
        position = 0


# 3. One pass, and the passes of a window


def noised(clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    """clean, noise: [B, T, 64]; t: [B], where 1 is pure noise."""
    return torch.lerp(clean, noise, t[:, None, None])


def flow_loss(prediction: Tensor, target: Tensor, t: Tensor) -> Tensor:
    """prediction, target: [B, T, 64] in fp32; t: [B]. Each song's mean squared error: [B]."""
    return (prediction - target).square().mean((1, 2))


def min_snr_weight(t: Tensor, gamma: float) -> Tensor:
    """min(snr, gamma) / snr, written so that it is 1 at t = 1, where the snr is 0."""
    snr = ((1 - t) / t).square()
    return (gamma / snr).clamp(max=1)


def autocast(model: BaseModel) -> torch.autocast:
    if model.dtype == torch.float32:
        return torch.autocast(model.device.type, enabled=False)
    # A CUDA graph cannot use autocast's cache of converted weights.
    return torch.autocast(model.device.type, model.dtype, cache_enabled=False)


def predict(batch: Batch, model: BaseModel) -> Tensor:
    """The velocity from the clean latents towards the noise, as the model sees it: [B, T, 64] in fp32."""
    with autocast(model):
        noisy = noised(batch.clean, batch.noise, batch.t)
        return model.velocity(noisy, batch.t, batch.context, batch.conditions)


def training_pass(
    batch: Batch, model: BaseModel, scaler: GradScaler, loss: LossFunction, config: TrainConfig
) -> Tensor:
    """Adds the batch's share of the window's mean loss to the gradient. Returns each song's loss."""
    losses = loss(predict(batch, model), batch.noise - batch.clean, batch.t)
    if losses.shape != batch.t.shape:
        raise RunError(f"the loss function returned the shape {list(losses.shape)}; return one value for each song")
    if config.loss_weighting == "min_snr":
        losses = losses * min_snr_weight(batch.t, config.snr_gamma)
    part_of_window_loss = (losses * batch.share).sum()  # a share is 1 / the number of examples in the window
    scaler.scale(part_of_window_loss).backward()
    return losses.detach()


def preservation_pass(batch: Batch, model: BaseModel, scaler: GradScaler, adapter: Adapter) -> Tensor:
    """The same for songs of --preserve-dir, whose target is the base model's own prediction."""
    with torch.no_grad(), adapter.disabled():
        target = predict(batch, model)
    losses = flow_loss(predict(batch, model), target, batch.t)
    part_of_window_loss = (losses * batch.share).sum()  # these shares include --preserve-weight
    scaler.scale(part_of_window_loss).backward()
    return losses.detach()


def accumulate(
    window: Window,
    model: BaseModel,
    adapter: Adapter,
    scaler: GradScaler,
    graphs: Graphs,
    loss: LossFunction,
    config: TrainConfig,
) -> list[SongLoss]:
    """Leaves the gradient of the window in the adapter. Without graphs, `graphs.run(f, *args)` is just `f(*args)`."""
    adapter.gradient.zero_()  # every weight's .grad is a view of this tensor
    losses = []
    for examples in window.batches:
        batch = to_batch(examples, model.null_condition, model.device)
        adapter.draw_dropout(examples[0].dropout_seed)
        # A caller's loss or module may draw random numbers, which must come again on resuming.
        with seeded(model.device, examples[0].dropout_seed):
            if examples[0].is_preserved:
                losses.append(graphs.run(preservation_pass, batch, model, scaler, adapter))
            else:
                losses.append(graphs.run(training_pass, batch, model, scaler, loss, config))
    return read_losses(window.batches, losses)


def read_losses(batches: list[list[Example]], losses: list[Tensor]) -> list[SongLoss]:
    """Reading the losses waits for the device, so it is done once all passes are on their way."""
    song_losses = []
    for examples, batch_losses in zip(batches, losses, strict=True):
        for example, loss in zip(examples, batch_losses.tolist(), strict=True):
            song_losses.append(SongLoss(example.place, example.song, example.t, example.is_preserved, loss))
    return song_losses


# 4. The update


def update(
    weights: list[Tensor],
    optimizer: Optimizer,
    scheduler: LRScheduler,
    scaler: GradScaler,
    max_grad_norm: float,
    losses_are_finite: bool,
) -> float | None:
    """Returns the gradient's norm before clipping, or None if the update was skipped because it is not finite."""
    scaler.unscale_(optimizer)
    if not losses_are_finite:
        # The scale stays, since the fault is in the forward pass. Halving it each time would end in zero gradients.
        scaler.update(new_scale=scaler.get_scale())
        return None
    grad_norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
    if not grad_norm.isfinite():
        scaler.update()
        return None
    if max_grad_norm:
        nn.utils.clip_grads_with_norm_(weights, max_grad_norm, grad_norm)
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    return float(grad_norm)


# 5. Validation


@contextmanager
def evaluating(model: BaseModel, adapter: Adapter, adapted: bool) -> Iterator[BaseModel]:
    """Inside, the model is the base model, or has the adapter that would be saved now."""
    weights = adapter.averaged() if adapted else adapter.disabled()
    model.decoder.eval()
    try:
        with weights, torch.no_grad(), autocast(model), seeded(model.device, 0):
            yield model
    finally:
        model.decoder.train()


def validation_pass(batch: Batch, model: BaseModel) -> Tensor:
    return flow_loss(predict(batch, model), batch.noise - batch.clean, batch.t)


def held_out_losses(
    batches: Iterable[list[Example]], model: BaseModel, adapter: Adapter, graphs: Graphs, adapted: bool
) -> list[SongLoss]:
    song_losses = []
    with evaluating(model, adapter, adapted):
        for examples in batches:
            batch = to_batch(examples, model.null_condition, model.device)
            # The base model is scored only once, which is not worth a graph.
            losses = graphs.run(validation_pass, batch, model) if adapted else validation_pass(batch, model)
            song_losses += read_losses([examples], [losses])
    return song_losses


def validate(
    data: Dataset, model: BaseModel, adapter: Adapter, runner: Runner, peers: Peers, adapted: bool
) -> list[SongLoss]:
    """The loss of every held-out song at eight noise levels, always with the same noise."""
    song_losses = runner.retry_if_out_of_memory(
        lambda: held_out_losses(data.validation_batches(), model, adapter, runner.graphs, adapted)
    )
    return sorted(peers.gather(song_losses))


# 6. The loop


def fit(
    config: TrainConfig,
    model: BaseModel,
    adapter: Adapter,
    data: Dataset,
    runner: Runner,
    peers: Peers,
    facts: RunFacts,
    resumed: Checkpoint | None,
    events: Events,
    loss: LossFunction,
) -> TrainResult:
    weights = list(adapter.parameters.values())
    progress = Progress(**resumed.record["progress"]) if resumed else Progress()
    optimizer = make_optimizer(weights, config)
    scheduler = make_schedule(optimizer, config, facts.total_steps, progress.step)
    scaler = make_scaler(model.device, config)
    state = TrainingState(adapter, optimizer, scaler, progress)
    if resumed:
        state.restore(resumed)
    watchdog = Watchdog(adapter.parameters, scaler, progress.step, facts.total_steps)
    rehearse(config, model, state, data, runner)

    # Until here, any failure has left an earlier run in the folder as it was.
    folder = RunFolder(config)
    best_still_counts = peers.on_rank_zero(lambda: folder.begin(resumed, facts))
    if progress.best_step and not best_still_counts:
        progress.forget_best()
        say("best/ starts again from the next validation")
    saver = Saver(folder, state, facts, resumed, events)

    validate_base = cache(lambda: validate(data, model, adapter, runner, peers, adapted=False))

    def validate_if_due() -> None:
        if not progress.is_validation_due(config):
            return
        base_losses = validate_base()
        song_losses = validate(data, model, adapter, runner, peers, adapted=True)
        if not all(math.isfinite(one.loss) for one in song_losses + base_losses):
            progress.validated_step = progress.step
            warn(f"the validation at step {progress.step} is not finite. {watchdog.advice()}")
            return
        line = validation_line(song_losses, base_losses)
        if progress.is_best(line["val_loss"]):
            saver.save_adapter("best")
        with ctrl_c_held_back():
            folder.log(progress.step, line)
            progress.count_validation(line["val_loss"])
        events.emit("validation", progress.step, **line)

    upcoming = prefetched(windows(data, progress.epoch, progress.position))
    with closing(upcoming), saver.guarding(), errors_explained(config, model.device, RunError, "during training"):
        events.emit("start", progress.step, **facts.start)
        if resumed and not folder.holds(resumed):  # from now on, this folder must be enough to go on
            saver.save_checkpoint(temporary=True)
        validate_if_due()  # an interrupt may have come between a step and its validation
        while not progress.is_complete(config):
            started = time.perf_counter()
            window = next(upcoming)
            epoch = progress.epoch + 1
            lr = float(scheduler.get_last_lr()[0])

            accumulate_window = partial(accumulate, window, model, adapter, scaler, runner.graphs, loss, config)
            song_losses = runner.retry_if_out_of_memory(accumulate_window)

            # Under torchrun, each process has computed only its share of the window.
            song_losses = sorted(peers.gather(song_losses))
            peers.sum_in_place(adapter.gradient)
            bad_songs = [one.song for one in song_losses if not math.isfinite(one.loss)]

            with ctrl_c_held_back():  # so that what an interrupt saves is a whole step, with its line of history
                with state.changing():
                    grad_norm = update(weights, optimizer, scheduler, scaler, config.max_grad_norm, not bad_songs)
                    if grad_norm is None:
                        progress.skipped += 1
                    else:
                        line = step_line(epoch, song_losses, lr, grad_norm, seconds=time.perf_counter() - started)
                        progress.count_step(window.song_count, line["loss"])
                        adapter.update_average(progress.step)
                    epoch_end = progress.advance(window.song_count, epoch_length=len(data.turns))
                if grad_norm is not None:
                    folder.log(progress.step, line)

            if grad_norm is None:
                watchdog.skipped(progress.step, [one.song for one in song_losses], bad_songs)
            else:
                watchdog.updated(progress.step)
                events.emit("step", progress.step, **line)

            validate_if_due()

            due_by_steps = config.save_every_steps and progress.step % config.save_every_steps == 0
            due_by_epochs = epoch_end and epoch % config.save_every == 0
            if progress.step and (due_by_steps or due_by_epochs):
                saver.save_checkpoint()
            elif progress.step and saver.is_overdue():
                saver.save_checkpoint(temporary=True)
            saver.report_written()

            if epoch_end:
                events.emit("epoch", progress.step, epoch=epoch, loss=epoch_end.mean_loss)
            if peers.any(events.should_stop()):
                break

        finished = progress.is_complete(config)
        if finished and not progress.step:
            raise RunError(f"every update was skipped, so nothing was learned. {watchdog.advice()}")
        saver.save_checkpoint()
        if finished:
            saver.save_adapter("final")
        path = peers.on_rank_zero(lambda: saver.finish(finished))
    return TrainResult(progress.step, path, finished)


def rehearse(config: TrainConfig, model: BaseModel, state: TrainingState, data: Dataset, runner: Runner) -> None:
    """Tries the heaviest batch, so that a song that cannot fit fails now and not an hour in. Then starts the graphs."""
    adapter = state.adapter
    graphs = runner.graphs

    def gradient_of(window: Window) -> list[SongLoss]:
        return accumulate(window, model, adapter, state.scaler, graphs, flow_loss, config)

    def results_of_every_pass() -> list[Tensor]:
        song_losses = gradient_of(data.rehearsal_window(thorough=True))
        two_batches = itertools.islice(data.validation_batches(), 2)
        song_losses += held_out_losses(two_batches, model, adapter, graphs, adapted=True)
        return [torch.tensor([one.loss for one in song_losses]), adapter.gradient.to("cpu", copy=True)]

    window = data.rehearsal_window(thorough=False)
    with errors_explained(config, model.device, InputError, f"on the longest song, {window.batches[0][0].song}"):
        # The optimizer makes its state at the first update, so a stand-in takes that memory until then.
        future_bytes = 0 if state.optimizer.state else optimizer_bytes(adapter.gradient.numel(), config)
        stand_in = torch.empty(future_bytes, dtype=torch.uint8, device=model.device)
        # On a CPU a rehearsal takes minutes, and is of no use if the first update holds every song.
        if model.device.type != "cpu" or data.windows_an_epoch > 1 or config.compile:
            runner.retry_if_out_of_memory(lambda: gradient_of(window))
        if runner.plan.graphs and not runner.plan.offloaded:
            graphs.start(results_of_every_pass)
        del stand_in
    say(f"Speed: {', '.join(runner.paths)}, {'with' if graphs.recorder else 'without'} CUDA graphs")


# 7. Setting up


def train(
    config: TrainConfig,
    decoder: nn.Module | None = None,
    null_condition: Tensor | None = None,
    *,
    listeners: Iterable[Listener] = (),
    loss: LossFunction = flow_loss,
    stop: threading.Event | None = None,
) -> TrainResult:
    """Trains an adapter, and raises InputError before the first step or RunError after it.

    decoder: a module that is already loaded, in place of `config.model`. It comes back without the adapter.
    null_condition: that model's `null_condition_emb`, for condition dropout.
    listeners: each is called with every event, a plain dict, and may return True to stop the run.
    loss: (prediction [B, T, 64], target [B, T, 64], t [B]) -> one loss a song [B].
    stop: once it is set, from any thread, the run finishes its step, saves and returns.
    """
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as undo:
        # The input. Whatever can be checked is checked before the weights are downloaded or loaded.
        derived = [name for name in DERIVED if getattr(config, name) in (None, "auto")]
        config = with_absolute_paths(config if decoder is None else settings_for_lent(decoder, config))
        check_extras(config)
        song_files = undo.enter_context(song_files_in_use(config.tensor_dir))
        preserved_files = undo.enter_context(song_files_in_use(config.preserve_dir)) if config.preserve_dir else []
        source = None
        if decoder is None:
            source = find_model(config.model, config.checkpoint_dir)
            decoder = empty_decoder(source)
        sizes = source.config if source else config_of_lent(decoder)
        songs = trainable_songs(song_files, sizes, config.skip_invalid)
        preserved = trainable_songs(preserved_files, sizes, config.skip_invalid)

        # The device, and the other processes.
        device = choose_device(config.device)
        config.precision, reason = choose_precision(config.precision, device)
        check_kernels(device, config.precision, config.optimizer_type)
        undo.enter_context(claimed(device))
        peers = Peers.join(device)

        # What the run starts from.
        peers.on_rank_zero(lambda: undo.enter_context(locked(Path(config.output_dir))))
        resumed = peers.on_rank_zero(RunFolder(config).starting_point)
        initial = initial_adapter(config, resumed)
        config = with_defaults(config, source, sizes, initial, resumed)
        data = Dataset(songs, held_out_names(songs, config, resumed), preserved, sizes, config)
        config.val_every = data.validation_interval()
        targets = targets_of(decoder, config, initial, resumed)
        identity = identity_of(config, data, targets)
        if resumed:
            check_same_run(resumed, identity, config.allow_changed_songs)
        say(f"Device: {device}, in {config.precision} ({reason})")
        # The previews' prompts are encoded here, while the device is still empty.
        tools = import_tool("listeners", "the report").Tools(config, device) if has_tools() else None

        # The frozen model, the adapter on it, and the paths that make them fast and lean.
        with_graphs = graphs_apply(config, device, decoder, has_own_loss=loss is not flow_loss)
        if with_graphs:
            data.songs_a_batch = 1  # the update is the same, and there are fewer shapes to capture
        plan = plan_training(decoder, targets, data, config, device, with_graphs)
        with errors_explained(config, device, InputError, "while loading the model"):
            if source:
                model = load_model(source, device, DTYPES[config.precision], config.quantize == "int8", plan.offloaded)
            else:
                model = lent_model(decoder, null_condition, config, device)
            undo.enter_context(borrowed(model.decoder, config.gradient_checkpointing))
            tokens = data.most_tokens(sizes)
            adapter = undo.enter_context(injected(model.decoder, targets, config, device, model.dtype, tokens))
            if initial:
                adapter.start_from(initial.modules)
            runner = undo.enter_context(transformed(model, plan, config.compile))
        model.decoder.train()

        facts = describe_run(config, data, model, adapter, identity, derived)
        check_peers(peers, facts)
        if resumed:
            accept_resume(resumed, facts)
        console = Console(dataclasses.asdict(config), partial(peak_memory, device))
        tool_listeners = tools.listeners(partial(evaluating, model, adapter), in_background=False) if tools else []
        events = Events([console, *tool_listeners, *listeners], stop)
        return fit(config, model, adapter, data, runner, peers, facts, resumed, events, loss)


def main() -> int:
    return run_command(sys.argv[1:], train)


if __name__ == "__main__":
    sys.exit(main())
