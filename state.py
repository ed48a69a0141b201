"""All that changes as a run goes on, and so all that a checkpoint must hold."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .base_model import checksum
from .console import InputError
from .objective import schedule
from .options import TrainConfig
from .run_folder import Checkpoint


@dataclass
class Progress:
    step: int = 0  # updates made
    epoch: int = 0  # epochs finished
    position: int = 0  # songs of this epoch used up
    skipped: int = 0
    epoch_loss_sum: float = 0.0
    epoch_songs: int = 0
    validated_step: int = 0
    best_loss: float | None = None
    best_step: int = 0
    validations_since_best: int = 0


def make_optimizer(parameters: list[Tensor], config: TrainConfig) -> torch.optim.Optimizer:
    assert config.lr is not None
    if config.optimizer_type == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(parameters, lr=config.lr, weight_decay=config.weight_decay)
    fused = parameters[0].device.type in ("cpu", "cuda", "mps", "xpu")
    return torch.optim.AdamW(parameters, lr=config.lr, weight_decay=config.weight_decay, fused=fused)


class TrainingState:
    def __init__(
        self, parameters: dict[str, Tensor], config: TrainConfig, total_steps: int, resumed: Checkpoint | None
    ) -> None:
        assert config.lr is not None
        self.parameters, self.ema_decay = parameters, config.ema_decay
        weights = list(parameters.values())
        # Every gradient is a view of one tensor, so that processes exchange them in one call.
        self.gradient = weights[0].new_zeros(sum(weight.numel() for weight in weights))
        for weight, view in zip(weights, self.gradient.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = view.view_as(weight)
        self.optimizer = make_optimizer(weights, config)
        self.scaler = torch.amp.GradScaler(self.gradient.device.type, enabled=config.precision == "fp16")
        self.progress = Progress(**resumed.record["progress"]) if resumed else Progress()
        self.scheduler = schedule(self.optimizer, config.lr, config.warmup_steps, total_steps, self.progress.step)
        self.average: dict[str, Tensor] = {}
        if resumed:
            self.load_state_dict(resumed)
        if self.ema_decay and not self.average:
            self.average = {name: weight.detach().clone() for name, weight in parameters.items()}
        self.scaler.scale(self.gradient[:1])  # sets it up even in a process whose first window holds no song

    def optimizer_bytes(self) -> int:
        return self.gradient.numel() * (8 if isinstance(self.optimizer, torch.optim.AdamW) else 2)

    def weights_checksum(self) -> int:
        return sum(checksum(name, weight, torch.float32) for name, weight in self.parameters.items())

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = {f"weights/{name}": weight for name, weight in self.parameters.items()}
        tensors |= {f"average/{name}": weight for name, weight in self.average.items()}
        counters = {}
        for name, weight in self.parameters.items():
            for key, value in self.optimizer.state.get(weight, {}).items():
                if not isinstance(value, Tensor):
                    counters[f"optimizer/{name}/{key}"] = value
                else:  # bitsandbytes shares its small tables among the parameters, which safetensors refuses
                    tensors[f"optimizer/{name}/{key}"] = value.clone() if value.numel() <= 256 else value
        record = {"progress": dataclasses.asdict(self.progress), "scaler": self.scaler.state_dict()}
        return record | {"optimizer_counters": counters, "weights_checksum": self.weights_checksum()}, tensors

    @torch.no_grad()
    def load_state_dict(self, saved: Checkpoint) -> None:
        for key, value in (saved.tensors | saved.record["optimizer_counters"]).items():
            group, name, *rest = key.split("/")
            value = value.to(self.gradient.device) if isinstance(value, Tensor) else value
            if group == "weights":
                self.parameters[name].copy_(value)
            elif group == "optimizer":
                self.optimizer.state[self.parameters[name]][rest[0]] = value
            elif self.ema_decay:
                self.average[name] = value
        saved.tensors.clear()
        if saved.record["scaler"]:
            self.scaler.load_state_dict(saved.record["scaler"])
        if self.weights_checksum() != saved.record["weights_checksum"]:
            raise InputError(f"the weights loaded from {saved.path} are not the saved ones; resume from another")

    @torch.no_grad()
    def update_average(self) -> None:
        # The warm-up keeps the untrained start from lingering in a short run.
        decay = min(self.ema_decay, (1 + self.progress.step) / (10 + self.progress.step))
        for name, average in self.average.items():
            average.lerp_(self.parameters[name], 1 - decay)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside, the adapter has the averaged weights, if the run keeps an average."""
        trained = {name: self.parameters[name].data for name in self.average}
        try:
            for name, average in self.average.items():
                self.parameters[name].data = average
            yield
        finally:
            for name, weight in trained.items():
                self.parameters[name].data = weight
