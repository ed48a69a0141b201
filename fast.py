"""The same numbers in less time: kernels, compiling and CUDA graphs. Each is tested against the plain decoder."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function

from .console import warn
from .data import Batch
from .decoder import Attend, Decoder, Layer, Mlp, Norm
from .device import cpu_has_native_bf16
from .options import TrainConfig

# The fused norm has a backward pass from this release on, and the attention kernels below have not run before it.
HAS_FUSED_KERNELS = torch.__version__ >= "2.9"
FEW_KEYS = 512
MOST_GRAPHS = 64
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

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.reach is None:
            return attend_grouped(q, k, v, None)
        return attend_in_blocks(q, k, v, self.reach)


def attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, reach: int) -> Tensor:
    """Each block of `reach` queries meets its own keys and those of both neighbours."""
    songs, length = q.shape[:2]
    blocks = math.ceil(length / reach)
    spare = blocks * reach - length

    query_places = torch.arange(blocks * reach, device=q.device).view(-1, reach, 1)
    key_places = query_places[:, :1] + torch.arange(-reach, 2 * reach, device=q.device)
    too_far = (key_places < query_places - reach) | (key_places > query_places + reach)
    unseen = too_far | (key_places < 0) | (key_places >= length)
    bias = v.new_zeros(unseen.shape).masked_fill_(unseen, -math.inf)
    bias = bias.repeat(songs, 1, q.shape[2] // k.shape[2]).view(songs * blocks, 1, -1, 3 * reach)

    def with_neighbours(x: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, 0, 0, reach, reach + spare))
        return padded.unfold(1, 3 * reach, reach).movedim(-1, 2).flatten(0, 1)

    query_blocks = F.pad(q, (0, 0, 0, 0, 0, spare)).reshape(-1, reach, *q.shape[2:])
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
    is_cpu_bf16 = not plain_is_needed() and q.is_cpu and q.dtype == torch.bfloat16 and cpu_has_native_bf16()
    if is_cpu_bf16 and k.shape[2] <= FEW_KEYS:
        out = attend_by_products(q, k, v, bias)
    else:
        out = F.scaled_dot_product_attention(q, k, v, bias)
    return out.unflatten(2, (length, -1)).transpose(1, 2).flatten(2, 3)


def attend_by_products(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """[B, heads, T, d]. Over few keys, a CPU's native bf16 products take a third of its fused kernel's time."""
    queries = q.flatten(0, 1)
    keys = k.flatten(0, 1).mT
    scale = q.shape[-1] ** -0.5
    bias = q.new_zeros(()) if bias is None else bias.expand(*q.shape[:3], -1).flatten(0, 1)
    # The largest score is taken off inside the product, because rounding to bf16 would blur large ones.
    with torch.no_grad():
        largest = torch.baddbmm(bias, queries, keys, alpha=scale).amax(-1, keepdim=True).nan_to_num(neginf=0)
    weights = torch.baddbmm(bias - largest, queries, keys, alpha=scale).softmax(-1)
    return (weights @ v.flatten(0, 1)).view(q.shape)


class FlashAttend(Attend):
    """Flash attention's own sliding kernel. For the other layers, torch chooses between flash and cuDNN."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # With fp32 weights under autocast, the norms have left q and k in fp32.
        q = q.to(v.dtype)
        k = k.to(v.dtype)
        if self.reach is not None:
            return sliding_flash(q, k, v, self.reach)
        out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), enable_gqa=True)
        return out.transpose(1, 2)


def sliding_flash(q: Tensor, k: Tensor, v: Tensor, reach: int) -> Tensor:
    """scaled_dot_product_attention has no argument for this kernel's reach."""
    length = q.shape[1]
    return torch.ops.aten._flash_attention_forward(
        q, k, v, None, None, length, length, 0.0, False, False, window_size_left=reach, window_size_right=reach
    )[0]


def should_have_flash(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda" or dtype == torch.float32 or not HAS_FUSED_KERNELS:
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device)[0] >= 8


@torch.inference_mode(False)
@torch.enable_grad()
def best_attention(device: torch.device, dtype: torch.dtype, head_dim: int) -> type[Attend]:
    """Flash, if the build and the card have it and a small trial agrees with the plain form."""
    if not should_have_flash(device, dtype):
        return BlockedAttend
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, 67, heads, head_dim, generator=generator) for heads in (4, 2, 2)]
    inputs = [tensor.to(device, dtype).requires_grad_() for tensor in inputs]

    def output_and_gradients(attend: Attend) -> Tensor:
        out = attend(*inputs)
        gradients = torch.autograd.grad(out.square().sum(), inputs)
        return torch.cat([tensor.detach().flatten() for tensor in (out, *gradients)])

    try:
        for reach in (8, None):
            distance = relative_distance(output_and_gradients(FlashAttend(reach)), output_and_gradients(Attend(reach)))
            if not distance < ROUNDING:
                raise RuntimeError(f"its result is {distance:.0%} off")
    except RuntimeError as error:
        warn(f"flash attention does not work here ({first_line(error)}); using the portable kernel")
        return BlockedAttend
    return FlashAttend


