"""A run in progress: its parts, and what happens between updates (events, validation, saving)."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .checkpoint import AdapterWeights
from .console import RunError, warn
from .data import Dataset, Window
from .device import Peers
from .injection import Adapter
from .model import Model
from .objective import Times, flow_loss
from .options import TrainConfig
from .run_folder import Checkpoint, RunFolder
from .state import TrainingState
from .watchdog import Watchdog

Event = dict[str, Any]
Listener = Callable[[Event], object]


@dataclass
class Run:
    config: TrainConfig  # with every default resolved
    data: Dataset
    times: Times
    model: Model
    adapter: Adapter
    state: TrainingState
    watchdog: Watchdog
    peers: Peers
    folder: RunFolder
    total_steps: int
    identity: dict[str, Any]  # what a checkpoint must share with the run that resumes it
    about: dict[str, Any]  # what adapters record of their training
    resumed: Checkpoint | None
    listeners: list[Listener] = field(default_factory=list)
    stop_requested: bool = False
    saved_step: int | None = None
    last_checkpoint: Path | None = None
    base_losses: Tensor | None = None

    def emit(self, event: str, **values: Any) -> None:
        if self.peers.rank == 0:
            for listener in self.listeners:
                if listener({"event": event, "step": self.state.progress.step, **values}) is True:
                    self.stop_requested = True

    def has_stopped_improving(self) -> bool:
        return self.state.progress.validations_since_best >= (self.config.early_stop_patience or math.inf)

    def is_complete(self) -> bool:
        """A skipped update uses up its songs, so a run counted in epochs may end short of its planned steps."""
        progress, config = self.state.progress, self.config
        reached = progress.step >= config.max_steps if config.max_steps else progress.epoch >= config.epochs
        return reached or self.has_stopped_improving()

    def advance(self, window: Window, step: Event | None) -> None:
        """Moves past a window, whose update was skipped if there is no step, and does whatever falls due."""
        progress, config, epoch = self.state.progress, self.config, self.state.progress.epoch + 1
        progress.position += len(window.songs)
        if step:
            progress.epoch_loss_sum += step["loss"] * len(window.songs)
            progress.epoch_songs += len(window.songs)
        mean_loss = progress.epoch_loss_sum / progress.epoch_songs if progress.epoch_songs else None
        if epoch_ended := progress.position == len(self.data.training):
            progress.epoch, progress.position, progress.epoch_loss_sum, progress.epoch_songs = epoch, 0, 0.0, 0
        if step:
            self.emit("step", epoch=epoch, **step)
        if self.is_complete() or (config.val_every and progress.step % config.val_every == 0):
            self.validate()
        due = config.save_every_steps and progress.step % config.save_every_steps == 0
        if progress.step and (due or (epoch_ended and epoch % config.save_every == 0)):
            self.save_checkpoint()
        if epoch_ended:
            self.emit("epoch", epoch=epoch, loss=mean_loss)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.decoder.eval()
        try:
            with torch.no_grad(), self.state.averaged():
                yield
        finally:
            self.model.decoder.train()

    def held_out_losses(self) -> Tensor:
        """[held-out songs, times]"""
        times = self.times.for_validation()
        table = torch.zeros(len(self.data.held_out), len(times), device=self.model.device)
        with self.evaluating():
            for batch in self.data.validation_batches(times):
                for example, loss in zip(batch, flow_loss(*self.model.predict(batch)), strict=True):
                    table[example.slot, example.draw] = loss
        return self.peers.sum(table).cpu()

    def validate(self) -> None:
        progress = self.state.progress
        if not self.data.held_out or progress.validated_step == progress.step:
            return
        if self.base_losses is None:
            with self.adapter.disabled():
                self.base_losses = self.held_out_losses()
        losses = self.held_out_losses()
        loss, progress.validated_step = float(losses.mean()), progress.step
        if not math.isfinite(loss + float(self.base_losses.mean())):
            return warn(f"the validation at step {progress.step} is not finite. {self.watchdog.advice()}")
        by_time = zip(
            self.times.for_validation(), losses.mean(0).tolist(), self.base_losses.mean(0).tolist(), strict=True
        )
        self.emit(
            "validation", val_loss=loss, base_val_loss=float(self.base_losses.mean()), by_time=list(map(list, by_time))
        )
        progress.validations_since_best += 1
        if progress.best_loss is None or loss < progress.best_loss:
            try:
                self.save_adapter("best")
            except PermissionError as error:  # on Windows, while the user listens to it in another program
                warn(f"best/ could not be replaced at step {progress.step} ({error}); close the program that has it")
            progress.best_loss, progress.best_step, progress.validations_since_best = loss, progress.step, 0

    def exported(self) -> AdapterWeights:
        return self.adapter.export(self.about | {"step": self.state.progress.step})

    def save_adapter(self, name: str) -> None:
        if self.peers.rank == 0:
            with self.state.averaged():
                path = self.folder.save_adapter(name, self.exported())
            self.emit("save", kind=name, path=str(path))

    def checkpoint_adapters(self) -> Iterator[tuple[str, AdapterWeights]]:
        yield "", self.exported()
        if self.state.average:
            with self.state.averaged():
                average = self.exported()
            yield "ema", average

    def save_checkpoint(self, prune: bool = True) -> None:
        if self.saved_step == self.state.progress.step:
            return
        path = self.folder.checkpoint_path(self.state.progress.step)
        if self.peers.rank == 0:
            record, tensors = self.state.state_dict()
            record |= {"identity": self.identity, "settings": self.about["settings"], "total_steps": self.total_steps}
            self.folder.save_checkpoint(path, record, tensors, self.checkpoint_adapters())
            if prune:
                self.folder.prune()
        self.saved_step, self.last_checkpoint = self.state.progress.step, path
        self.emit("save", kind="checkpoint", path=str(path))

    def finish(self, complete: bool) -> Path:
        """Saves what there is, and returns the adapter to load."""
        progress, outcome = self.state.progress, "stopped"
        if complete:
            if not progress.step:
                raise RunError(f"every update was skipped, so nothing was learned. {self.watchdog.advice()}")
            outcome = "stopped_early" if self.has_stopped_improving() else "finished"
            self.validate()
        self.save_checkpoint()
        path = self.last_checkpoint
        if complete:
            self.save_adapter("final")
            path = self.folder.path / "final"
        assert path is not None
        self.peers.any(False)  # so that no process returns a path before it is written
        self.emit("end", outcome=outcome, path=str(path), skipped=progress.skipped, best_step=progress.best_step)
        return path

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.state.progress.step:
                try:
                    self.save_checkpoint(prune=False)  # these weights may be worse than the ones before
                except Exception as second:
                    warn(f"step {self.state.progress.step} could not be saved: {second}")
            with contextlib.suppress(Exception):  # the first error is the one to tell
                self.emit("end", outcome="failed", path=None, skipped=self.state.progress.skipped, best_step=0)
            kept = f"The last checkpoint is {self.last_checkpoint}." if self.last_checkpoint else "Nothing was saved."
            if isinstance(error, OSError):
                raise RunError(f"{error}; check the disk's free space and permissions, then resume. {kept}") from error
            error.add_note(kept)
            raise
