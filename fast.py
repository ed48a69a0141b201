"""The same numbers in less time: kernels and CUDA graphs. Each is tested against the plain decoder."""

import contextlib
import gc
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn.attention import SDPBackend, sdpa_kernel

from .console import warn
from .data import Batch, Dataset
from .decoder import Attend, Decoder, Layer, Mlp, Norm
from .device import cpu_has_native_bf16, release_graph_pool, sliding_flash
from .options import TrainConfig
from .song_files import Song

# The fused norm has a backward pass from this release on, and the attention kernels below have not run before it.
HAS_FUSED_KERNELS = torch.__version__ >= "2.9"
FEW_KEYS = 512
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


class MaskedProduct(Function):
    """(x · keep) @ weightᵀ. It keeps x, which q, k and v share, where plain dropout keeps a copy for each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, keep, weight)
        return F.linear(x * keep, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor]:
        x, keep, weight = ctx.saved_tensors
        grad_x = (grad @ weight).mul_(keep) if ctx.needs_input_grad[0] else None
        return grad_x, None, grad.T @ (x * keep)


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
        grad_x = grad_inner @ w2 if ctx.needs_input_grad[0] else None
        grad_w1 = torch.bmm(grad, F.linear(x, w2).mT).sum(0)
        grad_w2 = grad_inner.flatten(0, 1).T @ x.flatten(0, 1)
        return grad_x, grad_w1, grad_w2


# Attention


class BlockedAttend(Attend):
    """Runs on every device, and takes memory in proportion to the length."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.reach is None:
            return attend_grouped(q, k, v, mask)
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
    """[B, heads, T, d]. Over few keys, a CPU's native bf16 products are faster than its fused kernel."""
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

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        # With fp32 weights under autocast, the norms have left q and k in fp32.
        q = q.to(v.dtype)
        k = k.to(v.dtype)
        if self.reach is not None:
            return sliding_flash(q, k, v, self.reach)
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
        for reach, arguments in ((8, inputs), (None, inputs), (None, [*inputs, bias])):
            actual = output_and_gradients(kind(reach), [tensor.to(device, dtype) for tensor in arguments])
            with sdpa_kernel(SDPBackend.MATH):
                distance = relative_distance(actual, output_and_gradients(Attend(reach), arguments))
            if not distance < ROUNDING:
                raise RuntimeError(f"its result is {distance:.0%} off")
    except RuntimeError as error:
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
        # By itself, torch prefers cuDNN from Hopper on, and before that never reaches it, even where flash is missing.
        place = 1 if major < 9 and SDPBackend.FLASH_ATTENTION in order else 0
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


# CUDA graphs


def graphs_apply(config: TrainConfig, device: torch.device, decoder: nn.Module, has_own_loss: bool) -> bool:
    obstacles = {
        f"the device is {device}": device.type != "cuda",
        "the decoder has code that is not ours": not is_all_ours(decoder),
        "the loss is the caller's": has_own_loss,
        "the kernels are the plain ones": not config.fast_kernels,
        "layers are offloaded": bool(config.offload_layers),
    }
    present = [obstacle for obstacle, holds in obstacles.items() if holds]
    if present and config.cuda_graphs:
        warn(f"--cuda-graphs does not apply, because {' and '.join(present)}")
    return not present and config.cuda_graphs is not False


def row_counts(song: Song, data: Dataset) -> set[int]:
    """The sizes that the song's condition can have in a pass."""
    counts = {song.rows}
    if song.has_hints and (data.config.hint_ratio or song in data.held_out):
        counts.add(song.hinted_rows)
    if data.config.cfg_ratio and song in data.repeats:
        counts.add(1)
    return counts


def groups_of_one_shape(data: Dataset) -> list[list[Song]]:
    """The songs whose passes are of the same kind and length, and so differ at most in their conditions."""
    groups = defaultdict(list)
    for kind, songs in enumerate([list(data.repeats), data.held_out, data.preserved]):
        for song in songs:
            groups[kind, data.frames_used(song)].append(song)
    return list(groups.values())


def padded_sizes(data: Dataset) -> dict[Song, int]:
    """Where such passes do differ, their conditions are padded to one of three sizes."""
    padded: dict[Song, int] = {}
    for songs in groups_of_one_shape(data):
        counts = set().union(*(row_counts(song, data) for song in songs))
        largest = 64 * math.ceil(max(counts) / 64)  # so that a quarter is still a multiple of 16, as kernels like
        sizes = (largest // 4, largest // 2, largest)
        if len(counts) > 1:
            padded |= {song: min(size for size in sizes if size >= max(row_counts(song, data))) for song in songs}
    return padded


class Graph(NamedTuple):
    captured: Any
    inputs: Batch
    result: Tensor


class Graphs:
    """Replays each kind of pass as one graph for each shape of batch, instead of launching thousands of kernels.

    A pass must not wait for the device, and must read all that changes from its batch or from lasting tensors.
    The graphs share one pool, so their activations cost what those of the largest do.
    """

    def __init__(self) -> None:
        self.most = 0  # as many as the plan has memory for; further shapes run plainly
        self.by_shape: dict[object, Graph] = {}

    def start(self, most: int, rehearse: Callable[[], list[Tensor]]) -> None:
        """Turns the graphs on, if the rehearsal gives the same results with them as without."""
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()
        try:
            # Libraries set themselves up at their first use on a stream, which they cannot do during a capture.
            gc.collect()
            with self.on_own_stream():
                expected = rehearse()
            self.most = most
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
        self.most = 0
        self.by_shape.clear()

    @contextlib.contextmanager
    def on_own_stream(self) -> Iterator[None]:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # what earlier passes left belongs to another stream, and this one could not use it
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            torch.cuda.synchronize()

    def capture(self, work: Callable[[], Tensor]) -> tuple[Any, Tensor]:
        """Runs nothing. Returns the graph, and the tensor in which each of its replays ends."""
        graph = torch.cuda.CUDAGraph()
        with self.on_own_stream():
            # thread_local leaves the threads that read songs and write checkpoints free to go on.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                return graph, work()
            finally:
                self.end_capture(graph)

    def end_capture(self, graph: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            release_graph_pool(self.pool)
            # The random generator also believes that the capture goes on, until another one has ended well.
            with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self.stream):
                torch.zeros(1, device="cuda")
            raise

    def run(self, one_pass: Callable[..., Tensor], batch: Batch, *constants: object) -> Tensor:
        """The same as one_pass(batch, *constants)."""
        key = (one_pass, *(tensor.shape for tensor in batch.tensors()))
        if key not in self.by_shape and len(self.by_shape) < self.most:
            try:
                captured, result = self.capture(lambda: one_pass(batch, *constants))
                self.by_shape[key] = Graph(captured, batch, result)
            except RuntimeError as error:
                # The end of a broken capture raises an error of its own, which hides the first.
                self.stop(f"a capture failed ({first_line(error.__context__ or error)})")
        if key not in self.by_shape:
            return one_pass(batch, *constants)
        graph = self.by_shape[key]
        for slot, tensor in zip(graph.inputs.tensors(), batch.tensors(), strict=True):
            slot.copy_(tensor)
        graph.captured.replay()
        return graph.result.clone()  # the next replay of any graph may reuse this memory
