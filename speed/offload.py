"""Frozen layers that wait in host memory."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..runtime import release_freed_memory, warn
from .kernels import first_line


class Offload:
    """Keeps the matrices of the first layers in host memory, and two of those layers on the device.

    Layer i's matrices are lasting views of slot i % 2, so what autograd saved of them is right once it is refilled.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stored: list[Tensor] = []
        self.slots: list[Tensor] = []
        self.in_slot: list[int | None] = [None, None]
        self.pins = device.type == "cuda"
        self.copier = torch.cuda.Stream() if device.type == "cuda" else None
        self.arrived = [torch.cuda.Event(), torch.cuda.Event()] if self.copier else []

    def add(self, layer: nn.Module) -> None:
        """Takes the decoder's next layer, from the host or from the device."""
        number = len(self.stored)
        matrices = [weight for weight in layer.parameters() if weight.ndim == 2 and not weight.requires_grad]
        flat = torch.cat([weight.flatten().cpu() for weight in matrices])
        if number < 2:
            self.slots.append(torch.empty_like(flat, device=self.device))
            if self.copier:
                self.slots[number].record_stream(self.copier)
        self.stored.append(self.pinned(flat))
        views = self.slots[number % 2].split([weight.numel() for weight in matrices])
        for weight, view in zip(matrices, views, strict=True):
            weight.data = view.view(weight.shape)  # through .data, a refill does not trip autograd's version check
        layer.to(self.device)
        release_freed_memory()

    def pinned(self, flat: Tensor) -> Tensor:
        if self.pins:
            try:
                return flat.pin_memory()
            except RuntimeError as error:
                warn(f"host memory cannot be pinned ({first_line(error)}); the offloaded layers are copied more slowly")
                self.pins = False
        return flat

    def fetch(self, number: int) -> None:
        slot = number % 2
        if number not in range(len(self.stored)) or self.in_slot[slot] == number:
            return
        self.in_slot[slot] = number
        if not self.copier:
            self.slots[slot].copy_(self.stored[number])
            return
        self.copier.wait_stream(torch.cuda.current_stream())  # the slot's last user must be done
        with torch.cuda.stream(self.copier):
            self.slots[slot].copy_(self.stored[number], non_blocking=True)
            self.arrived[slot].record()

    def need(self, number: int, upcoming: int) -> None:
        self.fetch(number)
        if self.copier:
            torch.cuda.current_stream().wait_event(self.arrived[number % 2])
        self.fetch(upcoming)

    def run(self, number: int, forward: Callable[..., Tensor], *inputs: object) -> Tensor:
        if number >= len(self.stored):
            return forward(*inputs)
        self.need(number, upcoming=number + 1)
        x = forward(*inputs)
        if x.requires_grad:
            x.register_hook(lambda _: self.need(number, upcoming=number - 1))
        return x
