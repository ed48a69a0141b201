"""Train LoRA, DoRA and LoKr adapters for ACE-Step 1.5.

This file is the whole procedure, in reading order:

1. the objective: noising, autocast, the loss and backward;
2. the optimizer, the schedule (LinearLR, then cosine, in a SequentialLR) and the GradScaler;
3. one update: accumulation with the remainder flushed, unscaling, clipping and the step;
4. validation against the base model;
5. `fit`, the loop over these, which also saves;
6. the engine, which says how passes are run, and the exchange between torchrun's processes;
7. setting a run up;
8. showing it;
9. `train`, and the command line.
"""

import os
import sys

if not __package__:
    # This block is no part of training. It lets the relative imports below work without an installed package,
    # so that our `data` and `checkpoint` never shadow a host repository's modules of those names.
    __path__ = [os.path.dirname(os.path.abspath(__file__))]
    __package__ = __spec__.name if __spec__ else __name__
    if __spec__:
        __spec__.submodule_search_locations = __path__
    sys.modules.setdefault(__package__, sys.modules[__name__])
    sys.modules[f"{__package__}.acestep_lora"] = sys.modules[__name__]

import dataclasses
import importlib
import io
import itertools
import math
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingLR, LinearLR, LRScheduler, SequentialLR
from torch.utils.checkpoint import checkpoint as recomputed  # importing our checkpoint.py takes that name

from .checkpoint import (
    AdapterWeights,
    Checkpoint,
    Progress,
    State,
    accept_resume,
    check_same_run,
    inherited,
    read_adapter,
)
from .data import (
    NOTHING_LEARNED,
    Batch,
    Dataset,
    Example,
    Learned,
    Song,
    SongLoss,
    check_family,
    check_hints,
    identity_of,
    read_songs,
    silence_for,
    split_songs,
    to_batch,
    total_steps_of,
    usable_songs,
    with_length,
)
from .decoder import (
    BaseModel,
    Decoder,
    ModelConfig,
    Source,
    empty_decoder,
    external_config,
    find_model,
    frozen,
    load_model,
    settings_for_external,
    wrap_external_decoder,
)
from .injection import Adapter, attach, injected, targets_of
from .run_folder import (
    RunFolder,
    find_adapter,
    learned_record,
    locked,
    recommended_save,
    run_dir_for_adapter,
    run_dir_for_checkpoint,
    saved_step,
)
from .runtime import (
    DTYPES,
    TRAINS_ALONE,
    InputError,
    RunError,
    Signals,
    all_gather,
    choose_device,
    choose_precision,
    defer_interrupt,
    format_command,
    join_processes,
    listing,
    on_rank_zero,
    process_info,
    progress_bar,
    read_json,
    release_freed_memory,
    say,
    seeded,
    select_device,
    user_path,
    warn,
    write_line,
)
from .settings import (
    CONFIG_FILE,
    DERIVED,
    RECIPE,
    TrainConfig,
    __version__,
    check_kernels,
    flag,
    parse_flags,
    require_optimizer,
    settings_of,
    with_absolute_paths,
    with_recipe,
)

__all__ = [
    "InputError",
    "RunError",
    "TrainConfig",
    "TrainResult",
    "__version__",
    "load_adapter",
    "load_decoder",
    "train",
]

MAX_SKIPS_IN_A_ROW = 5
SAFETY_SECONDS = 9 * 60  # between saves, so that with the step in progress a kill loses about ten minutes at most

Event = dict[str, Any]
Listener = Callable[[Event], object]
LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
AnyModule = TypeVar("AnyModule", bound=nn.Module)


@dataclass(frozen=True)
class TrainResult:
    steps: int
    adapter_path: Path | None  # the advised save, or a stopped run's checkpoint. None if every save does harm
    finished: bool


@dataclass
class Run:
    """All that the loop works with."""

    config: TrainConfig  # with every setting decided
    data: Dataset
    model: BaseModel
    adapter: Adapter
    loss: LossFunction
    state: State  # the optimizer, the scaler and the progress
    scheduler: LRScheduler
    engine: "Engine"
    folder: RunFolder
    record: dict[str, Any]  # what its checkpoints record of it
    about: dict[str, Any]  # what its adapters record
    listeners: list[Listener]
    stop: threading.Event | None
    base_losses: dict[bool, list[SongLoss]] = field(default_factory=dict)  # in validation, without hints and with
    is_asked_to_stop: bool = False
    skips_in_a_row: int = 0
    saved_at: float = 0.0

    def emit(self, event: str, **values: Any) -> None:
        for listener in self.listeners:
            answer = listener({"event": event, "step": self.state.progress.step, **values})
            # Only a truth value counts, because a listener may end with a call that returns something else.
            if (isinstance(answer, bool | np.bool_) or getattr(answer, "dtype", None) is torch.bool) and answer:
                self.is_asked_to_stop = True

    def log(self, line: dict[str, Any]) -> None:
        if process_info().rank == 0:
            self.folder.log({"step": self.state.progress.step, **line})


