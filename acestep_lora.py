"""Train LoRA and LoKr adapters for ACE-Step 1.5. This is the entry point and the loop."""

import os
import sys

if not __package__:
    # Run as a script or imported bare, this module stands in for the package. Its neighbours then load beneath it
    # and never take names such as `data` from a host repository.
    __package__, __path__ = __name__, [os.path.dirname(os.path.abspath(__file__))]
    if __spec__ is not None:
        __package__, __spec__.submodule_search_locations = __spec__.name, __path__
        sys.modules.setdefault(__package__, sys.modules[__name__])

import math
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event

import torch
from torch import Tensor, nn

from .base_model import load_decoder
from .checkpoint import load_adapter
from .cli import run_command
from .console import InputError, RunError
from .data import Window, prefetched
from .device import seed_torch
from .memory import explained, within_memory
from .objective import LossFunction, flow_loss
from .options import TrainConfig
from .run import Listener, Run
from .start import begin, prepare_run, rehearse

__all__ = ["InputError", "RunError", "TrainConfig", "TrainResult", "load_adapter", "load_decoder", "train"]


@dataclass(frozen=True)
class TrainResult:
    steps: int
    adapter_path: Path  # final/, or the checkpoint of a run that was asked to stop
    finished: bool


def accumulate(run: Run, loss_function: LossFunction, window: Window) -> Tensor:
    """Computes the gradient of the mean loss of the window's songs, and never waits for the device.

    Returns [songs, draws, 3]: each draw's loss, its time, and the preservation loss.
    """
    model, scaler, songs, draws = run.model, run.state.scaler, len(window.songs), run.config.noise_draws
    table = torch.zeros(songs, draws, 3, device=model.device)
    run.state.gradient.zero_()
    for batch in window.batches:
        seed_torch(model.device, batch[0].dropout_seed)
        prediction, target, t = model.predict(batch)
        losses = loss_function(prediction, target, t)
        if losses.shape != t.shape:
            raise RunError(f"the loss function returned the shape {list(losses.shape)}; return one value for each song")
        scaler.scale(losses.sum() / (songs * draws)).backward()
        for example, loss_and_time in zip(batch, torch.stack([losses.detach(), t], 1), strict=True):
            table[example.slot, example.draw, :2] = loss_and_time
    for batch in window.preserved:
        seed_torch(model.device, batch[0].dropout_seed)
        with torch.no_grad(), run.adapter.disabled():
            base_prediction, _, t = model.predict(batch)
        losses = flow_loss(model.predict(batch)[0], base_prediction, t)
        scaler.scale(run.config.preserve_weight * losses.sum() / songs).backward()
        for example, loss in zip(batch, losses.detach(), strict=True):
            table[example.slot, :, 2] = loss
    return table


def update(run: Run, window: Window, table: Tensor) -> dict | None:
    """Makes one optimizer step and returns its figures, or skips it if anything is not finite."""
    state, scaler, names = run.state, run.state.scaler, [song.name for song in window.songs]
    run.peers.sum(state.gradient)
    scaler.unscale_(state.optimizer)
    norm = nn.utils.get_total_norm([weight.grad for weight in state.parameters.values() if weight.grad is not None])
    table, grad_norm = run.peers.sum(table).cpu(), float(norm)
    if not (table.isfinite().all() and math.isfinite(grad_norm)):
        run.watchdog.skipped(names, table)
        # No scale mends a forward pass, and halving it for each bad song would in time flush all gradients to zero.
        scaler.update(None if table.isfinite().all() else scaler.get_scale())
        return None
    if 0 < run.config.max_grad_norm < grad_norm:
        state.gradient.mul_(run.config.max_grad_norm / (grad_norm + 1e-6))
    lr = state.scheduler.get_last_lr()[0]
    state.optimizer.step()
    scaler.update()
    state.scheduler.step()
    state.progress.step += 1
    state.update_average()
    run.watchdog.updated()
    loss, _, preserve_loss = table.mean((0, 1)).tolist()
    draws = [
        [name, round(t, 4), round(one, 5)]
        for name, song in zip(names, table.tolist(), strict=True)
        for one, t, _ in song
    ]
    figures = {"loss": loss, "lr": lr, "grad_norm": grad_norm, "draws": draws}
    return figures | ({"preserve_loss": preserve_loss} if run.data.preserved else {})


def fit(run: Run, loss_function: LossFunction, stop: Event) -> bool:
    """Trains until the run is complete, and returns False if it was asked to stop before."""
    progress = run.state.progress
    with closing(prefetched(run.data.windows(progress.epoch, progress.position))) as windows:
        while not run.is_complete():
            started = time.perf_counter()
            window = next(windows)
            table = within_memory(run.model, run.config, partial(accumulate, run, loss_function, window))
            figures = update(run, window, table)
            run.advance(window, figures and figures | {"seconds": time.perf_counter() - started})
            if run.peers.any(run.stop_requested or stop.is_set()):
                break
    return run.is_complete()


def train(
    config: TrainConfig,
    decoder: nn.Module | None = None,
    null_condition: Tensor | None = None,
    *,
    listeners: Iterable[Listener] = (),
    loss: LossFunction = flow_loss,
    stop: Event | None = None,
) -> TrainResult:
    """Trains an adapter, and raises InputError before the first step or RunError after it.

    decoder: a module that is already loaded, in place of `config.model`. It comes back without the adapter.
    null_condition: that model's `null_condition_emb`, for condition dropout.
    listeners: each is called with every event, a plain dict, and may return True to stop the run.
    loss: (prediction [B, T, 64], target [B, T, 64], t [B]) -> one loss a song [B].
    stop: once it is set, from any thread, the run finishes its step, saves and returns.
    """
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        run = prepare_run(config, decoder, null_condition, stack)
        rehearse(run, lambda window: within_memory(run.model, run.config, partial(accumulate, run, flow_loss, window)))
        begin(run, listeners)
        with run.saving_on_failure(), explained(run.config, RunError, "during training"):
            finished = fit(run, loss, stop or Event())
            path = run.finish(finished)
        return TrainResult(run.state.progress.step, path, finished)


def main() -> int:
    return run_command(sys.argv[1:], train)


if __name__ == "__main__":
    sys.exit(main())