def use_fast_kernels(model: nn.Module, attention: type[Attend] = BlockedAttend) -> None:
    """Gives the decoder's blocks their fast forms. Only the classes change, so all names and weights stay."""
    fast_forms = {Norm: FastNorm, Mlp: FastMlp, Layer: FastLayer, Attend: attention}
    for module in model.modules():
        for plain, fast in fast_forms.items():
            if isinstance(module, plain):
                module.__class__ = fast


# Compiling


@contextlib.contextmanager
def compiled_layers() -> Iterator[Callable[..., Tensor]]:
    """Yields Layer.forward, compiled for all lengths at once."""
    # There are two kinds of layer, each with and without gradients, the adapter, and a one-row condition.
    enough_variants = torch._dynamo.config.patch(recompile_limit=128)
    # Sizes that are equal by chance in the first song must not be assumed equal in all.
    no_chance_sizes = torch.fx.experimental._config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with enough_variants, no_chance_sizes:
        yield torch.compile(Layer.forward, dynamic=True)


def is_compiler_error(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0]


# CUDA graphs


class CudaRecorder:
    """All of the graphs' code that only CUDA can run. They share one pool, so they cost what the largest does."""

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()

    def warm_up(self, work: Callable[[], Any]) -> Any:
        """Libraries set themselves up at their first use on a stream, which they cannot do during a capture."""
        # What earlier passes left belongs to another stream. This one could neither use it nor wait for it.
        gc.collect()
        torch.cuda.empty_cache()
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                return work()
        finally:
            self.stream.synchronize()

    def record(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Runs nothing. Returns the function that replays the work, and the tensor in which each replay ends."""
        try:
            return self.capture(work)
        except RuntimeError:
            self.clean_up()
            raise

    def capture(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        graph = torch.cuda.CUDAGraph()
        # thread_local leaves the threads that read songs and write checkpoints free to go on.
        capture = torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local")
        # A capture that fails does not put the current stream back, so an outer context does.
        with torch.cuda.stream(torch.cuda.current_stream()), capture:
            result = work()
        return graph.replay, result

    def clean_up(self) -> None:
        """A broken capture can leave the allocator and the random generator believing that it goes on."""
        with contextlib.suppress(RuntimeError, AttributeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self.pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), self.pool)
        # Only a capture that succeeds resets the generator.
        self.pool = torch.cuda.graph_pool_handle()
        with contextlib.suppress(RuntimeError):
            self.capture(lambda: torch.zeros(1, device="cuda"))


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def graphs_apply(config: TrainConfig, device: torch.device, decoder: nn.Module, has_own_loss: bool) -> bool:
    """Other people's code may wait for the device or branch on a value, which a replay would not repeat."""
    obstacles = {
        f"the device is {device}": not can_record(device),
        "the decoder is not ours": not isinstance(decoder, Decoder),
        "the loss is the caller's": has_own_loss,
        "layers are offloaded": bool(config.offload_layers),
    }
    present = [obstacle for obstacle, holds in obstacles.items() if holds]
    if present and config.cuda_graphs:
        warn(f"--cuda-graphs does not apply, because {' and '.join(present)}")
    return not present and config.cuda_graphs is not False


class Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: Batch
    result: Tensor


class Graphs:
    """Replays each kind of pass as one graph for each shape of song, instead of launching thousands of kernels.

    A pass must not wait for the device, and must read all that changes from its batch or from lasting tensors.
    """

    def __init__(self) -> None:
        self.recorder: CudaRecorder | None = None  # None while the passes run plainly
        self.captured: dict[object, Graph] = {}

    def start(self, rehearse: Callable[[], list[Tensor]]) -> None:
        """Turns the graphs on, if the rehearsal gives the same results with them as without."""
        try:
            recorder = CudaRecorder()
            expected = recorder.warm_up(rehearse)
            self.recorder = recorder
            actual = rehearse()
        except RuntimeError as error:
            self.stop(first_line(error))
            return
        for replayed, plain in zip(actual, expected, strict=True):
            # A gradient may overflow either way while the GradScaler is still finding its scale.
            if plain.isfinite().all() and not relative_distance(replayed, plain) < ROUNDING:
                self.stop("a replay differs from the plain pass")
                return

    def stop(self, reason: str) -> None:
        warn(f"going on without CUDA graphs: {reason}")
        self.release()

    def release(self) -> None:
        self.recorder = None
        self.captured.clear()

    def run(self, one_pass: Callable[..., Tensor], batch: Batch, *constants: object) -> Tensor:
        """The same as one_pass(batch, *constants)."""
        key = (one_pass, *(tensor.shape for tensor in batch.tensors()))
        if self.recorder and key not in self.captured and len(self.captured) < MOST_GRAPHS:
            inputs = batch.clone()
            try:
                replay, result = self.recorder.record(lambda: one_pass(inputs, *constants))
                self.captured[key] = Graph(replay, inputs, result)
            except RuntimeError as error:
                self.stop(f"a capture failed ({first_line(error)})")
        if key not in self.captured:
            return one_pass(batch, *constants)
        graph = self.captured[key]
        for slot, tensor in zip(graph.inputs.tensors(), batch.tensors(), strict=True):
            slot.copy_(tensor)
        graph.replay()
        return graph.result.clone()  # the next replay of any graph may reuse this memory
