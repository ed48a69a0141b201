"""Train LoRA, DoRA and LoKr adapters for ACE-Step 1.5. This file runs the training, and reads from top to bottom:

1. the objective;
2. `Trainer`: the loop, and then each part of a step in its order;
3. one pass through the model, for training or for validation;
4. the optimizer, the learning rate schedule and the GradScaler;
5. `Engine`, which runs the passes;
6. planning a run;
7. `train`, the other public functions and the command line.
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
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal, Self, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingLR, LinearLR, LRScheduler, SequentialLR
from torch.utils.checkpoint import checkpoint as recomputed  # importing our checkpoint.py takes that name

from .checkpoint import (
    AdapterWeights, Checkpoint, Measurement, Progress, RunIdentity, RunRecord, State, accept_resume, adapter_metadata,
    check_can_inherit, check_same_optimizer, check_same_run, read_adapter, triggers_in,
)  # fmt: skip
from .data import (
    Batch, Dataset, Example, SongLoss, SongMapping, Split, check_family, check_hints, check_songs, identity_of,
    learned_before_run, open_tensor_dir, silence_for, split_songs, to_batch, usable_songs,
)  # fmt: skip
from .decoder import (
    BaseModel, Decoder, Source, choose_model, empty_decoder, external_config, find_model, frozen, load_model,
    settings_for_external, wrap_external_decoder,
)  # fmt: skip
from .injection import Adapter, attach, choose_targets, inherited_targets, injected, settings_for_targets
from .run_folder import (
    EndEvent, EpochEvent, Event, Listener, Origin, Outcome, RunFolder, RunInfo, RunSummary, SaveEvent, SongSummary,
    StartEvent, StepEvent, StepLine, ValidationEvent, ValidationLine, ValidationMetrics, find_adapter, find_origin,
    locked, ranked_loss, read_save_metadata, recommended_save, saved_step,
)  # fmt: skip
from .runtime import (
    DTYPES, TRAINS_ALONE, InputError, RunError, Signals, all_gather, choose_device, choose_precision, defer_interrupt,
    detail, format_command, inline, join_processes, listing, on_rank_zero, process_info, progress_bar,
    release_freed_memory, say, seeded, select_device, user_path, verbosity, warn, write_line,
)  # fmt: skip
from .settings import (
    CONFIG_FILE, DERIVED, OPTIONS, RECIPE, Facts, ResolvedConfig, TrainConfig, __version__, check_kernels, flag,
    inherit, parse_flags, require_optimizer, resolve, settings_of, total_steps, with_absolute_paths, without,
)  # fmt: skip


__all__ = [
    "InputError", "RunError", "StepResult", "TrainConfig", "TrainResult", "Trainer", "__version__",
    "load_adapter", "load_decoder", "train",
]  # fmt: skip

MAX_SKIPS_IN_A_ROW = 5
SAFETY_SECONDS = 9 * 60  # between saves, so that with the step in progress a kill loses about ten minutes at most

# A run has learned once it has made so many updates, and so many times those of its best save (docs/recipes.md).
LEARNED_AFTER_STEPS = 400
LEARNED_AFTER_TIMES_BEST = 3

LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # (prediction, target, t) -> one loss for each song
OptimizerFunction = Callable[[dict[str, Tensor], ResolvedConfig], Optimizer]  # see make_optimizer


# 1. The objective: flow matching


def add_noise(clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    """Return the point at time t on the line from the clean latents (t = 0) to noise (t = 1). t: [B]."""
    return torch.lerp(clean, noise, t[:, None, None])


def flow_loss(prediction: Tensor, target: Tensor, t: Tensor) -> Tensor:
    """Return each song's mean squared error, [B]. The target is the velocity noise - clean, [B, T, 64] in fp32."""
    return (prediction - target).square().mean((1, 2))


# 2. The loop


