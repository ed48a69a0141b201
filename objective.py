"""Flow matching: the times, the noising, the loss and the learning-rate schedule."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, LRScheduler, SequentialLR

TURBO_TIMES = (1.0, 21 / 22, 0.9, 5 / 6, 0.75, 9 / 14, 0.5, 0.3)

LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Times:
    """Turbo's eight times, or the larger of two logit-normal draws, which is how the model was trained."""

    discrete: bool
    mu: float
    sigma: float

    def draw(self, rng: np.random.Generator) -> float:
        if self.discrete:
            return TURBO_TIMES[rng.integers(len(TURBO_TIMES))]
        return sigmoid(rng.normal(self.mu, self.sigma, 2).max())

    def for_validation(self) -> list[float]:
        """Eight times that each stand for an eighth of the draws. The larger of two has the squared distribution."""
        if self.discrete:
            return sorted(TURBO_TIMES)
        return [sigmoid(NormalDist(self.mu, self.sigma).inv_cdf(math.sqrt((i + 0.5) / 8))) for i in range(8)]


def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


def noised(clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    """clean, noise: [B, T, 64]; t: [B], where 1 is pure noise."""
    return torch.lerp(clean, noise, t.view(-1, 1, 1))


def flow_loss(prediction: Tensor, target: Tensor, t: Tensor) -> Tensor:
    """prediction, target: [B, T, 64] in fp32; t: [B]. Each song's mean squared error: [B]."""
    return (prediction - target).square().mean((1, 2))


def warmup_length(warmup_steps: int, total_steps: int) -> int:
    return min(warmup_steps, max(1, total_steps // 10))


def schedule(optimizer: Optimizer, lr: float, warmup_steps: int, total_steps: int, steps_done: int) -> LRScheduler:
    """Replayed up to `steps_done` rather than loaded: a saved cosine climbs back up when the run is made longer."""
    warmup = warmup_length(warmup_steps, total_steps)
    scheduler: LRScheduler = CosineAnnealingLR(optimizer, max(1, total_steps - warmup), eta_min=0.01 * lr)
    if warmup:
        scheduler = SequentialLR(optimizer, [LinearLR(optimizer, 0.1, total_iters=warmup), scheduler], [warmup])
    with warnings.catch_warnings(action="ignore"):  # torch warns of steps that come before the optimizer's
        for _ in range(steps_done):
            scheduler.step()
    return scheduler
