"""Notices when training goes wrong: numbers that are not finite, and layers that do not learn."""

import torch
from torch import Tensor

from .console import RunError, listing, warn
from .injection import Adapter
from .state import TrainingState

MAX_SKIPS_IN_A_ROW = 5
UPDATES_WATCHED = 3


class Watchdog:
    def __init__(self, adapter: Adapter, state: TrainingState, total_steps: int) -> None:
        self.adapter, self.state, self.skips_in_a_row = adapter, state, 0
        self.last_watched = min(UPDATES_WATCHED, total_steps) if state.progress.step == 0 else 0
        self.without_gradient = list(adapter.layers)
        self.first_sizes = self.sizes() if self.last_watched else {}

    def advice(self) -> str:
        fp16 = (
            "fp16 overflows easily: try --precision bf16 or --precision fp32, or"
            if self.state.scaler.is_enabled()
            else "Try"
        )
        return f"{fp16} a lower --lr, from an earlier checkpoint if need be"

    def sizes(self) -> dict[str, list[float]]:
        layers = self.adapter.layers.items()
        return {
            name: [float(factor.detach().abs().sum()) for factor in layer.factors().values()] for name, layer in layers
        }

    def skipped(self, songs: list[str], song_losses: Tensor) -> None:
        """Reports an update that was not made, and ends the run after a streak of them."""
        state = self.state
        state.progress.skipped += 1
        bad_songs = [song for song, loss in zip(songs, song_losses, strict=True) if not loss.isfinite().all()]
        gradients = {name: weight.grad for name, weight in state.parameters.items() if weight.grad is not None}
        bad_tensors = [
            name for name, gradient in gradients.items() if not torch.linalg.vector_norm(gradient).isfinite()
        ]
        calibrating = not bad_songs and state.scaler.get_scale() > 1
        warn(
            f"skipped the update after step {state.progress.step}: the {'loss' if bad_songs else 'gradient'} is not "
            f"finite for {listing(bad_songs or songs)} (tensors: {listing(bad_tensors, 3) or 'none'})"
            + ("; GradScaler lowers its scale, which is normal now and then" if calibrating else "")
        )
        self.skips_in_a_row += not calibrating
        if self.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise RunError(
                f"training diverged: {self.skips_in_a_row} updates in a row were not finite. {self.advice()}"
            )

    def updated(self) -> None:
        self.skips_in_a_row, step = 0, self.state.progress.step
        if step > self.last_watched:
            return
        self.without_gradient = [
            name
            for name in self.without_gradient
            if not any(one.grad is not None and one.grad.any() for one in self.adapter.layers[name].factors().values())
        ]
        if step == self.last_watched:
            if self.without_gradient:
                warn(f"no gradient reached {listing(self.without_gradient)}; check the targets and --cfg-ratio")
            still = [name for name, size in self.sizes().items() if size == self.first_sizes[name]]
            if still := [name for name in still if name not in self.without_gradient]:
                warn(f"{listing(still)} have not moved after {step} updates; raise --lr")