class Trainer:
    """One run, which can be driven a step at a time. It takes the arguments of `train`.

        config = TrainConfig(tensor_dir="tensors", output_dir="run", max_steps=100)  # or resume_from="latest" too
        with Trainer(config) as trainer:
            while not trainer.done:
                print(trainer.step().loss)
            result = trainer.finish()

    `__init__`, under "Setting up" below, says what a resume restores.
    """

    config: ResolvedConfig
    data: Dataset
    model: BaseModel  # frozen
    adapter: Adapter  # the weights that are trained
    optimizer: Optimizer
    scheduler: LRScheduler
    scaler: GradScaler
    progress: Progress  # the step, the epoch and the position in it
    engine: "Engine"
    folder: RunFolder
    listeners: list[Listener]
    upcoming: Iterator[list[Example]]  # the examples of each further update
    base_losses: "ValidationLosses | None" = None  # measured at the first validation
    measurement: Measurement | None = None  # of the weights as they are now, which their saves carry
    triggers: list[str]  # the trigger words that the weights have learned
    has_updated: bool = False  # in this process
    skips_in_a_row: int = 0
    listener_wants_stop: bool = False
    is_stopping: bool = False  # the same on all processes
    has_ended: bool = False
    result: "TrainResult | None" = None

    def fit(self) -> "TrainResult":
        """Train to the end, or until a stop is asked for."""
        while not self.done:
            self.step()
        return self.finish()

    @property
    def done(self) -> bool:
        """Return whether the run is complete, was asked to stop, or has ended."""
        if process_info().world_size == 1 and self.has_updated and self.stop.is_set():  # it was set between two steps
            return True
        return self.is_complete or self.is_stopping or self.has_ended

    def step(self) -> "StepResult":
        """Make one update, and then validate and save if that is due."""
        if self.done:
            raise RunError("the run is done, so it makes no more steps; test `done` before each `step()`")
        with self.working():
            result = self.train_step()
            result.validation = self.validate_if_due()
            self.save_if_due(result)
            if result.ends_epoch:
                self.emit(EpochEvent(event="epoch", step=result.step, epoch=result.epoch, loss=result.epoch_loss))
            self.is_stopping = any(all_gather([self.listener_wants_stop or self.stop.is_set()]))
        return result

    def train_step(self) -> "StepResult":
        """Compute the gradient of the next songs, update the weights, and record the step."""
        started = time.perf_counter()
        losses = self.accumulate(next(self.upcoming))
        bad_songs = [one.song for one in losses if not math.isfinite(one.loss)]
        epoch = self.progress.epoch + 1
        loss = mean_loss(one for one in losses if not one.is_preserved)
        lr = self.current_lr()
        songs_left = len(self.data.epoch_items) - self.progress.position

        # Ctrl-C waits until this block ends, so that what it saves is a whole step with its history.
        with defer_interrupt(), self.state.updating():
            grad_norm = self.apply_gradient(losses_are_finite=not bad_songs)
            self.progress.advance(min(self.data.songs_per_update, songs_left), None if grad_norm is None else loss)
            result = StepResult(self.progress.step, epoch, loss, lr, grad_norm)
            if songs_left <= self.data.songs_per_update:
                result.ends_epoch = True
                result.epoch_loss = self.progress.end_epoch()
            if grad_norm is not None:
                line = step_line(result, grad_norm, losses, seconds=time.perf_counter() - started)
                self.after_update()
                self.log(line)

        if grad_norm is None:
            self.report_skip(bad_songs)
        else:
            self.skips_in_a_row = 0
            self.emit(StepEvent(event="step", **line))
        return result

    def examples_by_update(self) -> Generator[list[Example], None, None]:
        """Yield the examples of each update from here on: batch size x accumulation x processes songs at a time."""
        size = self.data.songs_per_update
        position = self.progress.position
        for epoch in itertools.count(self.progress.epoch):
            items = self.data.shuffled_items(epoch)
            # The remainder is flushed here: an epoch's last songs are just a shorter slice, with their own update.
            for start in range(position, len(items), size):
                yield self.data.training_examples(items[start : start + size], epoch, start)
            position = 0

    def accumulate(self, examples: list[Example]) -> list[SongLoss]:
        """Run `training_pass` on each example, which leaves the gradient of their mean loss in the weights' `.grad`."""
        self.adapter.zero_gradient()
        losses = self.engine.run(training_pass, self, examples)
        if process_info().world_size > 1:  # each process has computed its share of the update
            dist.all_reduce(self.adapter.gradient)
        return sorted(all_gather(losses))

    def apply_gradient(self, losses_are_finite: bool) -> float | None:
        """Unscale and clip the gradient, and step the optimizer, the GradScaler and the schedule.

        Return the gradient's norm before clipping, or None if the update was skipped because it is not finite.
        """
        weights = optimized_weights(self.optimizer)
        self.scaler.unscale_(self.optimizer)
        if not losses_are_finite:
            # The scale stays, since the fault is in the forward pass. Halving it each time would end in zero gradients.
            self.scaler.update(new_scale=self.scaler.get_scale())
            return None
        grad_norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        if not grad_norm.isfinite():
            self.scaler.update()
            return None
        if self.config.max_grad_norm:
            nn.utils.clip_grads_with_norm_(weights, self.config.max_grad_norm, grad_norm)
        self.scaler.step(self.optimizer)
        self.adapter.restore_storage()
        self.scaler.update()
        self.scheduler.step()
        return float(grad_norm)

    def after_update(self) -> None:
        """Check the optimizer's state once, note what the weights have learned, and update their moving average."""
        self.measurement = None
        if not self.has_updated:  # an optimizer makes its state at its first step
            self.state.check_can_be_saved()
            self.triggers = sorted({*self.triggers, *self.data.triggers()})
            self.has_updated = True
        if self.adapter.ema:
            with optimizer_in_eval_mode(self.optimizer):
                self.adapter.update_ema(self.progress.step)

    def current_lr(self) -> float:
        """Return the learning rate of the optimizer's first group."""
        group = self.optimizer.param_groups[0]
        is_prodigy = type(self.optimizer).__name__ == "Prodigy"  # its rate multiplies the step size that it finds
        return float(group["lr"] * (group["d"] if is_prodigy else 1))

    def report_skip(self, bad_songs: list[str]) -> None:
        """Say that an update was skipped, and end the run after too many in a row."""
        skipped = f"skipped the update after step {self.progress.step}"
        if self.scaler.is_enabled() and not bad_songs and self.scaler.get_scale() >= 1:
            detail(f"The GradScaler {skipped} and lowered its scale, which is normal now and then")
            return
        songs = listing(dict.fromkeys(bad_songs))
        warn(f"{skipped}: the loss is not finite for {songs}" if songs else f"{skipped}: the gradient is not finite")
        self.skips_in_a_row += 1
        if self.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            advice = overflow_advice(self.config)
            raise RunError(f"training diverged: {MAX_SKIPS_IN_A_ROW} updates in a row were not finite. {advice}")

    # Validating

    def validate_if_due(self) -> ValidationLine | None:
        """Measure the adapter against the base model if that is due, and keep the best adapter so far in best/."""
        progress = self.progress
        every = self.config.val_every
        if not every or progress.validated_step == progress.step or (progress.step % every and not self.is_complete):
            return None
        line = self.measure()
        if not (line and self.measurement):
            advice = overflow_advice(self.config)
            if self.is_complete and not progress.best_step and self.base_losses and all_finite(self.base_losses.plain):
                raise RunError(f"training diverged: no validation of the adapter was finite. {advice}")
            progress.validated_step = progress.step
            warn(f"the validation at step {progress.step} is not finite. {advice}")
            return None
        self.log(line)
        self.emit(ValidationEvent(event="validation", **line))
        loss = ranked_loss(self.measurement)
        is_best = progress.is_best(loss)
        if is_best:
            try:
                self.save_adapter("best")
            except RunError as error:
                if not isinstance(error.__cause__, PermissionError):  # on Windows, while the user listens to it
                    raise
                warn(f"best/ could not be replaced at step {progress.step}: {error}")
                is_best = False
        is_saved_as_best = all(all_gather([is_best]))
        # It counts only now, so that a run that ends before this line validates again when it is resumed.
        with defer_interrupt(), self.state.updating():
            progress.count_validation(loss, is_saved_as_best)
        return line

    def measure(self) -> ValidationLine | None:
        """Compare the adapter with the base model, and set `measurement`. Return None if a loss is not finite."""
        self.base_losses = self.base_losses or self.validation_losses(adapted=False)
        base = self.base_losses
        ours = self.validation_losses(adapted=True)
        if not all_finite(ours.plain + ours.hinted + base.plain + base.hinted):
            return None
        line = validation_line(self.progress.step, ours, base, held_out=bool(self.data.held_out))
        self.measurement = cast(Measurement, without(line, ["step", "by_time", "by_song"]))
        if ours.hinted and self.record["ranks_with_hints"]:
            self.measurement["hinted_weight"] = self.config.hint_ratio
        return line

    def validation_losses(self, adapted: bool) -> "ValidationLosses":
        """Return each validated song's loss at eight timesteps, always with the same noise."""
        by_mode = []
        with self.evaluating(adapted):
            for hinted in (False, True):
                losses = []
                for examples in self.data.validation_examples(hinted):
                    losses += self.engine.run(validation_pass, self, examples)
                by_mode.append(sorted(all_gather(losses)))
        return ValidationLosses(*by_mode)

    @contextmanager
    def evaluating(self, adapted: bool) -> Iterator[BaseModel]:
        """Lend the model for inference: with the adapter as it would be saved now, or as the base model."""
        weights = self.adapter.using_ema() if adapted else self.adapter.disabled()
        model = self.model
        model.decoder.eval()
        try:
            with (
                optimizer_in_eval_mode(self.optimizer),
                weights,
                torch.no_grad(),
                autocast(model),
                seeded(model.device, 0),
            ):
                yield model
        finally:
            self.model.decoder.train()

    # Saving

    def save_if_due(self, result: "StepResult") -> None:
        """Save a checkpoint if the settings ask for one now, or a temporary one if the last is nine minutes old."""
        config, step = self.config, self.progress.step
        is_due_by_steps = not result.skipped and config.save_every_steps and step % config.save_every_steps == 0
        is_due_by_epochs = result.ends_epoch and result.epoch % config.save_every == 0
        if step and (is_due_by_steps or is_due_by_epochs):
            self.save_checkpoint()
        elif step and time.monotonic() >= self.saved_at + SAFETY_SECONDS:
            self.save_checkpoint(temporary=True)

    def save_checkpoint(self, temporary: bool = False, prune: bool = True) -> None:
        """Save the adapter and the resume state, on rank 0. A temporary checkpoint is deleted by the next save."""
        if process_info().rank != 0:
            return
        release_freed_memory()  # or the copies come on top of what the passes left, and set a CPU's peak
        subfolders = [".", "ema"] if self.adapter.ema else ["."]
        adapters = ((subfolder, self.export_adapter(ema=subfolder == "ema")) for subfolder in subfolders)
        is_new = self.folder.save_checkpoint(self.state, self.record, adapters, temporary)
        self.saved_at = time.monotonic()
        if prune:
            self.folder.prune()
        if is_new:
            path = str(self.folder.last_checkpoint)
            self.emit(SaveEvent(event="save", step=self.progress.step, kind="checkpoint", path=path))

    def save_adapter(self, name: Literal["best", "final"]) -> None:
        """Write best/ or final/, on rank 0. They hold the moving average of the weights, if the run keeps one."""
        if process_info().rank == 0:
            path = self.folder.save_adapter(name, self.export_adapter(ema=bool(self.adapter.ema)))
            self.emit(SaveEvent(event="save", step=self.progress.step, kind=name, path=str(path)))

    def export_adapter(self, ema: bool) -> AdapterWeights:
        """Return a copy of the trained weights, or of their moving average, as an adapter's file holds them."""
        metadata = adapter_metadata(self.record, len(self.data.repeats), self.triggers)
        metadata["step"] = self.progress.step
        is_measured = ema or not self.adapter.ema  # a run that keeps an average validates only that
        metadata["validation"] = self.measurement if is_measured else None
        with optimizer_in_eval_mode(self.optimizer):
            return self.adapter.export(self.adapter.ema if ema else self.adapter.weights, metadata)

    # Ending

    @property
    def is_complete(self) -> bool:
        """Return whether the run has reached its length, or the point at which it ends early."""
        return self.has_reached_length or self.has_stopped_improving

    @property
    def has_reached_length(self) -> bool:
        if self.config.max_steps:
            return self.progress.step >= self.config.max_steps
        return self.progress.epoch >= self.config.epochs

    @property
    def has_stopped_improving(self) -> bool:
        progress = self.progress
        if progress.validations_since_best >= (self.config.early_stop_patience or math.inf):
            return True
        if not (self.config.stop_when_learned and progress.best_step and progress.validated_step == progress.step):
            return False
        return progress.step >= max(LEARNED_AFTER_STEPS, LEARNED_AFTER_TIMES_BEST * progress.best_step)

    def finish(self) -> "TrainResult":
        """End the run, and save a checkpoint. A complete run also gets final/, and any other can be resumed."""
        if self.result:
            return self.result
        if self.has_ended:
            raise RunError("the run has ended with an error, so there is nothing to finish; resume it")
        with self.working():
            if self.is_complete and not self.progress.step:
                raise RunError(f"every update was skipped, so nothing was learned. {overflow_advice(self.config)}")
            if self.progress.step or self.progress.skipped:
                self.save_checkpoint()
            if self.is_complete:
                if self.config.val_every and not self.has_updated and not self.measurement:  # resumed at its end
                    self.measure()
                self.save_adapter("final")
            path, problem = on_rank_zero(self.adapter_to_use)
            self.has_ended = True
            self.result = TrainResult(self.progress.step, path, self.is_complete)
            if not self.is_complete:
                self.emit_end("stopped", path)
            else:
                self.emit_end("finished" if self.has_reached_length else "stopped_early", path, problem)
        return self.result

    def adapter_to_use(self) -> tuple[Path | None, str | None]:
        """Return the recommended save or a stopped run's checkpoint, or else the reason why there is none."""
        if not self.is_complete:
            return self.folder.last_checkpoint, None
        try:
            return recommended_save(self.folder.path, self.folder.validations), None
        except InputError as error:
            return None, str(error)

    def end_after_error(self, error: BaseException) -> None:
        """Save the last whole step if that is possible, send the `end` event, and note on the error what is kept."""
        if self.has_ended:
            return
        self.has_ended = True
        if process_info().rank != 0:
            return
        is_failure = isinstance(error, Exception)  # and no interrupt
        try:
            if self.progress.step and not self.state.is_updating:
                self.save_checkpoint(prune=not is_failure)  # after a failure these weights may be the worse ones
        except (Exception, KeyboardInterrupt) as later_error:
            warn(f"while saving step {self.progress.step}: {later_error!r}")
        last = self.folder.last_checkpoint
        with suppress(Exception, KeyboardInterrupt):
            if is_failure:
                self.emit_end("failed", None, str(error))
            else:
                self.emit_end("stopped", last)
        error.add_note(f"The last checkpoint is {last}." if last else "Nothing was saved.")

    def close(self) -> None:
        """Finish the run if it has not ended, unlock its folder and take the adapter off the decoder."""
        with own_context(self.alone, self.is_verbose), self.undo:
            if not self.has_ended:
                self.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with closing(self), own_context(self.alone, self.is_verbose):
            if error:
                self.end_after_error(error)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Surround all work on the run. Gradients are on inside, and any error ends the run with a save."""
        with own_context(self.alone, self.is_verbose), self.engine.errors_explained(RunError, "during training"):
            try:
                yield
            except BaseException as error:
                self.end_after_error(error)
                raise

    # Telling the log and the listeners

    def log(self, line: StepLine | ValidationLine) -> None:
        if process_info().rank == 0:
            self.folder.log(line)

    def emit(self, event: Event) -> None:
        for listener in self.listeners:
            answer = listener(event.copy())
            # Only a truth value counts, because a listener may end with a call that returns something else.
            if (isinstance(answer, bool | np.bool_) or getattr(answer, "dtype", None) is torch.bool) and answer:
                self.listener_wants_stop = True

    def emit_end(self, outcome: Outcome, path: Path | None, problem: str | None = None) -> None:
        end = EndEvent(
            event="end",
            step=self.progress.step,
            outcome=outcome,
            path=str(path) if path else None,
            problem=problem,
            skipped=self.progress.skipped,
            best_step=saved_step(self.folder.path / "best"),
        )
        # Every listener hears of the end, even if an earlier one raises. An ExitStack calls them in reverse.
        with ExitStack() as calls:
            for listener in reversed(self.listeners):
                calls.callback(listener, end.copy())

    # Setting up

    def __init__(
        self,
        config: TrainConfig,
        decoder: nn.Module | None = None,
        null_condition: Tensor | None = None,
        *,
        songs: SongMapping | None = None,
        optimizer: OptimizerFunction | None = None,
        listeners: Iterable[Listener] = (),
        loss: LossFunction = flow_loss,
        stop: threading.Event | None = None,
        alone: bool = False,
    ) -> None:
        """Plan the run, load the model, and take over the output folder, in that order.

        A resume restores the adapter's weights and their moving average, the optimizer's state, the GradScaler and the
        progress. The schedule is replayed up to the step. No random state is saved, because the order of the songs,
        the noise, the timesteps and the dropout all follow from the seed and the progress.
        """
        self.loss = loss
        self.stop = stop or threading.Event()
        self.alone = alone
        self.is_verbose = config.verbose
        hooks = find_hooks()
        self.engine = hooks.Engine()
        # `undo` collects what `close` puts back: the device's settings, the lock, and the decoder as it was.
        with own_context(alone, config.verbose), ExitStack() as undo:
            try:
                with self.engine.errors_explained(InputError, "while loading the model"):
                    plan = plan_run(config, decoder, songs, hooks, self.engine, undo)
                    self.config = plan.config
                    self.data = plan.data
                    # Previews encode their prompts now, while the device is still empty.
                    self.listeners = self.make_listeners(hooks, listeners)
                    self.set_up_model(plan, null_condition, undo)
                    self.set_up_optimizer(plan.origin.checkpoint, optimizer or make_optimizer)
                    undo.enter_context(self.engine.prepared(self))
                    self.take_over_folder(plan, hooks.updates_export)
            except OSError as error:
                raise InputError(str(error)) from error
            self.upcoming = undo.enter_context(closing(self.engine.prefetched(self.examples_by_update())))
            with self.working():
                self.start()
            self.undo = undo.pop_all()

    def make_listeners(self, hooks: "Hooks", given: Iterable[Listener]) -> list[Listener]:
        """Return the console, the listeners of tools/ and the caller's. Only rank 0 has any."""
        if process_info().rank != 0:
            return []
        console = Console(self.config, names_adapter=not hooks.updates_export)
        return [console, *hooks.listeners_for(self.data, self.evaluating), *given]

    def set_up_model(self, plan: "RunPlan", null_condition: Tensor | None, undo: ExitStack) -> None:
        """Load and freeze the base model, check it against the run's origin, and put the adapter on it."""
        config, origin = self.config, plan.origin
        self.engine.plan(config, plan.decoder, plan.identity["targets"], self.data, self.loss)
        if plan.source:
            self.model = self.engine.load(plan.source, config)
        else:
            self.model = wrap_external_decoder(plan.decoder, null_condition, config)
        identity = plan.identity.copy()
        identity["base_model"] = self.model.record()
        self.record = RunRecord(
            identity=identity,
            settings=settings_of(config, RECIPE),
            total_steps=plan.total_steps,
            changed_songs=[],
            ranks_with_hints=origin.checkpoint.record["ranks_with_hints"] if origin.checkpoint else True,
            engine=self.engine.name,
        )
        check_processes_agree(self.record)
        if origin.checkpoint:
            self.record["changed_songs"] = accept_resume(origin.checkpoint, self.record, config.allow_changed_songs)
        # The songs may have another word by now, which is not learned until the next update.
        self.triggers = triggers_in(read_save_metadata(origin.checkpoint.path)) if origin.checkpoint else []

        undo.enter_context(frozen(self.model.decoder, config.gradient_checkpointing))
        self.adapter = undo.enter_context(injected(self.model.decoder, identity["targets"], config))
        self.model.decoder.train()
        if origin.adapter:
            self.adapter.start_from(origin.adapter.modules)
            its_base = origin.base_model
            if its_base and its_base.get("fingerprint", self.model.fingerprint) != self.model.fingerprint:
                theirs = inline(its_base.get("name") or "a caller's decoder")
                warn(f"the adapter of --init-from was trained on {theirs}, whose weights differ from this model's")

    def set_up_optimizer(self, resumed: Checkpoint | None, optimizer_function: OptimizerFunction) -> None:
        """Make the optimizer, the schedule and the GradScaler, and restore a checkpoint's state into them."""
        self.progress = Progress(**resumed.record["progress"]) if resumed else Progress()
        self.optimizer = optimizer_function(dict(self.adapter.weights), self.config)
        check_optimizer(self.optimizer, self.adapter.weights)
        self.record["optimizer"] = describe_optimizer(self.optimizer, is_own=optimizer_function is not make_optimizer)
        if resumed:
            # Earlier releases did not record the optimizer, and always took it from make_optimizer.
            then = resumed.record.get("optimizer")
            then = then or describe_optimizer(make_optimizer(self.adapter.weights, self.config), is_own=False)
            check_same_optimizer(resumed, then, self.record["optimizer"])
        if has_eval_mode(self.optimizer):
            self.optimizer.train()  # type: ignore[attr-defined]
        self.scheduler = make_schedule(self.optimizer, self.config, self.record["total_steps"], self.progress.step)
        self.scaler = make_scaler(self.model.device, self.config)
        self.state = State(self.adapter.weights, self.adapter.ema, self.optimizer, self.scaler, self.progress)
        if resumed:
            self.state.load(resumed)

    def take_over_folder(self, plan: "RunPlan", updates_export: bool) -> None:
        """Make the output folder this run's. Any failure before this has left an earlier run in it as it was."""
        # A derived setting is worked out again when run_config.json is used. The target settings depend on each
        # other, so they are left out: editing one of them in that file must not change the others.
        derivable = [name for name in [*DERIVED, "precision"] if not name.startswith(("target_", "attention_"))]
        left_open = [name for name in derivable if getattr(plan.given, name) in (None, "auto")]
        info = RunInfo(
            **self.summary(),
            derived=settings_of(self.config, left_open),
            changed_songs=self.record["changed_songs"],
            learned=self.record["identity"]["learned"],
        )
        self.folder = RunFolder(self.config, updates_export)
        keeps_best = on_rank_zero(
            lambda: self.folder.begin(plan.origin.checkpoint, self.record, info, plan.given.device)
        )
        if self.progress.best_step and not keeps_best:
            self.progress.forget_best()
            say("best/ starts again from the next validation")

    def start(self) -> None:
        """Send the `start` event, and make up for what a resumed run left undone."""
        progress = self.progress
        epochs_done = progress.epoch + progress.position / len(self.data.epoch_items)
        settings = settings_of(self.config, OPTIONS)
        self.emit(
            StartEvent(event="start", step=progress.step, **self.summary(), epochs_done=epochs_done, settings=settings)
        )
        self.saved_at = time.monotonic()
        if progress.step and not self.folder.last_checkpoint:  # resumed into a new folder, which must suffice to go on
            self.save_checkpoint(temporary=True)
        self.validate_if_due()  # the run may have ended between a step and its validation

    def summary(self) -> RunSummary:
        data = self.data
        triggers = data.triggers()
        return RunSummary(
            base_model=self.model.record(),
            total_steps=self.record["total_steps"],
            adapted_layers=len(self.adapter.layers),
            parameters=self.adapter.gradient.numel(),
            songs_an_update=min(data.songs_per_update, len(data.epoch_items)),
            updates_an_epoch=data.updates_per_epoch,
            trigger=triggers[0] if len(triggers) == 1 else None,
            triggers=triggers,
            songs=[
                SongSummary(
                    name=song.name,
                    title=song.title,
                    frames=song.frames,
                    caption=song.caption,
                    held_out=song not in data.repeats,
                )
                for song in data.songs
            ],
            split_is_trusted=self.record["identity"]["learned"]["complete"],
        )


