"""Train LoRA, DoRA and LoKr adapters for ACE-Step 1.5.

This file is the whole procedure, in reading order:

1. the optimizer, the schedule (LinearLR, then cosine, in a SequentialLR) and the GradScaler;
2. epochs, and the windows of songs that make one update each, with the remainder flushed;
3. one pass: autocast, noising, the loss, backward;
4. the update (unscale, clip, step), and one whole step of the run;
5. validation;
6. `fit`, the loop over these, which also saves (checkpoint.py writes the adapter's safetensors);
7. `train`, which has run_setup.py check the input and load the model, and then calls `fit`.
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

import itertools
import math
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingLR, LinearLR, LRScheduler, SequentialLR

from .base_model import BaseModel, load_decoder
from .checkpoint import load_adapter
from .cli import run_command
from .console import InputError, Listener, RunError, say, warn
from .data import Batch, Dataset, Example, SongLoss, Window, prefetched, to_batch
from .device import seeded
from .injection import Adapter
from .memory import errors_explained, rehearse
from .options import TrainConfig
from .run_folder import Saver, step_line, validation_line
from .run_setup import Run, set_up
from .training_state import EpochEnd, TrainingState, Watchdog, ctrl_c_held_back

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
        return model.velocity(noisy, batch.t, batch.context, batch.conditions, batch.live_rows)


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


def accumulate(batches: list[list[Example]], run: Run, scaler: GradScaler, loss: LossFunction) -> list[SongLoss]:
    """Leaves the gradient of the batches in the adapter. Without graphs, `graphs.run(f, *args)` is just `f(*args)`."""
    model = run.model
    graphs = run.runner.graphs
    run.adapter.gradient.zero_()  # every weight's .grad is a view of this tensor
    losses = []
    for examples in batches:
        batch = to_batch(examples, model.null_condition, model.device)
        run.adapter.draw_dropout(examples[0].seed)
        # A caller's loss or module may draw random numbers, which must come again on resuming.
        with seeded(model.device, examples[0].seed):
            if examples[0].is_preserved:
                losses.append(graphs.run(preservation_pass, batch, model, scaler, run.adapter))
            else:
                losses.append(graphs.run(training_pass, batch, model, scaler, loss, run.config))
    return read_losses(batches, losses)


def read_losses(batches: list[list[Example]], losses: list[Tensor]) -> list[SongLoss]:
    """Reading the losses waits for the device, so it is done once all passes are on their way."""
    song_losses = []
    for examples, batch_losses in zip(batches, losses, strict=True):
        for example, loss in zip(examples, batch_losses.tolist(), strict=True):
            song_losses.append(SongLoss(example.place, example.song, example.t, example.is_preserved, loss))
    return song_losses


# 4. The update


def update(state: TrainingState, max_grad_norm: float, losses_are_finite: bool) -> float | None:
    """Returns the gradient's norm before clipping, or None if the update was skipped because it is not finite."""
    scaler = state.scaler
    weights = list(state.adapter.parameters.values())
    scaler.unscale_(state.optimizer)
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
    scaler.step(state.optimizer)
    scaler.update()
    state.scheduler.step()
    return float(grad_norm)


def step(
    upcoming: Iterator[Window], run: Run, state: TrainingState, watchdog: Watchdog, loss: LossFunction
) -> EpochEnd | None:
    """Accumulates the next window, updates the adapter, and records that."""
    progress = run.progress
    started = time.perf_counter()
    window = next(upcoming)
    losses = run.runner.retry_if_out_of_memory(lambda: accumulate(window.batches, run, state.scaler, loss))

    # Under torchrun, each process has computed only its share of the window.
    losses = sorted(run.peers.gather(losses))
    run.peers.sum_in_place(run.adapter.gradient)
    bad_songs = [one.song for one in losses if not math.isfinite(one.loss)]

    lr = float(state.scheduler.get_last_lr()[0])
    line = None
    with ctrl_c_held_back():  # so that what an interrupt saves is a whole step, with its line of history
        with state.changing():
            grad_norm = update(state, run.config.max_grad_norm, losses_are_finite=not bad_songs)
            if grad_norm is not None:
                line = step_line(progress.epoch + 1, losses, lr, grad_norm, seconds=time.perf_counter() - started)
                run.adapter.update_average(progress.step + 1)
            epoch_end = progress.advance(window.song_count, line["loss"] if line else None, len(run.data.turns))
        if line:
            run.folder.log(progress.step, line)

    if line:
        watchdog.updated(progress.step)
        run.events.emit("step", progress.step, **line)
    else:
        watchdog.skipped(progress.step, [one.song for one in losses], bad_songs)
    return epoch_end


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


