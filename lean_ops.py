"""Operations that keep less for the backward pass than autograd would. Each is tested against its plain form."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function

from .device import cpu_has_native_bf16

FEW_KEYS = 512


def plain_is_needed(*constants: Tensor | None) -> bool:
    """The lean forms give no gradient to their constants, and the compiler does better with the plain ones."""
    return torch.compiler.is_compiling() or any(tensor is not None and tensor.requires_grad for tensor in constants)


def rms_norm(x: Tensor, gain: Tensor, shift: Tensor | None, eps: float) -> Tensor:
    if not plain_is_needed(gain, shift):
        return LeanNorm.apply(x, gain, shift, eps)
    wide = x.float()
    scaled = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * gain
    return scaled if shift is None else scaled + shift


class LeanNorm(Function):
    """Keeps one tensor in the compute dtype, where autograd keeps one in fp32 and makes many passes over it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, shift: Tensor | None, eps: float) -> Tensor:
        wide = x.float()
        inverse_rms = torch.rsqrt(torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1] + eps)
        unit = (wide * inverse_rms).to(x.dtype)
        ctx.save_for_backward(unit, inverse_rms.to(x.dtype), gain)
        return unit * gain if shift is None else torch.addcmul(shift, unit, gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unit, inverse_rms, gain = ctx.saved_tensors
        grad = grad * gain
        along_unit = (grad * unit).mean(-1, keepdim=True)
        return grad.addcmul_(unit, along_unit, value=-1).mul_(inverse_rms), None, None, None


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up if plain_is_needed() else LeanSwiglu.apply(gate, up)


class LeanSwiglu(Function):
    """Keeps two of the layer's widest tensors instead of three."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)


def gated_add(x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
    return x + gate * update if plain_is_needed(gate) else LeanGatedAdd.apply(x, gate, update)


class LeanGatedAdd(Function):
    """A checkpoint recomputes up to the last saved tensor. With none saved here, it skips the last matrix product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
        ctx.gate = gate
        return torch.addcmul(x, gate, update)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        return grad, None, grad * ctx.gate


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """[B, heads, T, d]. Over few keys, a CPU's bf16 matrix products take a third of its fused kernel's time."""
    if plain_is_needed() or not (
        q.is_cpu and q.dtype == torch.bfloat16 and k.shape[2] <= FEW_KEYS and cpu_has_native_bf16()
    ):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
    queries, keys, scale = q.flatten(0, 1), k.flatten(0, 1).mT, q.shape[-1] ** -0.5
    bias = q.new_zeros(()) if mask is None else mask.expand(*q.shape[:3], -1).flatten(0, 1)
    with torch.no_grad():  # taken off inside the product, before its rounding, which would blur large scores
        bias = bias - torch.baddbmm(bias, queries, keys, alpha=scale).amax(-1, keepdim=True).nan_to_num(neginf=0)
    return (torch.baddbmm(bias, queries, keys, alpha=scale).softmax(-1) @ v.flatten(0, 1)).view(q.shape)


class MaskedProduct(Function):
    """(x · keep) @ weightᵀ. Keeps x, which q, k and v share, and a byte a value; dropout keeps two copies each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, keep, weight)
        return F.linear(x * keep, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor]:
        x, keep, weight = ctx.saved_tensors
        keep = keep.to(x.dtype)
        return (grad @ weight).mul_(keep) if ctx.needs_input_grad[0] else None, None, grad.T @ (x * keep)


class KroneckerProduct(Function):
    """x @ kron(w1, w2)ᵀ without the big matrix. x: [N, c, d]; w1: [a, c]; w2: [b, d]; the result: [N, a, b]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
        ctx.save_for_backward(x, w1, w2)
        return torch.bmm(w1.expand(x.shape[0], -1, -1), F.linear(x, w2))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, w1, w2 = ctx.saved_tensors
        grad_inner = torch.bmm(w1.T.contiguous().expand(x.shape[0], -1, -1), grad)
        grad_w1 = torch.bmm(grad, F.linear(x, w2).mT).sum(0)
        grad_w2 = grad_inner.flatten(0, 1).T @ x.flatten(0, 1)
        return grad_inner @ w2 if ctx.needs_input_grad[0] else None, grad_w1, grad_w2


def unpacked(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) if scale is None else weight.to(dtype).mul_(scale.to(dtype))


class PackedProduct(Function):
    """Unpacks the weight in each pass and keeps no unpacked copy between them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.weight, ctx.scale, ctx.work_dtype = weight, scale, dtype
        with torch.autocast(x.device.type, enabled=False) if x.is_cpu else contextlib.nullcontext():
            return F.linear(x.to(dtype), unpacked(weight, scale, dtype)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight = unpacked(ctx.weight, ctx.scale, ctx.work_dtype)
        return (grad.to(ctx.work_dtype) @ weight).to(grad.dtype), None, None, None


class PackedLinear(nn.Linear):
    """A frozen layer without bias, stored smaller than it computes: as int8 with a scale a row, or in 16 bits."""

    row_scales: Tensor | None

    def __init__(self, weight: Tensor, int8: bool, work_dtype: torch.dtype) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        scale = None
        if int8:
            scale = (weight.abs().amax(1, keepdim=True) / 127).clamp_min(torch.finfo(weight.dtype).tiny)
            weight = (weight / scale.float()).round_().clamp_(-127, 127).to(torch.int8)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_buffer("row_scales", scale)
        self.work_dtype = work_dtype

    def forward(self, x: Tensor) -> Tensor:
        return PackedProduct.apply(x, self.weight, self.row_scales, self.work_dtype)