# 1. The objective


def add_noise(clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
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


def predict(model: BaseModel, batch: Batch) -> Tensor:
    """The velocity from the clean latents towards the noise, as the model sees it: [B, T, 64] in fp32."""
    with autocast(model):
        noisy = add_noise(batch.clean, batch.noise, batch.t)
        return model.velocity(noisy, batch.t, batch.context, batch.conditions)


def training_pass(run: Run, batch: Batch) -> Tensor:
    """Adds the batch's share of the update's mean loss to the gradient. Returns each song's loss: [B]."""
    if batch.is_preserved:  # songs of --preserve-dir, whose target is the base model's own prediction
        with torch.no_grad(), run.adapter.disabled():
            target = predict(run.model, batch)
        losses = flow_loss(predict(run.model, batch), target, batch.t)
    else:
        losses = run.loss(predict(run.model, batch), batch.noise - batch.clean, batch.t)
        if losses.shape != batch.t.shape:
            raise RunError(f"the loss function returned the shape {list(losses.shape)}; return one value for each song")
        if run.config.loss_weighting == "min_snr":
            losses = losses * min_snr_weight(batch.t, run.config.snr_gamma)
    run.state.scaler.scale((losses * batch.loss_weight).sum()).backward()
    return losses.detach()


# 2. The optimizer, the schedule and the scaler


def make_optimizer(weights: list[Tensor], config: TrainConfig) -> Optimizer:
    assert config.lr is not None
    if config.optimizer_type == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(weights, lr=config.lr, weight_decay=config.weight_decay)
    if config.optimizer_type == "prodigy":
        from prodigyopt import Prodigy

        return Prodigy(weights, lr=config.lr, weight_decay=config.weight_decay)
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
    # It sets itself up at its first use, which must also happen in a process whose first update holds no song.
    scaler.scale(torch.zeros((), device=device))
    return scaler


# 3. One update


def updates(data: Dataset, first_epoch: int, position: int) -> Generator[list[Example], None, None]:
    """The examples of each update: batch size x accumulation x processes songs, epoch after epoch."""
    for epoch in itertools.count(first_epoch):
        items = data.shuffled_items(epoch)
        # The remainder is flushed: an epoch's last songs are just a shorter slice, with an update of their own.
        for start in range(position, len(items), data.songs_per_update):
            yield data.training_examples(items[start : start + data.songs_per_update], epoch, start)
        position = 0


def accumulate(run: Run, examples: list[Example]) -> list[SongLoss]:
    """Leaves the gradient of the update's mean loss in the adapter."""
    run.adapter.gradient.zero_()
    losses = run.engine.run(training_pass, run, examples)
    if process_info().world_size > 1:  # each process has computed its share of the update
        dist.all_reduce(run.adapter.gradient)
    return sorted(all_gather(losses))


def apply_gradient(run: Run, losses_are_finite: bool) -> float | None:
    """Returns the gradient's norm before clipping, or None if the update was skipped because it is not finite."""
    optimizer, scaler = run.state.optimizer, run.state.scaler
    weights = list(run.adapter.weights.values())
    scaler.unscale_(optimizer)
    if not losses_are_finite:
        # The scale stays, since the fault is in the forward pass. Halving it each time would end in zero gradients.
        scaler.update(new_scale=scaler.get_scale())
        return None
    grad_norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
    if not grad_norm.isfinite():
        scaler.update()
        return None
    if run.config.max_grad_norm:
        nn.utils.clip_grads_with_norm_(weights, run.config.max_grad_norm, grad_norm)
    scaler.step(optimizer)
    scaler.update()
    run.scheduler.step()
    return float(grad_norm)


def train_step(run: Run, upcoming: Iterator[list[Example]]) -> dict[str, Any] | None:
    """Makes the next update and records it. Returns the values of the `epoch` event, if that ends an epoch."""
    progress = run.state.progress
    started = time.perf_counter()
    losses = accumulate(run, next(upcoming))
    bad_songs = [one.song for one in losses if not math.isfinite(one.loss)]
    songs = min(run.data.songs_per_update, len(run.data.epoch_items) - progress.position)
    group = run.state.optimizer.param_groups[0]
    lr = float(group["lr"] * group.get("d", 1))  # Prodigy's rate multiplies its own step size, d

    line = None
    with defer_interrupt(), run.state.updating():
        grad_norm = apply_gradient(run, losses_are_finite=not bad_songs)
        if grad_norm is not None:
            line = step_line(progress.epoch + 1, losses, lr, grad_norm, seconds=time.perf_counter() - started)
            run.adapter.update_ema(progress.step + 1)
        epoch_end = progress.advance(songs, line["loss"] if line else None, len(run.data.epoch_items))
        if line:
            run.log(line)

    if line:
        run.skips_in_a_row = 0
        run.emit("step", **line)
    else:
        report_skip(run, bad_songs)
    return epoch_end


def step_line(epoch: int, losses: list[SongLoss], lr: float, grad_norm: float, seconds: float) -> dict[str, Any]:
    learned = [one for one in losses if not one.is_preserved]
    line: dict[str, Any] = {"epoch": epoch, "loss": mean_loss(learned), "lr": lr, "grad_norm": grad_norm}
    line["draws"] = [[one.song, round(one.t, 4), round(one.loss, 5)] for one in learned]
    if preserved := [one for one in losses if one.is_preserved]:
        line["preserve_loss"] = mean_loss(preserved)
    return line | {"seconds": seconds}


def mean_loss(losses: Iterable[SongLoss]) -> float:
    return fmean(one.loss for one in losses)


def report_skip(run: Run, bad_songs: list[str]) -> None:
    """Tells of an update that was not made, and ends the run after a streak of them."""
    scaler = run.state.scaler
    skipped = f"skipped the update after step {run.state.progress.step}"
    if scaler.is_enabled() and not bad_songs and scaler.get_scale() >= 1:
        say(f"The GradScaler {skipped} and lowered its scale, which is normal now and then")
        return
    cause = (
        f"the loss is not finite for {listing(dict.fromkeys(bad_songs))}" if bad_songs else "the gradient is not finite"
    )
    warn(f"{skipped}: {cause}")
    run.skips_in_a_row += 1
    if run.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
        raise RunError(
            f"training diverged: {MAX_SKIPS_IN_A_ROW} updates in a row were not finite. {overflow_advice(run)}"
        )


def overflow_advice(run: Run) -> str:
    wider = "--precision bf16 or fp32, since fp16 overflows easily, or " if run.config.precision == "fp16" else ""
    return f"Try {wider}a lower --lr, from an earlier checkpoint if need be"


# 4. Validation


@contextmanager
def evaluating(run: Run, adapted: bool) -> Iterator[BaseModel]:
    """Inside, the model is the base model, or has the adapter that would be saved now."""
    weights = run.adapter.using_ema() if adapted else run.adapter.disabled()
    run.model.decoder.eval()
    try:
        with weights, torch.no_grad(), autocast(run.model), seeded(run.model.device, 0):
            yield run.model
    finally:
        run.model.decoder.train()


def validation_pass(run: Run, batch: Batch) -> Tensor:
    return flow_loss(predict(run.model, batch), batch.noise - batch.clean, batch.t)


def validation_losses(run: Run, hinted: bool, adapted: bool) -> list[SongLoss]:
    """Each validated song's loss at eight timesteps, always with the same noise."""
    losses = []
    with evaluating(run, adapted):
        for examples in run.data.validation_examples(hinted):
            losses += run.engine.run(validation_pass, run, examples)
    return sorted(all_gather(losses))


def validation_metrics(losses: list[SongLoss], base_losses: list[SongLoss]) -> dict[str, Any]:
    """Both lists hold the same songs, noise and timesteps, so their differences are paired."""

    def by(column: str) -> list[list]:
        rows = []
        for value in dict.fromkeys(getattr(one, column) for one in losses):
            ours = mean_loss(one for one in losses if getattr(one, column) == value)
            base = mean_loss(one for one in base_losses if getattr(one, column) == value)
            rows.append([value, ours, base])
        return rows

    gains = [base.loss - ours.loss for ours, base in zip(losses, base_losses, strict=True)]
    return {
        "val_loss": mean_loss(losses),
        "base_val_loss": mean_loss(base_losses),
        "by_time": by("t"),
        "by_song": by("song"),
        "gain_error": stdev(gains) / math.sqrt(len(gains)),
    }


def validate_if_due(run: Run) -> None:
    """Sets the adapter against the base model, without hints and with, and keeps the best adapter so far."""
    progress = run.state.progress
    every = run.config.val_every
    if not every or progress.validated_step == progress.step or (progress.step % every and not is_complete(run)):
        return
    base = run.base_losses or {hinted: validation_losses(run, hinted, adapted=False) for hinted in (False, True)}
    run.base_losses = base
    ours = {hinted: validation_losses(run, hinted, adapted=True) for hinted in (False, True)}
    if not all(math.isfinite(one.loss) for losses in (*ours.values(), *base.values()) for one in losses):
        if is_complete(run) and not progress.best_step and all(math.isfinite(one.loss) for one in base[False]):
            raise RunError(f"training diverged: no validation of the adapter was finite. {overflow_advice(run)}")
        progress.validated_step = progress.step
        warn(f"the validation at step {progress.step} is not finite. {overflow_advice(run)}")
        return
    line = validation_metrics(ours[False], base[False]) | {"held_out": bool(run.data.held_out)}
    if ours[True]:
        with_hints = validation_metrics(ours[True], base[True])
        line |= {f"hinted_{name}": with_hints[name] for name in ("val_loss", "base_val_loss", "gain_error")}
    run.log(line)
    run.emit("validation", **line)
    is_best = progress.is_best(line["val_loss"])
    if is_best:
        try:
            save_adapter(run, "best")
        except PermissionError as error:  # on Windows, while the user listens to it
            warn(f"best/ could not be replaced at step {progress.step}: {error}")
            is_best = False
    is_saved_as_best = all(all_gather([is_best]))
    # It counts only now, so that a run that ends before this line validates again when it is resumed.
    with defer_interrupt(), run.state.updating():
        progress.count_validation(line["val_loss"], is_saved_as_best)


# 5. The loop


def has_stopped_improving(run: Run) -> bool:
    return run.state.progress.validations_since_best >= (run.config.early_stop_patience or math.inf)


def is_complete(run: Run) -> bool:
    config, progress = run.config, run.state.progress
    if has_stopped_improving(run):
        return True
    return progress.step >= config.max_steps if config.max_steps else progress.epoch >= (config.epochs or 0)


def fit(run: Run) -> TrainResult:
    progress = run.state.progress
    upcoming = run.engine.prefetched(updates(run.data, progress.epoch, progress.position))
    with closing(upcoming), saved_on_error(run):
        epochs_done = progress.epoch + progress.position / len(run.data.epoch_items)
        run.emit("start", **start_event(run), epochs_done=epochs_done)
        run.saved_at = time.monotonic()
        if progress.step and not run.folder.last_checkpoint:  # resumed into a new folder, which must suffice to go on
            save_checkpoint(run, is_lasting=False)
        validate_if_due(run)  # a resumed run may have ended between a step and its validation

        while not is_complete(run):
            steps_before = progress.step
            epoch_end = train_step(run, upcoming)
            validate_if_due(run)
            save_if_due(run, has_stepped=progress.step > steps_before, has_ended_epoch=bool(epoch_end))
            if epoch_end:
                run.emit("epoch", **epoch_end)
            if any(all_gather([run.is_asked_to_stop or (run.stop is not None and run.stop.is_set())])):
                break

        if is_complete(run) and not progress.step:
            raise RunError(f"every update was skipped, so nothing was learned. {overflow_advice(run)}")
        save_checkpoint(run)
        if is_complete(run):
            save_adapter(run, "final")
    return TrainResult(progress.step, on_rank_zero(partial(conclude, run)), is_complete(run))


def save_if_due(run: Run, has_stepped: bool, has_ended_epoch: bool) -> None:
    config, progress = run.config, run.state.progress
    is_due_by_steps = has_stepped and config.save_every_steps and progress.step % config.save_every_steps == 0
    is_due_by_epochs = has_ended_epoch and config.save_every and progress.epoch % config.save_every == 0
    if progress.step and (is_due_by_steps or is_due_by_epochs):
        save_checkpoint(run)
    elif progress.step and time.monotonic() >= run.saved_at + SAFETY_SECONDS:
        save_checkpoint(run, is_lasting=False)


def exported(run: Run, weights: dict[str, Tensor]) -> AdapterWeights:
    return run.adapter.export(weights, run.about | {"step": run.state.progress.step})


def save_adapter(run: Run, name: str) -> None:
    """best/ or final/, with the averaged weights if the run keeps an average."""
    if process_info().rank == 0:
        path = run.folder.save_adapter(name, exported(run, run.adapter.ema or run.adapter.weights))
        run.emit("save", kind=name, path=str(path))


def save_checkpoint(run: Run, is_lasting: bool = True, prunes: bool = True) -> None:
    """One that is not lasting is kept only until the next."""
    if process_info().rank != 0:
        return
    release_freed_memory()  # or the copies come on top of what the passes left, and set a CPU's peak
    by_subfolder = {".": run.adapter.weights, "ema": run.adapter.ema}
    adapters = ((subfolder, exported(run, weights)) for subfolder, weights in by_subfolder.items() if weights)
    is_new = run.folder.save_checkpoint(run.state, run.record, adapters, is_lasting)
    run.saved_at = time.monotonic()
    if prunes:
        run.folder.prune()
    if is_new:
        run.emit("save", kind="checkpoint", path=str(run.folder.last_checkpoint))


def conclude(run: Run) -> Path | None:
    """Announces the end, and returns the adapter to load."""
    if not is_complete(run):
        announce_end(run, "stopped", run.folder.last_checkpoint)
        return run.folder.last_checkpoint
    path = None
    problem = None
    try:
        path = recommended_save(run.folder.path, run.folder.validations)
    except InputError as error:
        problem = str(error)
    announce_end(run, "stopped_early" if has_stopped_improving(run) else "finished", path, problem)
    return path


def announce_end(run: Run, outcome: str, path: Path | None, problem: str | None = None) -> None:
    best_step = saved_step(run.folder.path / "best")
    skipped = run.state.progress.skipped
    run.emit("end", outcome=outcome, path=path and str(path), problem=problem, skipped=skipped, best_step=best_step)


@contextmanager
def saved_on_error(run: Run) -> Iterator[None]:
    """However the block fails, the last whole step is saved if that is possible."""
    try:
        yield
    except BaseException as error:
        if process_info().rank != 0:
            raise
        is_failure = isinstance(error, Exception)  # and no interrupt
        try:
            if run.state.progress.step and not run.state.is_updating:
                save_checkpoint(run, prunes=not is_failure)  # after a failure these weights may be the worse ones
        except (Exception, KeyboardInterrupt) as later_error:
            warn(f"while saving step {run.state.progress.step}: {later_error!r}")
        last = run.folder.last_checkpoint
        with suppress(Exception, KeyboardInterrupt):
            announce_end(run, *(("failed", None, str(error)) if is_failure else ("stopped", last)))
        kept = f"The last checkpoint is {last}." if last else "Nothing was saved."
        if isinstance(error, OSError):
            advice = "" if isinstance(error, PermissionError) else "; check the disk's free space, then resume"
            raise RunError(f"{error}{advice}. {kept}") from error
        error.add_note(kept)
        raise


# 6. How passes are run


class Engine:
    """Plain PyTorch, a song a pass. The subclass in speed/ is faster and leaner, and learns the same."""

    def use_device(self, device: torch.device) -> AbstractContextManager[None]:
        return select_device(device)

    def plan(
        self, config: TrainConfig, decoder: nn.Module, targets: list[str], data: Dataset, loss: LossFunction
    ) -> None:
        """Is called before the weights load, so a decoder that is not the caller's is still empty."""
        wishes = {"quantize": config.quantize != "none"}
        wishes |= {name: bool(getattr(config, name)) for name in ("offload_layers", "cuda_graphs", "compile")}
        if wanted := [flag(name) for name, is_wanted in wishes.items() if is_wanted]:
            raise InputError(f"{listing(wanted)} needs the project's speed/ folder; copy it beside {__file__}")

    def load(self, source: Source, config: TrainConfig) -> BaseModel:
        return load_model(source, torch.device(config.device), DTYPES[config.precision])

    @contextmanager
    def prepared(self, run: Run) -> Iterator[None]:
        """Gradient checkpointing: each layer is computed again in the backward pass, in place of keeping its values."""
        decoder = run.model.decoder
        is_wanted = isinstance(decoder, Decoder) and run.config.gradient_checkpointing is not False
        with ExitStack() as undo:
            for layer in decoder.layers if is_wanted else []:  # type: ignore[union-attr]
                undo.enter_context(replace_forward(layer, partial(recomputed, layer.forward, use_reentrant=False)))
            yield

    def prefetched(self, upcoming: Generator[list[Example], None, None]) -> Generator[list[Example], None, None]:
        return upcoming

    def run(self, one_pass: Callable[[Run, Batch], Tensor], run: Run, examples: list[Example]) -> list[SongLoss]:
        losses = []
        for example in examples:
            with seeded(run.model.device, example.seed):  # so that dropout comes again on resuming
                loss = one_pass(run, to_batch(example, run.model.null_condition, run.model.device))
            losses.append(example.with_loss(float(loss)))
        return losses


@contextmanager
def replace_forward(layer: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    hosts_own = vars(layer).get("forward")
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward
        if hosts_own:
            layer.forward = hosts_own


# 7. Setting a run up


def extensions() -> SimpleNamespace:
    """What `train` works with. Where speed/ and tools/ lie beside this file, their hooks replace these."""
    hooks = {
        "Engine": Engine,
        "use_fast_kernels": lambda decoder: None,
        "find_model": find_model,
        "read_adapter": read_adapter,
        "read_initial_adapter": read_adapter,
        "listeners_for": no_listeners,
        "run_line": run_training,
    }
    for folder in ("speed", "tools"):
        if Path(__file__).with_name(folder).joinpath("trainer_hooks.py").is_file():
            hooks |= importlib.import_module(f".{folder}.trainer_hooks", __package__).HOOKS
    return SimpleNamespace(**hooks)


def no_listeners(config: TrainConfig, evaluating: Callable) -> list[Listener]:
    if wanted := [flag(name) for name in ("tensorboard", "sample_every", "sample_prompts") if getattr(config, name)]:
        raise InputError(f"{listing(wanted)} needs the project's tools/ folder; copy it beside {__file__}")
    return []


@dataclass(frozen=True)
class Origin:
    """What a run starts from: a checkpoint, the adapter of --init-from, or nothing."""

    resumed: Checkpoint | None = None
    initial: AdapterWeights | None = None
    recorded: dict[str, Any] = field(default_factory=dict)  # its `base_model` and `learned`, if it knows them
    run: Path | None = None  # the folder of the run that saved it


def origin_of(config: TrainConfig) -> Origin:
    """A resumed run no longer needs the adapter of --init-from, which may be gone."""
    if resumed := on_rank_zero(RunFolder(config).starting_point):
        return Origin(resumed, None, resumed.record["identity"], run_dir_for_checkpoint(resumed.path))
    if not config.init_from:
        return Origin()
    file = find_adapter(Path(config.init_from))
    initial = extensions().read_initial_adapter(file)
    say(f"Starting from {file}, in its shape and with its targets")
    run = run_dir_for_adapter(file)
    return Origin(None, initial, initial.about | {"learned": learned_record(initial, run)}, run)


def choose_model(config: TrainConfig, songs: list[Song], origin: Origin) -> Source:
    """Without --model: that of the checkpoint or of the first adapter, else that of the tensors, else turbo."""
    if config.model:
        return extensions().find_model(config.model, config.checkpoint_dir)
    run = origin.run
    name = origin.recorded.get("base_model", {}).get("name")
    name = name and Path(name).name
    if name and run and (run / CONFIG_FILE).is_file():  # an adapter holds no paths, but its run's folder does
        used = Path(str(read_json(run / CONFIG_FILE).get("model")))
        name = str(used) if used.is_absolute() and used.exists() else name
    of_songs = sorted({song.model for song in songs if song.model})
    if not name and len(of_songs) > 1:
        raise InputError(f"the songs were prepared for several models ({listing(of_songs)}); choose one with --model")
    name = name or (of_songs[0] if of_songs else "turbo")
    try:
        return extensions().find_model(name, config.checkpoint_dir)
    except InputError as error:
        raise InputError(f"{error}. The songs or the adapter were made for {name}; give its path as --model") from error


def choose_data(
    config: TrainConfig, songs: list[Song], sizes: ModelConfig, source: Source | None, origin: Origin, before: Learned
) -> Dataset:
    check_hints(songs, config)
    preserved = []
    if config.preserve_dir:
        preserved = usable_songs(config.preserve_dir, *read_songs(config.preserve_dir), sizes, config.skip_invalid)
    dataset = partial(Dataset, songs, preserved=preserved, model=sizes, config=config)
    if origin.resumed:  # it goes on as it began, even with songs that a new run would refuse or repair
        silence = silence_for(songs + preserved, source) if origin.recorded["repairs_contexts"] else None
        return dataset([song for song in songs if song.name in origin.recorded["held_out"]], silence=silence)
    check_family(songs, sizes)
    return split_songs(config, songs, partial(dataset, silence=silence_for(songs + preserved, source)), before)


def check_processes_agree(record: dict[str, Any]) -> None:
    """For one, `auto` may choose fp16 on one card and bf16 on another, whose gradients do not add up."""
    ours = record["identity"] | record["settings"] | {"base_model": record["identity"]["base_model"]["fingerprint"]}
    everyones = all_gather([ours])
    if different := [name for name in ours if any(theirs.get(name) != ours[name] for theirs in everyones)]:
        raise InputError(
            f"the processes differ in {listing(different)}; give every machine the same, by flag if need be"
        )


def about_adapters(data: Dataset, record: dict[str, Any]) -> dict[str, Any]:
    """An adapter is shared, so it records no path, and nothing of the songs but their number and trigger words."""
    about = {"base_model": record["identity"]["base_model"], "songs": len(data.repeats), "settings": record["settings"]}
    triggers = data.triggers()
    if len(triggers) > 1:
        return about | {"triggers": triggers}
    return about | {"trigger": triggers[0]} if triggers else about


def start_event(run: Run) -> dict[str, Any]:
    data = run.data
    songs = [
        {"name": song.name, "title": song.title, "frames": song.frames, "caption": song.caption}
        | {"held_out": song not in data.repeats}
        for song in data.songs
    ]
    return {
        "base_model": run.about["base_model"],
        "total_steps": run.record["total_steps"],
        "adapted_layers": len(run.adapter.layers),
        "parameters": run.adapter.gradient.numel(),
        "songs_an_update": min(data.songs_per_update, len(data.epoch_items)),
        "updates_an_epoch": data.updates_per_epoch,
        "trigger": run.about.get("trigger"),
        "triggers": data.triggers(),
        "songs": songs,
        "split_is_trusted": run.record["identity"]["learned"]["complete"],
    }


def set_up(
    undo: ExitStack,
    config: TrainConfig,
    decoder: nn.Module | None,
    null_condition: Tensor | None,
    listeners: list[Listener],
    loss: LossFunction,
    stop: threading.Event | None,
) -> Run:
    """Whatever can be checked is checked before the weights load. `undo` releases the lock and restores the decoder."""
    hooks = extensions()
    engine = hooks.Engine()
    left_open = [name for name in [*DERIVED, "precision"] if getattr(config, name) in (None, "auto")]

    # The songs, the device, the other processes, and what the run starts from.
    config = with_absolute_paths(config if decoder is None else settings_for_external(decoder, config))
    require_optimizer(config)
    songs, problems = read_songs(config.tensor_dir)
    device = choose_device(config.device)
    undo.enter_context(engine.use_device(device))
    join_processes(device)
    on_rank_zero(lambda: undo.enter_context(locked(Path(config.output_dir))))
    origin = origin_of(config)
    resumed, initial = origin.resumed, origin.initial

    # The model's sizes, which decide what songs fit, and all the settings that were left open.
    source = None
    if decoder is None:
        source = choose_model(config, songs, origin)
        config = dataclasses.replace(config, model=source.name if source.repository else str(source.path))
        decoder = empty_decoder(source.config)
    sizes = source.config if source else external_config(decoder)
    precision, reason = choose_precision(config.precision, device, sizes.family)
    songs = usable_songs(config.tensor_dir, songs, problems, sizes, config.skip_invalid)
    config = dataclasses.replace(inherited(config, initial, resumed), precision=precision)
    config = with_recipe(config, sizes.is_turbo, source.name if source else "", any(song.has_hints for song in songs))
    check_kernels(device, config)
    learned_before = NOTHING_LEARNED | (origin.recorded.get("learned") or {"complete": not config.init_from})
    data = choose_data(config, songs, sizes, source, origin, learned_before)
    config = with_length(config, data)
    targets = targets_of(decoder, config, initial, resumed)
    identity = identity_of(config, data, targets, learned_before)
    if resumed:
        check_same_run(resumed, identity, config.allow_changed_songs)
    folder = RunFolder(config)  # it records the device as it was asked for
    config = dataclasses.replace(config, device=str(device))
    say(f"Device: {device}, in {precision} ({reason})")
    run: Run
    # Previews encode their prompts now, while the device is still empty. Only the first process has listeners.
    of_tools = hooks.listeners_for(config, lambda adapted: evaluating(run, adapted)) if process_info().rank == 0 else []
    listeners = [Console(config), *of_tools, *listeners] if process_info().rank == 0 else []

    # The frozen model, the adapter on it, and the optimizer.
    engine.plan(config, decoder, targets, data, loss)
    model = engine.load(source, config) if source else wrap_external_decoder(decoder, null_condition, config)
    identity["base_model"] = {"name": model.name, "family": sizes.family, "fingerprint": model.fingerprint}
    record: dict[str, Any] = {
        "identity": identity,
        "settings": settings_of(config, RECIPE),
        "total_steps": total_steps_of(config, data),
    }
    check_processes_agree(record)
    record["changed_songs"] = accept_resume(resumed, record, config.allow_changed_songs) if resumed else []
    undo.enter_context(frozen(model.decoder, config.gradient_checkpointing))
    adapter = undo.enter_context(injected(model.decoder, targets, config))
    model.decoder.train()
    if initial:
        adapter.start_from(initial.modules)
    progress = Progress(**resumed.record["progress"]) if resumed else Progress()
    optimizer = make_optimizer(list(adapter.weights.values()), config)
    scheduler = make_schedule(optimizer, config, record["total_steps"], progress.step)
    state = State(adapter.weights, adapter.ema, optimizer, make_scaler(device, config), progress)
    if resumed:
        state.load(resumed)
    about = about_adapters(data, record)
    run = Run(config, data, model, adapter, loss, state, scheduler, engine, folder, record, about, listeners, stop)
    undo.enter_context(engine.prepared(run))
    begin(run, resumed, left_open)
    return run


def begin(run: Run, resumed: Checkpoint | None, left_open: list[str]) -> None:
    """Takes the folder over. Until here, any failure has left an earlier run in it as it was."""
    # Whoever edits the targets in run_config.json expects the others to stay, so those do not count as derived.
    derived = settings_of(run.config, [name for name in left_open if not name.startswith(("target_", "attention_"))])
    info = start_event(run) | {"derived": derived, "changed_songs": run.record["changed_songs"]}
    info["learned"] = run.record["identity"]["learned"]
    is_best_comparable = on_rank_zero(lambda: run.folder.begin(resumed, run.record, info))
    if run.state.progress.best_step and not is_best_comparable:
        run.state.progress.forget_best()
        say("best/ starts again from the next validation")


# 8. Showing a run


class Console:
    """The listener that shows a run: a bar on a terminal, and plain lines in a log."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.seconds = 0.0
        self.steps = 0

    def __call__(self, event: Event) -> None:
        kind = event["event"]
        if kind == "start":
            self.total_steps = event["total_steps"]
            say(f"Training {event['parameters']:,} parameters for {self.total_steps} updates")
            self.bar = progress_bar(None, "Training", total=self.total_steps, initial=event["step"], unit="step")
        elif kind == "step":
            self.show_step(event)
        elif kind == "epoch" and self.bar.disable and event["loss"] is not None:
            say(f"epoch {event['epoch']}: mean loss {event['loss']:.4f}")
        elif kind == "validation":
            name = "held-out loss" if event["held_out"] else "loss on learned songs"
            losses = f"{event['val_loss']:.4f}, against the base model's {event['base_val_loss']:.4f}"
            say(f"step {event['step']}: {name} {losses}")
        elif kind == "save" and event["kind"] == "checkpoint":
            say(f"Saved {event['path']}")
        elif kind == "end":
            self.bar.close()
            self.conclude(event)

    def show_step(self, event: Event) -> None:
        step = event["step"]
        self.seconds += event["seconds"]
        self.steps += 1
        figures = f"loss {event['loss']:.4f}, lr {event['lr']:.2e}"
        self.bar.set_postfix_str(f"epoch {event['epoch']}, {figures}", refresh=False)
        self.bar.update()
        if self.bar.disable and (step % self.config.log_every == 0 or step in (1, self.total_steps)):
            pace = self.seconds / self.steps
            left = self.bar.format_interval(pace * (self.total_steps - step))
            say(f"step {step}/{self.total_steps}: {figures}, {pace:.2f} s/step, {left} left")

    def conclude(self, end: Event) -> None:
        if end["skipped"]:
            say(f"{end['skipped']} updates were skipped because they were not finite")
        if end["outcome"] == "stopped":
            say(f"Stopped after step {end['step']}")
        if end["outcome"] == "stopped_early":
            say(f"Ended early: no new best in {self.config.early_stop_patience} validations")
        if end["outcome"] in ("finished", "stopped_early"):
            result = f"The adapter is {end['path']}" if end["path"] else f"There is no adapter to use: {end['problem']}"
            say(f"Done after {end['step']} updates. {result}")


# 9. The way in


def train(
    config: TrainConfig,
    decoder: nn.Module | None = None,
    null_condition: Tensor | None = None,
    *,
    listeners: Iterable[Listener] = (),
    loss: LossFunction = flow_loss,
    stop: threading.Event | None = None,
    alone: bool = False,
) -> TrainResult:
    """Trains an adapter, and raises InputError before the first step or RunError after it.

    decoder: a module that is already loaded, in place of `config.model`. It comes back without the adapter.
    null_condition: that model's `null_condition_emb`, for condition dropout.
    listeners: each is called with every event, a plain dict, and may return True to stop the run.
    loss: (prediction [B, T, 64], target [B, T, 64], t [B]) -> one loss a song [B].
    stop: once it is set, from any thread, the run finishes its step, saves and returns.
    alone: under torchrun, this process trains by itself and joins no others.
    """
    with ExitStack() as undo:
        undo.callback(TRAINS_ALONE.reset, TRAINS_ALONE.set(alone))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        try:
            run = set_up(undo, config, decoder, null_condition, list(listeners), loss, stop)
        except OSError as error:
            raise InputError(str(error)) from error
        return fit(run)


def load_decoder(
    model: str | os.PathLike[str], device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> nn.Module:
    """The frozen decoder of a variant or a model folder, and with tools/ also of a ComfyUI file."""
    hooks = extensions()
    decoder = load_model(hooks.find_model(os.fspath(model)), torch.device(device), dtype).decoder
    hooks.use_fast_kernels(decoder)
    return decoder


def load_adapter(decoder: AnyModule, path: str | os.PathLike[str] | None, strength: float = 1.0) -> AnyModule:
    """Applies a LoRA, DoRA or LoKr to the decoder, for inference, and returns the decoder."""
    if path is None:
        raise InputError("the run gave no adapter, since every save is worse than the base model; try a lower lr")
    if not math.isfinite(strength):
        raise InputError(f"the strength cannot be {strength}; give a number such as 1.0")
    attach(decoder, extensions().read_adapter(find_adapter(user_path(path))), strength, path)
    return decoder.eval()


def resume_advice(output_dir: str) -> str:
    here = process_info()
    if here.world_size > here.local_world_size:
        return "To resume, run the same command on each machine, with --resume-from latest"
    words = [sys.executable]
    if here.world_size > 1:
        words += ["-m", "torch.distributed.run", "--nproc-per-node", str(here.world_size)]
    config_file = user_path(output_dir) / CONFIG_FILE
    words += [os.path.abspath(__file__), "--config", str(config_file), "--resume-from", "latest"]
    return f"To resume, run:\n{format_command(words)}"


def run_training(arguments: list[str], signals: Signals) -> int:
    if arguments and not arguments[0].startswith("-"):
        raise InputError(f"a command other than training needs the project's tools/ folder; copy it beside {__file__}")
    config = parse_flags(arguments)
    if train(config, listeners=[signals], stop=signals.stop).finished:
        return 0
    say(resume_advice(config.output_dir))
    return signals.status


def main(arguments: list[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 a failed run, 2 wrong input, or 128 plus the signal that stopped the run."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(
            stream, io.TextIOWrapper
        ):  # redirected on Windows, it would have a code page that lacks most letters
            stream.reconfigure(encoding="utf-8")
    signals = Signals()
    try:
        with signals.installed():
            return extensions().run_line(sys.argv[1:] if arguments is None else arguments, signals)
    except (InputError, RunError, OSError) as error:
        write_line("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]), sys.stderr)
        return 2 if isinstance(error, InputError) else 1


if __name__ == "__main__":
    sys.exit(main())