@dataclass
class StepResult:
    """What one call of `Trainer.step` did."""

    step: int  # the updates made so far
    epoch: int  # counted from 1
    loss: float  # the mean over the update's songs
    lr: float  # the learning rate that the optimizer's first group used
    grad_norm: float | None  # before clipping; None if the update was skipped
    ends_epoch: bool = False
    epoch_loss: float | None = None  # the mean loss of the epoch that it ends
    validation: ValidationLine | None = None  # if one was due

    @property
    def skipped(self) -> bool:
        """Return whether the weights stayed as they were, because the loss or the gradient was not finite."""
        return self.grad_norm is None


@dataclass(frozen=True)
class TrainResult:
    steps: int
    adapter_path: Path | None  # the recommended save, or a stopped run's checkpoint. None if every save does harm
    finished: bool


@contextmanager
def own_context(alone: bool, is_verbose: bool) -> Iterator[None]:
    """Turn gradients on inside the block, whatever mode the caller is in. alone: ignore torchrun's other processes."""
    with ExitStack() as undo, torch.inference_mode(False), torch.enable_grad(), verbosity(is_verbose):
        undo.callback(TRAINS_ALONE.reset, TRAINS_ALONE.set(alone))
        yield


# 3. One pass through the model


def training_pass(trainer: Trainer, batch: Batch) -> Tensor:
    """Run forward and backward, adding the batch's part of the update's gradient. Return each song's loss, [B]."""
    if batch.is_preserved:  # songs of --preserve-dir, whose target is the base model's own prediction
        with torch.no_grad(), trainer.adapter.disabled():
            target = predict(trainer.model, batch)
        losses = flow_loss(predict(trainer.model, batch), target, batch.t)
    else:
        losses = trainer.loss(predict(trainer.model, batch), batch.noise - batch.clean, batch.t)
        if losses.shape != batch.t.shape:
            raise RunError(f"the loss function returned the shape {list(losses.shape)}; return one value for each song")
        if trainer.config.loss_weighting == "min_snr":
            losses = losses * min_snr_weight(batch.t, trainer.config.snr_gamma)
    # The loss weights of an update sum to 1, so the shorter last update of an epoch is a mean like the others.
    trainer.scaler.scale((losses * batch.loss_weight).sum()).backward()
    return losses.detach()


