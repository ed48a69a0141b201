"""Loading the frozen weights smaller than they compute, and leaving those of offloaded layers on the host."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function

from ..decoder import BaseModel, Decoder, Source, load_model, set_frozen
from ..injection import layer_number
from ..runtime import CPU, emulates

LAYER_MATRIX = re.compile(r"layers\..*_proj\.weight")


def unpacked(weight: Tensor, row_scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) if row_scales is None else weight.to(dtype).mul_(row_scales.to(dtype))


class PackedProduct(Function):
    """Unpacks the weight in each direction, and keeps no unpacked copy in between."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, row_scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.weight = weight
        ctx.row_scales = row_scales
        ctx.work_dtype = dtype
        # On a CPU, autocast would undo the choice of fp32.
        with torch.autocast("cpu", enabled=False):
            return F.linear(x.to(dtype), unpacked(weight, row_scales, dtype)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight = unpacked(ctx.weight, ctx.row_scales, ctx.work_dtype)
        return (grad.to(weight.dtype) @ weight).to(grad.dtype), None, None, None


class PackedLinear(nn.Linear):
    """A frozen layer without bias, stored smaller than it computes: as int8 with a scale a row, or in 16 bits."""

    row_scales: Tensor | None

    def __init__(self, weight: Tensor, int8: bool, work_dtype: torch.dtype) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        row_scales = None
        if int8:
            row_scales = (weight.abs().amax(1, keepdim=True) / 127).clamp_min(torch.finfo(weight.dtype).tiny)
            weight = (weight / row_scales.float()).round_().clamp_(-127, 127).to(torch.int8)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_buffer("row_scales", row_scales)
        self.work_dtype = work_dtype

    def forward(self, x: Tensor) -> Tensor:
        return PackedProduct.apply(x, self.weight, self.row_scales, self.work_dtype)


def load_packed(source: Source, device: torch.device, dtype: torch.dtype, int8: bool, offloaded: int) -> BaseModel:
    """Each weight is packed as it arrives, and the first `offloaded` layers stay on the host."""
    work_dtype = torch.float32 if emulates(device, dtype) else dtype

    def place(decoder: Decoder, name: str, stored: Tensor) -> None:
        home = CPU if layer_number(name) in range(offloaded) else device
        if LAYER_MATRIX.fullmatch(name) and (int8 or work_dtype != dtype):
            # Packing is done on the device for every layer, so that offloaded ones are rounded alike.
            packed = PackedLinear(stored.to(device, dtype), int8, work_dtype)
            decoder.set_submodule(name.removesuffix(".weight"), packed.to(home))
        else:
            set_frozen(decoder, name, stored.to(home, dtype))

    return load_model(source, device, dtype, place)