def validation_losses(batches: Iterable[list[Example]], run: Run, adapted: bool) -> list[SongLoss]:
    losses = []
    with evaluating(run.model, run.adapter, adapted) as model:
        for examples in batches:
            batch = to_batch(examples, model.null_condition, model.device)
            # The base model is scored only once, which is not worth a graph.
            scored = run.runner.graphs.run(validation_pass, batch, model) if adapted else validation_pass(batch, model)
            losses += read_losses([examples], [scored])
    return losses


def score(run: Run, hinted: bool, adapted: bool) -> list[SongLoss]:
    """The loss of every held-out song at eight noise levels, always with the same noise."""
    batches = partial(run.data.validation_batches, hinted)
    losses = run.runner.retry_if_out_of_memory(lambda: validation_losses(batches(), run, adapted))
    return sorted(run.peers.gather(losses))


def validate(run: Run, score_base: Callable[[bool], list[SongLoss]], saver: Saver, watchdog: Watchdog) -> None:
    """Sets the adapter against the base model, without hints and with, and keeps the best adapter so far."""
    progress = run.progress
    base_losses = score_base(False)
    losses = score(run, hinted=False, adapted=True)
    hinted_base_losses = score_base(True)
    hinted_losses = score(run, hinted=True, adapted=True)
    if not all(math.isfinite(one.loss) for one in losses + base_losses + hinted_losses + hinted_base_losses):
        progress.validated_step = progress.step
        warn(f"the validation at step {progress.step} is not finite. {watchdog.advice()}")
        return
    line = validation_line(losses, base_losses)
    if hinted_losses:
        hinted_line = validation_line(hinted_losses, hinted_base_losses)
        line |= {f"hinted_{name}": hinted_line[name] for name in ("val_loss", "base_val_loss", "gain_error")}
    run.folder.log(progress.step, line)
    run.events.emit("validation", progress.step, **line)
    if progress.is_best(line["val_loss"]):
        saver.save_adapter("best")
    # It counts only now, so that a run that ends before this line validates again when it is resumed.
    with ctrl_c_held_back():
        progress.count_validation(line["val_loss"])


# 6. The loop


def fit(run: Run, loss: LossFunction) -> TrainResult:
    config = run.config
    progress = run.progress
    optimizer = make_optimizer(list(run.adapter.parameters.values()), config)
    scheduler = make_schedule(optimizer, config, run.facts.total_steps, progress.step)
    scaler = make_scaler(run.model.device, config)
    state = TrainingState(run.adapter, optimizer, scheduler, scaler, progress)
    if run.resumed:
        state.restore(run.resumed)
    watchdog = Watchdog(run.adapter.parameters, scaler, progress.step, run.facts.total_steps)
    train_on = partial(accumulate, run=run, scaler=scaler, loss=flow_loss)
    rehearse(run.runner, run.data, run.adapter, optimizer, train_on, partial(validation_losses, run=run, adapted=True))

    # Until here, any failure has left an earlier run in the folder as it was.
    best_still_counts = run.peers.on_rank_zero(lambda: run.folder.begin(run.resumed, run.facts))
    if progress.best_step and not best_still_counts:
        progress.forget_best()
        say("best/ starts again from the next validation")
    saver = Saver(run.folder, state, run.facts, run.resumed, run.events)
    score_base = cache(partial(score, run, adapted=False))
    upcoming = prefetched(windows(run.data, progress.epoch, progress.position))

    with closing(upcoming), saver.guarding(), errors_explained(config, run.model.device, RunError, "during training"):
        epochs_done = progress.epoch + progress.position / len(run.data.turns)
        run.events.emit("start", progress.step, **run.facts.start, epochs_done=epochs_done)
        epoch_end = None
        has_stepped = False
        # The step comes last, because a resumed run may have been interrupted between a step and what follows it.
        while True:
            if progress.is_validation_due(config):
                validate(run, score_base, saver, watchdog)
            saver.save_if_due(epoch_end)
            if epoch_end:
                run.events.emit("epoch", progress.step, epoch=epoch_end.epoch, loss=epoch_end.mean_loss)
            is_asked_to_stop = has_stepped and run.peers.any(run.events.should_stop())
            if progress.is_complete(config) or is_asked_to_stop:
                break
            epoch_end = step(upcoming, run, state, watchdog, loss)
            has_stepped = True

        if progress.is_complete(config) and not progress.step:
            raise RunError(f"every update was skipped, so nothing was learned. {watchdog.advice()}")
        path = run.peers.on_rank_zero(saver.finish)
    return TrainResult(progress.step, path, progress.is_complete(config))


# 7. The way in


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
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        set_up(config, decoder, null_condition, list(listeners), stop, loss is not flow_loss, evaluating) as run,
    ):
        return fit(run, loss)


def main() -> int:
    return run_command(sys.argv[1:], train)


if __name__ == "__main__":
    sys.exit(main())