def predict(model: BaseModel, batch: Batch) -> Tensor:
    """Return the velocity that the model predicts from the noised latents, [B, T, 64] in fp32."""
    with autocast(model):
        noisy = add_noise(batch.clean, batch.noise, batch.t)
        return model.velocity(noisy, batch.t, batch.context, batch.conditions)


def autocast(model: BaseModel) -> torch.autocast:
    """Return the mixed-precision context for the model's dtype. It is off in fp32."""
    if model.dtype == torch.float32:
        return torch.autocast(model.device.type, enabled=False)
    # A CUDA graph cannot use autocast's cache of converted weights.
    return torch.autocast(model.device.type, model.dtype, cache_enabled=False)


def min_snr_weight(t: Tensor, gamma: float) -> Tensor:
    """Return the Min-SNR loss weight, min(snr, gamma) / snr. It is 1 at t = 1, where the snr is 0."""
    snr = ((1 - t) / t).square()
    return (gamma / snr).clamp(max=1)


def validation_pass(trainer: Trainer, batch: Batch) -> Tensor:
    """Return each song's plain loss, [B]. A caller's loss and the loss weighting stay out, so that runs compare."""
    return flow_loss(predict(trainer.model, batch), batch.noise - batch.clean, batch.t)


@dataclass(frozen=True)
class ValidationLosses:
    plain: list[SongLoss]
    hinted: list[SongLoss]  # empty if no validated song has hints


