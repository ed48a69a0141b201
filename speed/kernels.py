"""Faster and leaner forms of the decoder's blocks. Each is tested against the plain decoder."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..decoder import Attend, Decoder, Layer, Mlp, Norm
from ..runtime import warn
from .torch_internals import sliding_flash

# The fused norm has a backward pass from this release on, and the attention kernels below have not run before it.
HAS_FUSED_KERNELS = torch.__version__ >= "2.9"
ROUNDING = 0.05  # two correct 16-bit results lie well within this relative distance


def relative_distance(actual: Tensor, expected: Tensor) -> float:
    difference = (actual.float() - expected.float()).norm()
    return float(difference / expected.float().norm().clamp_min(1e-30))


# Operations that keep less for the backward pass than autograd would


def plain_is_needed(*constants: Tensor | None) -> bool:
    """The lean forms give no gradient to their constants, and the compiler does better with the plain ones."""
    return torch.compiler.is_compiling() or any(tensor is not None and tensor.requires_grad for tensor in constants)


class LeanNorm(Function):
    """Keeps one tensor in the dtype of x, where autograd keeps one in fp32 and makes many passes over it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, shift: Tensor | None, eps: float) -> Tensor:
        wide = x.float()
        mean_square = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1]
        inverse_rms = torch.rsqrt(mean_square + eps)
        unit = (wide * inverse_rms).to(x.dtype)
        ctx.save_for_backward(unit, inverse_rms.to(x.dtype), gain)
        return unit * gain if shift is None else torch.addcmul(shift, unit, gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unit, inverse_rms, gain = ctx.saved_tensors
        # The gradient comes back from proj_out transposed. Left so, it puts every later product in a slow kernel.
        grad = grad.contiguous() * gain
        along_unit = (grad * unit).mean(-1, keepdim=True)
        return grad.addcmul_(unit, along_unit, value=-1).mul_(inverse_rms), None, None, None


def fused_norm(x: Tensor, gain: Tensor, shift: Tensor | None, eps: float) -> Tensor:
    """On CUDA, one kernel each way. Autocast would run it in fp32."""
    with torch.autocast(x.device.type, enabled=False):
        scaled = F.rms_norm(x, x.shape[-1:], gain.flatten().to(x.dtype), eps)
    return scaled if shift is None else scaled + shift


class FastNorm(Norm):
    def normalise(self, x: Tensor, gain: Tensor, shift: Tensor | None) -> Tensor:
        if plain_is_needed(gain, shift):
            return super().normalise(x, gain, shift)
        has_one_gain = gain.numel() == x.shape[-1]  # in a batch, each song has its own
        if x.is_cuda and HAS_FUSED_KERNELS and has_one_gain:
            return fused_norm(x, gain, shift, self.eps)
        # The stream may be wider than the weights, and MPS does not mix dtypes in every operation.
        dtype = torch.promote_types(x.dtype, gain.dtype)
        return LeanNorm.apply(x, gain.to(dtype), None if shift is None else shift.to(dtype), self.eps)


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


class FastMlp(Mlp):
    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if plain_is_needed():
            return super().swiglu(gate, up)
        return LeanSwiglu.apply(gate, up)


class LeanGatedAdd(Function):
    """A checkpoint recomputes up to the last saved tensor. With none saved here, it skips the last matrix product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
        ctx.gate = gate
        return torch.addcmul(x, gate, update)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        return grad, None, grad * ctx.gate


class FastLayer(Layer):
    def add_gated(self, x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
        if plain_is_needed(gate):
            return super().add_gated(x, gate, update)
        dtype = torch.promote_types(x.dtype, gate.dtype)
        return LeanGatedAdd.apply(x, gate.to(dtype), update.to(dtype))


# Attention


class BlockedAttend(Attend):
    """Runs on every device, and takes memory in proportion to the length."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.attention_window is None:
            return attend_grouped(q, k, v, mask)
        return attend_in_blocks(q, k, v, self.attention_window)


def attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, attention_window: int) -> Tensor:
    """Each block of `reach` queries meets its own keys and those of both neighbours."""
    songs, length = q.shape[:2]
    blocks = math.ceil(length / attention_window)
    spare = blocks * attention_window - length

    query_places = torch.arange(blocks * attention_window, device=q.device).view(-1, attention_window, 1)
    key_places = query_places[:, :1] + torch.arange(-attention_window, 2 * attention_window, device=q.device)
    too_far = (key_places < query_places - attention_window) | (key_places > query_places + attention_window)
    unseen = too_far | (key_places < 0) | (key_places >= length)
    bias = v.new_zeros(unseen.shape).masked_fill_(unseen, -math.inf)
    bias = bias.repeat(songs, 1, q.shape[2] // k.shape[2]).view(songs * blocks, 1, -1, 3 * attention_window)

    def with_neighbours(x: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, 0, 0, attention_window, attention_window + spare))
        return padded.unfold(1, 3 * attention_window, attention_window).movedim(-1, 2).flatten(0, 1)

    query_blocks = F.pad(q, (0, 0, 0, 0, 0, spare)).reshape(-1, attention_window, *q.shape[2:])
    out = attend_grouped(query_blocks, with_neighbours(k), with_neighbours(v), bias)
    # Negative padding cuts the spare queries off. A slice would make the compiler ask whether there are any.
    return F.pad(out.reshape(songs, -1, *q.shape[2:]), (0, 0, 0, 0, 0, -spare))


