"""Generating latents: Euler steps from noise, with the official guidance."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...decoder import LATENT_CHANNELS, BaseModel
from ...runtime import progress_bar
from ...settings import default_shift

MOMENTUM = -0.75
LARGEST_PUSH = 2.5


class Inputs(NamedTuple):
    noise: Tensor  # [T, 64]
    context: Tensor  # [T, 128]
    condition: Tensor  # [rows, width]


class Cover(NamedTuple):
    context: Tensor  # [T, 128], with a song's hints
    condition: Tensor  # [rows, width], under the instruction that goes with hints
    strength: float  # the share of the steps that get these two

    def steps_of(self, steps: int) -> int:
        return int(self.strength * steps)


@dataclass(frozen=True)
class Sampling:
    steps: int
    guidance: float
    shift: float = 3.0

    @classmethod
    def usual(cls, model: BaseModel) -> "Sampling":
        return cls(8, 1.0, default_shift(model.name)) if model.sizes.is_turbo else cls(32, 7.0)

    def times(self) -> list[float]:
        even = [1 - i / self.steps for i in range(self.steps + 1)]
        return [self.shift * u / (1 + (self.shift - 1) * u) for u in even]


def seeded_noise(frames: int, seed: int) -> Tensor:
    """Drawn on the CPU, so that a seed means the same on every device."""
    return torch.randn(frames, LATENT_CHANNELS, generator=torch.Generator().manual_seed(seed))


def guided(velocity: Tensor, momentum: Tensor, guidance: float) -> Tensor:
    """velocity, momentum: [1, T, 64]. Norms and projections run along time, for each channel."""
    push = momentum * (LARGEST_PUSH / momentum.norm(dim=1, keepdim=True)).clamp(max=1)
    direction = F.normalize(velocity, dim=1)
    return velocity + (guidance - 1) * (push - (push * direction).sum(1, keepdim=True) * direction)


@torch.no_grad()
def generate(
    model: BaseModel, noise: Tensor, context: Tensor, condition: Tensor, sampling: Sampling, cover: Cover | None = None
) -> Tensor:
    """noise: [T, 64]; context: [T, 128]; condition: [rows, width]. The latents [T, 64], on the CPU."""
    x = noise[None].to(model.device)
    plain = context[None].to(model.device), condition.to(model.device)
    hinted = (cover.context[None].to(model.device), cover.condition.to(model.device)) if cover else plain
    hinted_steps = cover.steps_of(sampling.steps) if cover else 0
    momentum = torch.zeros_like(x)
    for step, (now, later) in enumerate(progress_bar(list(pairwise(sampling.times())), "Sampling")):
        context, condition = hinted if step < hinted_steps else plain
        t = torch.full([1], now, device=model.device)
        velocity = model.velocity(x, t, context, condition[None])
        if sampling.guidance != 1 and model.null_condition is not None:
            unconditioned = model.velocity(x, t, context, model.null_condition[None].to(model.device))
            momentum = velocity - unconditioned + MOMENTUM * momentum
            velocity = guided(velocity, momentum, sampling.guidance)
        x = x - velocity * (now - later)
    return x[0].cpu()