def validation_metrics(losses: list[SongLoss], base_losses: list[SongLoss]) -> ValidationMetrics:
    """Compare the adapter's losses with the base model's. Both had the same songs, noise and timesteps."""

    def means_by(column: str) -> list[list[Any]]:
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
        "by_time": means_by("t"),
        "by_song": means_by("song"),
        "gain_error": stdev(gains) / math.sqrt(len(gains)),
    }


def validation_line(step: int, ours: ValidationLosses, base: ValidationLosses, held_out: bool) -> ValidationLine:
    line = ValidationLine(step=step, **validation_metrics(ours.plain, base.plain), held_out=held_out)
    if ours.hinted:
        hinted = validation_metrics(ours.hinted, base.hinted)
        line["hinted_val_loss"] = hinted["val_loss"]
        line["hinted_base_val_loss"] = hinted["base_val_loss"]
        line["hinted_gain_error"] = hinted["gain_error"]
    return line


def step_line(result: StepResult, grad_norm: float, losses: list[SongLoss], seconds: float) -> StepLine:
    draws = [[one.song, round(one.t, 4), round(one.loss, 5)] for one in losses if not one.is_preserved]
    line = StepLine(
        step=result.step,
        epoch=result.epoch,
        loss=result.loss,
        lr=result.lr,
        grad_norm=grad_norm,
        draws=draws,
        seconds=seconds,
    )
    if preserved := [one for one in losses if one.is_preserved]:
        line["preserve_loss"] = mean_loss(preserved)
    return line