def attend_grouped(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """Heads that share a key head become further queries, which suits every fused kernel.

    `enable_gqa` would fall back to the T x S product with a mask, on Windows, and on cards before Ampere.
    """
    length = q.shape[1]
    q = q.unflatten(2, (k.shape[2], -1)).transpose(1, 2).flatten(2, 3)
    k = k.transpose(1, 2)
    v = v.transpose(1, 2)
    out = F.scaled_dot_product_attention(q, k, v, bias)
    return out.unflatten(2, (length, -1)).transpose(1, 2).flatten(2, 3)


class FlashAttend(Attend):
    """Flash attention's own sliding kernel. For the other layers, torch chooses between flash and cuDNN."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        # With fp32 weights under autocast, the norms have left q and k in fp32.
        q = q.to(v.dtype)
        k = k.to(v.dtype)
        if self.attention_window is not None:
            return sliding_flash(q, k, v, self.attention_window)
        if mask is not None:  # flash takes none
            return attend_grouped(q, k, v, mask)
        out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), enable_gqa=True)
        return out.transpose(1, 2)


@torch.inference_mode(False)
@torch.enable_grad()
def passes_trial(name: str, kind: type[Attend], device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether sliding, full and masked attention of this kind agree with the plain form on a CPU, on a small input."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, 80, heads, head_dim, generator=generator, requires_grad=True) for heads in (4, 2, 2)]
    bias = torch.where(torch.arange(80) < 50, 0.0, -math.inf).view(1, 1, 1, -1)

    def output_and_gradients(attend: Attend, arguments: list[Tensor]) -> Tensor:
        out = attend(*arguments).float().cpu()
        return torch.cat([one.detach().flatten() for one in (out, *torch.autograd.grad(out.square().sum(), inputs))])

    try:
        for attention_window, arguments in ((8, inputs), (None, inputs), (None, [*inputs, bias])):
            actual = output_and_gradients(kind(attention_window), [tensor.to(device, dtype) for tensor in arguments])
            with sdpa_kernel(SDPBackend.MATH):
                distance = relative_distance(actual, output_and_gradients(Attend(attention_window), arguments))
            if not distance < ROUNDING:
                raise RuntimeError(f"its result is {distance:.0%} off")
    except (RuntimeError, AttributeError) as error:  # the second, if torch has moved a private name
        warn(f"{name} attention does not work here ({first_line(error)}); going on without it")
        return False
    return True


@contextlib.contextmanager
def best_attention(device: torch.device, dtype: torch.dtype, head_dim: int) -> Iterator[tuple[type[Attend], str]]:
    """Yields the kind and its name. Flash and cuDNN serve if the build and the card have them, and a trial passes."""
    cuda = torch.backends.cuda
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    if major < 8 or dtype == torch.float32 or not HAS_FUSED_KERNELS:
        yield BlockedAttend, "portable attention"
        return
    switched_on = {
        SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: cuda.math_sdp_enabled(),
    }
    order = [backend for backend, is_on in switched_on.items() if is_on]
    if cuda.cudnn_sdp_enabled() and not torch.version.hip:
        # torch prefers cuDNN at capabilities 9 and 10. Elsewhere it never reaches it, even where flash is missing.
        place = 1 if major not in (9, 10) and SDPBackend.FLASH_ATTENTION in order else 0
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            if passes_trial("cuDNN's", BlockedAttend, device, dtype, head_dim):
                order.insert(place, SDPBackend.CUDNN_ATTENTION)
    with_cudnn = " with cuDNN" if SDPBackend.CUDNN_ATTENTION in order else ""
    with sdpa_kernel(order, set_priority=True):
        if cuda.is_flash_attention_available() and passes_trial("flash", FlashAttend, device, dtype, head_dim):
            yield FlashAttend, f"flash attention{with_cudnn}"
        else:
            yield BlockedAttend, f"portable attention{with_cudnn}"


def use_fast_kernels(model: nn.Module, attention: type[Attend] = BlockedAttend) -> None:
    """Changes only the classes of our blocks, so all names and weights stay. Plain `Attend` makes them all plain."""
    forms = {Norm: FastNorm, Mlp: FastMlp, Layer: FastLayer, Attend: attention}
    for module in model.modules():
        for plain, fast in forms.items():
            if isinstance(module, plain) and is_stock(type(module)):
                module.__class__ = plain if attention is Attend else fast


def is_stock(kind: type) -> bool:
    """False for a caller's subclass."""
    return kind.__module__ in (Decoder.__module__, __name__) or kind.__module__.startswith("torch.nn.")


def is_all_ours(decoder: nn.Module) -> bool:
    """Other people's code may wait for the device, draw random numbers or branch on a value."""
    is_untouched = all(is_stock(type(module)) and "forward" not in vars(module) for module in decoder.modules())
    return isinstance(decoder, Decoder) and is_untouched


def first_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0]