def mean_loss(losses: Iterable[SongLoss]) -> float:
    """Return the mean of the losses, which is NaN if any of them is not finite."""
    return fmean(one.loss if math.isfinite(one.loss) else math.nan for one in losses)


def all_finite(losses: list[SongLoss]) -> bool:
    return all(math.isfinite(one.loss) for one in losses)


def overflow_advice(config: ResolvedConfig) -> str:
    wider = "--precision bf16 or fp32, since fp16 overflows easily, or " if config.precision == "fp16" else ""
    return f"Try {wider}a lower --lr, from an earlier checkpoint if need be"


# 4. The optimizer, the learning rate schedule and the GradScaler


def make_optimizer(weights: dict[str, Tensor], config: ResolvedConfig) -> Optimizer:
    """Return the optimizer of --optimizer-type. `train(..., optimizer=f)` calls your function f in its place.

    weights: the adapter's fp32 parameters by name, such as "layers.0.self_attn.q_proj.lora_A". A name ends in lora_A or
    lora_B, for LoKr in lokr_w1 or lokr_w2 (with _a or _b if split), and for DoRA's magnitudes in dora_scale.
    The optimizer may have several groups, each with its own "lr", and the schedule applies to each.
    """
    parameters = list(weights.values())
    if config.optimizer_type == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(parameters, lr=config.lr, weight_decay=config.weight_decay)
    if config.optimizer_type == "prodigy":
        from prodigyopt import Prodigy

        return Prodigy(parameters, lr=config.lr, weight_decay=config.weight_decay)
    # On MPS, the fused kernel does not take a GradScaler's arguments in every version of torch.
    fused = parameters[0].device.type in ("cpu", "cuda", "xpu")
    return AdamW(parameters, lr=config.lr, weight_decay=config.weight_decay, fused=fused)


def optimized_weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def check_optimizer(optimizer: Optimizer, weights: dict[str, Tensor]) -> None:
    """Raise if the loop cannot drive this optimizer, and say which weights it leaves as they are."""
    if not isinstance(optimizer, Optimizer) or any(group.get("lr") is None for group in optimizer.param_groups):
        raise InputError("`optimizer` must return a torch.optim.Optimizer whose groups each have an lr")
    optimized = set(optimized_weights(optimizer))
    if not optimized or not optimized <= set(weights.values()):
        raise InputError("the optimizer must hold the weights that `optimizer` was given, and no other tensors")
    if left_out := [name for name, weight in weights.items() if weight not in optimized]:
        warn(f"the optimizer does not train {listing(left_out, 3)}")


def describe_optimizer(optimizer: Optimizer, is_own: bool) -> str:
    """Return what must stay the same when a run resumes: the class, the groups, and the ratios of their rates."""
    groups = optimizer.param_groups
    highest_lr = max(float(group["lr"]) for group in groups) or 1
    sizes = [f"{len(group['params'])} tensors at {float(group['lr']) / highest_lr:.3g}" for group in groups]
    source = "from `optimizer=`" if is_own else "built in"
    return f"{type(optimizer).__name__} ({source}; {', '.join(sizes)} of the highest rate)"


def has_eval_mode(optimizer: Optimizer) -> bool:
    """Return whether it trains at other weights than it recommends, as schedule-free optimizers do."""
    return hasattr(optimizer, "train") and hasattr(optimizer, "eval")


@contextmanager
def optimizer_in_eval_mode(optimizer: Any) -> Iterator[None]:
    """Give the weights the values of the optimizer's `eval()` inside the block, if it has that method."""
    if not has_eval_mode(optimizer):
        yield
        return
    # Going there and back rounds the weights. They are put back exactly, so that a save does not change the run.
    copies = [(weight, weight.detach().clone()) for weight in optimized_weights(optimizer)]
    try:
        optimizer.eval()
        yield
    finally:
        with defer_interrupt():
            optimizer.train()
            for weight, values in copies:
                weight.detach().copy_(values)


def make_schedule(optimizer: Optimizer, config: ResolvedConfig, total_steps: int, steps_done: int) -> LRScheduler:
    """Return the learning rate schedule: a linear warm-up from a tenth of the peak, then a decay to a hundredth."""
    warmup_steps = min(config.warmup_steps, max(1, total_steps // 10))
    later_steps = max(1, total_steps - warmup_steps)
    scheduler: LRScheduler
    if config.scheduler_type == "cosine":
        # All groups share one floor, so it comes from the lowest rate. Above that rate, the cosine would rise.
        lowest_lr = min(float(group["lr"]) for group in optimizer.param_groups)
        scheduler = CosineAnnealingLR(optimizer, T_max=later_steps, eta_min=0.01 * lowest_lr)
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


def make_scaler(device: torch.device, config: ResolvedConfig) -> GradScaler:
    """Return the GradScaler, which scales the loss up so that small gradients do not vanish in fp16.

    fp16 is the default on MPS and on older cards. In bf16 and fp32 the scaler is disabled, and its calls do nothing.
    """
    scaler = GradScaler(device.type, enabled=config.precision == "fp16")
    # It sets itself up at its first use, which must also happen in a process whose first update holds no song.
    scaler.scale(torch.zeros((), device=device))
    return scaler


# 5. Running the passes

OnePass = Callable[[Trainer, Batch], Tensor]  # training_pass or validation_pass


class Engine:
    """Runs the passes in plain PyTorch, one song at a time. Its subclass in speed/ is faster and needs less memory."""

    name = "plain"

    def use_device(self, device: torch.device) -> AbstractContextManager[None]:
        """Set the device up for as long as the run lasts."""
        return select_device(device)

    def plan(
        self, config: ResolvedConfig, decoder: nn.Module, targets: list[str], data: Dataset, loss: LossFunction
    ) -> None:
        """Decide how to run, before the weights load. This engine only refuses the settings that it cannot honour."""
        wishes = {"quantize": config.quantize != "none"}
        wishes |= {name: bool(getattr(config, name)) for name in ("offload_layers", "cuda_graphs", "compile")}
        if wanted := [flag(name) for name, is_wanted in wishes.items() if is_wanted]:
            raise InputError(f"{listing(wanted)} needs the project's speed/ folder; copy it beside {__file__}")

    def load(self, source: Source, config: ResolvedConfig) -> BaseModel:
        return load_model(source, torch.device(config.device), DTYPES[config.precision])

    @contextmanager
    def prepared(self, trainer: Trainer) -> Iterator[None]:
        """Apply gradient checkpointing: each layer is computed again in the backward pass, to save memory."""
        decoder = trainer.model.decoder
        with ExitStack() as undo:
            if isinstance(decoder, Decoder) and trainer.config.gradient_checkpointing is not False:
                for layer in decoder.layers:
                    undo.enter_context(replace_forward(layer, partial(recomputed, layer.forward, use_reentrant=False)))
            yield

    def prefetched(self, upcoming: Generator[list[Example], None, None]) -> Generator[list[Example], None, None]:
        """Return the same examples. A subclass may read them ahead."""
        return upcoming

    def run(self, one_pass: OnePass, trainer: Trainer, examples: list[Example]) -> list[SongLoss]:
        model = trainer.model
        losses = []
        for example in examples:
            with seeded(model.device, example.seed):  # so that a resumed run draws the same dropout
                loss = one_pass(trainer, to_batch(example, model.null_condition, model.device))
            losses.append(example.with_loss(float(loss)))
        return losses

    def errors_explained(self, kind: type[Exception], doing: str) -> AbstractContextManager[None]:
        """Let errors pass as they are. A subclass may turn some into this kind, with a remedy."""
        return nullcontext()


@contextmanager
def replace_forward(layer: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Give a layer another `forward` inside the block."""
    hosts_own = vars(layer).get("forward")
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward
        if hosts_own:
            layer.forward = hosts_own


# 6. Planning a run

Evaluating = Callable[[bool], AbstractContextManager[BaseModel]]  # Trainer.evaluating


@dataclass
class Hooks:
    """The parts of the trainer that speed/ and tools/ replace, if those folders lie beside this file."""

    Engine: type[Engine]
    use_fast_kernels: Callable[[nn.Module], None]
    find_model: Callable[[str, str | None], Source]
    read_adapter: Callable[[Path], AdapterWeights]
    read_initial_adapter: Callable[[Path], AdapterWeights]
    hold_songs: Callable[[Path], AbstractContextManager[None]]  # keeps `prepare` away from a tensor folder
    listeners_for: Callable[[Dataset, Evaluating], list[Listener]]
    updates_export: bool  # whether those listeners write export/ and report.html, and say what to use
    run_line: Callable[[list[str], Signals], int]


def find_hooks() -> Hooks:
    """Return the plain parts, with those replaced that a folder's trainer_hooks.py names."""
    hooks = Hooks(
        Engine=Engine,
        use_fast_kernels=lambda decoder: None,
        find_model=find_model,
        read_adapter=read_adapter,
        read_initial_adapter=read_adapter,
        hold_songs=lambda tensor_dir: nullcontext(),
        listeners_for=no_listeners,
        updates_export=False,
        run_line=run_training,
    )
    for folder in ("speed", "tools"):
        if Path(__file__).with_name(folder).joinpath("trainer_hooks.py").is_file():
            hooks = dataclasses.replace(hooks, **importlib.import_module(f".{folder}.trainer_hooks", __package__).HOOKS)
    return hooks


def no_listeners(data: Dataset, evaluating: Evaluating) -> list[Listener]:
    if wanted := [
        flag(name) for name in ("tensorboard", "sample_every", "sample_prompts") if getattr(data.config, name)
    ]:
        raise InputError(f"{listing(wanted)} needs the project's tools/ folder; copy it beside {__file__}")
    return []


@dataclass(frozen=True)
class RunPlan:
    """All that is decided about a run before any weight is loaded."""

    given: TrainConfig
    config: ResolvedConfig
    origin: Origin
    source: Source | None  # where the model's weights are; None for a caller's decoder
    decoder: nn.Module  # the caller's, or one without weights
    data: Dataset
    identity: RunIdentity
    total_steps: int


def plan_run(
    given: TrainConfig,
    decoder: nn.Module | None,
    songs: SongMapping | None,
    hooks: Hooks,
    engine: Engine,
    undo: ExitStack,
) -> RunPlan:
    """Read and check all input, and resolve the settings. The device and the folder's lock are held until `undo`."""
    config = with_absolute_paths(given if decoder is None else settings_for_external(decoder, given))
    require_optimizer(config)
    if songs is not None:
        config = dataclasses.replace(config, tensor_dir=None)
    elif config.tensor_dir:
        songs = open_tensor_dir(config.tensor_dir)
    else:
        raise InputError("there are no songs; set tensor_dir, or pass songs=")
    for tensor_dir in filter(None, [config.tensor_dir, config.preserve_dir]):
        undo.enter_context(hooks.hold_songs(Path(tensor_dir)))
    checked_songs = check_songs(songs)
    device = choose_device(config.device)
    undo.enter_context(engine.use_device(device))
    join_processes(device)
    on_rank_zero(lambda: undo.enter_context(locked(Path(config.output_dir))))
    origin = find_origin(config, hooks.read_initial_adapter)
    resumed = origin.checkpoint

    # The model's sizes decide which songs fit.
    source = None
    if decoder is None:
        source = choose_model(config, origin.model, (song.model for song in checked_songs.good), hooks.find_model)
        decoder = empty_decoder(source.config)
    sizes = source.config if source else external_config(decoder)
    precision, reason = choose_precision(config.precision, device, sizes.family)
    usable = usable_songs(checked_songs, sizes, config.skip_invalid)
    preserved = []
    if config.preserve_dir:
        preserved = usable_songs(check_songs(open_tensor_dir(config.preserve_dir)), sizes, config.skip_invalid)

    # The split decides the run's length, and with that the last defaults.
    if resumed:
        check_can_inherit(resumed, config)
    chosen = inherit(config, origin.settings, origin.fixed_settings)
    targets = inherited_targets(decoder, chosen, origin.adapter, resumed)
    if targets and config.init_from:
        chosen = dataclasses.replace(chosen, **settings_for_targets(decoder, targets))
    learned_before = learned_before_run(origin.learned, is_fresh=not config.init_from)
    if resumed:  # it goes on as it began, even with songs that a new run would refuse or repair
        began_as = resumed.record["identity"]
        split = Split(usable, [song for song in usable if song.name in began_as["held_out"]], chosen)
        silence = silence_for(usable + preserved, source) if began_as["repairs_contexts"] else None
    else:
        check_family(usable + preserved, sizes)
        split = split_songs(usable, chosen, learned_before)
        silence = silence_for(usable + preserved, source)
    facts = Facts(
        model=source.reference if source else None,
        model_name=source.name if source else "",
        is_turbo=sizes.is_turbo,
        device=str(device),
        precision=precision,
        has_hints=any(song.has_hints for song in usable),
        split=split.size,
    )
    resolved = resolve(chosen, facts)

    check_kernels(resolved)
    check_hints(usable, resolved)
    data = Dataset(split, preserved, sizes, resolved, silence)
    identity = identity_of(resolved, data, targets or choose_targets(decoder, resolved), learned_before)
    if resumed:
        check_same_run(resumed, identity, resolved.allow_changed_songs)
    detail(f"Device: {device}, in {precision} ({reason})")
    return RunPlan(given, resolved, origin, source, decoder, data, identity, total_steps(resolved, split.size))


def check_processes_agree(record: RunRecord) -> None:
    """Raise if torchrun's processes differ. `auto` may give fp16 on one card and bf16 on another, for example."""
    fingerprint = record["identity"]["base_model"]["fingerprint"]
    ours = {**record["identity"], **record["settings"], "base_model": fingerprint}
    everyones = all_gather([ours])
    if different := [name for name in ours if any(theirs.get(name) != ours[name] for theirs in everyones)]:
        remedy = "give every machine the same, by flag if need be"
        raise InputError(f"the processes differ in {listing(different)}; {remedy}")


# 7. The public functions, and the command line

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def train(
    config: TrainConfig,
    decoder: nn.Module | None = None,
    null_condition: Tensor | None = None,
    *,
    songs: SongMapping | None = None,
    optimizer: OptimizerFunction | None = None,
    listeners: Iterable[Listener] = (),
    loss: LossFunction = flow_loss,
    stop: threading.Event | None = None,
    alone: bool = False,
) -> TrainResult:
    """Train an adapter. A fault raises InputError before the first step, and RunError after it.

    decoder: a module that is already loaded, in place of `config.model`. It comes back without the adapter.
    null_condition: that model's `null_condition_emb`, for condition dropout.
    songs: a mapping from each song's name to a dict with a tensor file's keys, in place of `config.tensor_dir`.
    optimizer: a function (weights by name, config) -> optimizer, in place of `make_optimizer`.
    listeners: each is called with every event, a plain dict, and may return True to stop the run.
    loss: a function (prediction [B, T, 64], target [B, T, 64], t [B]) -> one loss for each song [B].
    stop: once it is set, from any thread, the run finishes its step, saves and returns.
    alone: under torchrun, this process trains by itself and joins no others.
    """
    with Trainer(
        config,
        decoder,
        null_condition,
        songs=songs,
        optimizer=optimizer,
        listeners=listeners,
        loss=loss,
        stop=stop,
        alone=alone,
    ) as trainer:
        return trainer.fit()


def load_decoder(
    model: str | os.PathLike[str], device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> nn.Module:
    """Load the frozen decoder of a variant or a model folder. With tools/, a ComfyUI file works too."""
    hooks = find_hooks()
    decoder = load_model(hooks.find_model(os.fspath(model), None), torch.device(device), dtype).decoder
    hooks.use_fast_kernels(decoder)
    return decoder


def load_adapter(decoder: AnyModule, path: str | os.PathLike[str] | None, strength: float = 1.0) -> AnyModule:
    """Apply a LoRA, DoRA or LoKr to the decoder for inference, and return the decoder."""
    if path is None:
        raise InputError(
            "the run gave no adapter: it made no step, or every save is worse than the base model (try a lower lr)"
        )
    if not math.isfinite(strength):
        raise InputError(f"the strength cannot be {strength}; give a number such as 1.0")
    attach(decoder, find_hooks().read_adapter(find_adapter(user_path(path))), strength, path)
    return decoder.eval()


class Console:
    """The listener that shows a run: a bar on a terminal, and plain lines in a log."""

    def __init__(self, config: ResolvedConfig, names_adapter: bool) -> None:
        self.config = config
        self.names_adapter = names_adapter

    def __call__(self, event: Event) -> None:
        if event["event"] == "start":
            self.show_start(event)
        elif event["event"] == "step":
            self.show_step(event)
        elif event["event"] == "epoch" and self.bar.disable and event["loss"] is not None:
            detail(f"epoch {event['epoch']}: mean loss {event['loss']:.4f}")
        elif event["event"] == "validation":
            name = "held-out loss" if event["held_out"] else "loss on learned songs"
            losses = f"{event['val_loss']:.4f}, against the base model's {event['base_val_loss']:.4f}"
            detail(f"step {event['step']}: {name} {losses}")
        elif event["event"] == "save" and event["kind"] == "checkpoint":
            detail(f"Saved {event['path']}")
        elif event["event"] == "end":
            self.bar.close()
            self.show_end(event)

    def show_start(self, start: StartEvent) -> None:
        self.total_steps = start["total_steps"]
        self.first_step = start["step"]
        or_less = ", or until it has learned" if self.config.stop_when_learned else ""
        say(f"Training on {self.config.device} for {self.total_steps} updates{or_less}")
        detail(f"The adapter has {start['parameters']:,} parameters")
        self.bar = progress_bar(None, "Training", total=self.total_steps, initial=start["step"], unit="step")

    def show_step(self, event: StepEvent) -> None:
        step = event["step"]
        if step == self.first_step + 1:
            self.started = time.monotonic() - event["seconds"]
        figures = f"loss {event['loss']:.4f}, lr {event['lr']:.2e}"
        self.bar.set_postfix_str(f"epoch {event['epoch']}, {figures}", refresh=False)
        self.bar.update()
        if self.bar.disable and (step % self.config.log_every == 0 or step in (1, self.total_steps)):
            pace = (time.monotonic() - self.started) / (step - self.first_step)  # with validations and previews
            left = self.bar.format_interval(pace * (self.total_steps - step))
            say(f"step {step}/{self.total_steps}: {figures}, {pace:.2f} s/step, {left} left")

    def show_end(self, end: EndEvent) -> None:
        if end["skipped"]:
            say(f"{end['skipped']} updates were skipped because they were not finite")
        if end["outcome"] == "stopped":
            say(f"Stopped after step {end['step']}")
        elif end["outcome"] == "stopped_early":
            say(f"Ended early, after {end['step']} updates: there was no new best since step {end['best_step']}")
        elif end["outcome"] == "finished":
            say(f"Done after {end['step']} updates")
        if self.names_adapter and end["outcome"] in ("finished", "stopped_early"):
            say(f"The adapter is {end['path']}" if end["path"] else f"There is no adapter to use: {end['problem']}")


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
    return run_config(parse_flags(arguments), signals)


def run_config(config: TrainConfig, signals: Signals) -> int:
    if train(config, listeners=[signals], stop=signals.stop).finished:
        return 0
    say(resume_advice(config.output_dir))
    return signals.status


def main(arguments: list[str] | None = None) -> int:
    """Run the command line. Return 0 when done, 1 for a failed run, 2 for wrong input, or 128 plus a signal."""
    for stream in (sys.stdout, sys.stderr):
        # Redirected on Windows, it would have a code page that lacks most letters.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8")
    signals = Signals()
    try:
        with signals.installed():
            return find_hooks().run_line(sys.argv[1:] if arguments is None else arguments, signals)
    except (InputError, RunError, OSError) as error:
        write_line("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]), sys.stderr)
        return 2 if isinstance(error, InputError) else 1


if __name__ == "__main__":
    sys.exit(main())
