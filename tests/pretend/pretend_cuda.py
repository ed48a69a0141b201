"""A pytest plugin that makes a CPU build of torch answer as CUDA. It shows logic, and nothing of speed or memory.

Real: the numbers, the devices' labels, CUDA's autocast rules, autograd's threads, and the trainer's CUDA branches.
Stand-ins: the kernels are the CPU's, a graph is a tape, a stream is a number, and events and the allocator do nothing.

test_pretend.py builds shim.cpp. PRETEND_SHIM names the result, and PRETEND_MAJOR is the card's compute capability.
"""

import contextlib
import ctypes
import os
from dataclasses import dataclass, field
from types import SimpleNamespace

shim = ctypes.CDLL(os.environ["PRETEND_SHIM"])  # before torch looks for its CUDA hooks
shim.become.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten
HOST = -1  # in place of a device's index


@dataclass
class Card:
    """What the device answers, and what was done with it. Each test starts with a new one."""

    major: int = int(os.environ["PRETEND_MAJOR"])
    has_flash: bool = True
    has_compiler: bool = True
    cudnn_version: int = 91900
    has_old_neighbour: bool = False  # another card in the machine, which is too old for that cuDNN
    free_bytes: int = 23 << 30
    total_bytes: int = 24 << 30
    allocator_cap: float = 1.0
    capturing: "Graph | None" = None
    graphs: list = field(default_factory=list)


card = Card()


@pytest.fixture(autouse=True, name="card")
def new_card():
    card.__init__()
    return card


# Kernels: flash attention's sliding one, which a CPU lacks, and the large products


def attention_weights(q, k, attention_window):
    scores = torch.einsum("bthd,bshd->bhts", q.float(), per_query_head(k, q)) * q.shape[-1] ** -0.5
    places = torch.arange(q.shape[1])
    return scores.masked_fill((places[:, None] - places).abs() > attention_window, -torch.inf).softmax(-1)


def per_query_head(shared, q):
    return shared.repeat_interleave(q.shape[2] // shared.shape[2], 2).float()


def flash(q, k, v, *sizes, window_size_left, **options):
    assert card.has_flash and card.major >= 8
    assert q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    out = torch.einsum("bhts,bshd->bthd", attention_weights(q, k, window_size_left), per_query_head(v, q))
    return out.to(q.dtype).contiguous(), *(torch.zeros(1) for _ in range(4))


def flash_backward(grad, q, k, v, *saved, window_size_left, **options):
    def for_shared_heads(by_pair, values):
        by_query_head = torch.einsum("bhts,bthd->bshd", by_pair, values.float())
        return by_query_head.unflatten(2, (k.shape[2], -1)).sum(3)

    assert grad.dtype == q.dtype
    weights = attention_weights(q, k, window_size_left)
    grad_weights = torch.einsum("bthd,bshd->bhts", grad.float(), per_query_head(v, q))
    grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
    grad_q = torch.einsum("bhts,bshd->bthd", grad_scores, per_query_head(k, q))
    gradients = grad_q, for_shared_heads(grad_scores, q), for_shared_heads(weights, grad)
    return tuple(gradient.to(q.dtype).contiguous() for gradient in gradients)


KERNELS = {aten._flash_attention_forward.default: flash, aten._flash_attention_backward.default: flash_backward}
# A GPU sums 16-bit products in fp32. That is also many times faster than a CPU's emulation of them.
KERNELS[aten.mm.default] = lambda a, b: (a.float() @ b.float()).to(common_dtype(a, b))
KERNELS[aten.addmm_.default] = lambda out, a, b: out.copy_((a.float() @ b.float() + out).to(common_dtype(out, a, b)))


def common_dtype(*tensors):
    (dtype,) = {tensor.dtype for tensor in tensors}
    return dtype


# Running an operation


COPIES = {aten.copy_.default, aten._to_copy.default}
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def mapped(function, value):
    """Applies it to each tensor in a value, however nested."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([mapped(function, item) for item in value])
    if type(value) is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    return value


def tensors_in(value):
    found = []
    mapped(found.append, value)
    return found


def alias(tensor, index, owner=None):
    """The same values under the label of another device."""
    result = torch.empty(0, dtype=tensor.dtype, device="cpu")
    shim.become(result._cdata, tensor._cdata, index, None if owner is None else owner._cdata)
    return result


def index_of(device):
    if device.type != "cuda":
        return HOST
    return shim.get_device() if device.index is None else device.index


def refuse_mixed_devices(operation, tensors):
    devices = {tensor.device for tensor in tensors if tensor.is_cuda or (tensor.ndim and tensor.numel())}
    may_mix = operation in COPIES or (operation in INDEXING and tensors[0].is_cuda)
    if len(devices) > 1 and not may_mix:
        raise RuntimeError(f"Expected all tensors to be on the same device: {operation} got {devices}")


def refuse_waiting_in_a_capture(operation, tensors, index):
    reads_host = any(not tensor.is_cuda and (tensor.ndim or operation in COPIES) for tensor in tensors)
    if reads_host or index == HOST or WAITING.intersection(operation.tags):
        card.capturing.is_broken = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({operation})")


def refuse_triton_without_a_compiler(operation, tensors):
    is_outer_product = operation is aten.bmm.default and tensors[0].shape[2] == 1
    if is_outer_product and not card.has_compiler:
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")


def run_on_host(operation, args, kwargs, index):
    labelled = []  # pairs of a host alias and the tensor that it stands for

    def to_host(tensor):
        if not tensor.is_cuda:
            return tensor
        labelled.append((alias(tensor, HOST), tensor))
        return labelled[-1][0]

    def to_device(result):
        for on_host, on_device in labelled:
            if on_host is result and operation._schema.is_mutable:
                if (result.shape, result.stride()) != (on_device.shape, on_device.stride()):
                    shim.become(on_device._cdata, result._cdata, index, None)
                return on_device
        viewed = (on_device for on_host, on_device in labelled if torch._C._is_alias_of(on_host, result))
        return alias(result, index, next(viewed, None))

    args, kwargs = mapped(to_host, (args, kwargs))
    kernel = KERNELS.get(operation, operation)
    graph = card.capturing
    if graph and operation._schema.is_mutable:
        graph.overwritten.append((args[0], args[0].clone()))
    result = kernel(*args, **kwargs)
    if graph and not operation.is_view:
        graph.tape.append((kernel, args, kwargs, result))
    return result if index == HOST else mapped(to_device, result)


class Pretend(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = tensors_in((args, kwargs))
        on_device = [tensor for tensor in tensors if tensor.is_cuda]
        asked = kwargs.get("device")
        makes_on_device = asked is not None and asked.type == "cuda"
        if not (on_device or makes_on_device) or operation is aten._has_compatible_shallow_copy_type.default:
            return operation(*args, **kwargs)
        index = index_of(asked or (args[0] if operation is aten.copy_.default else on_device[0]).device)
        refuse_mixed_devices(operation, tensors)
        refuse_triton_without_a_compiler(operation, tensors)
        if card.capturing:
            refuse_waiting_in_a_capture(operation, tensors, index)
        if makes_on_device:
            kwargs["device"] = torch.device("cpu")
        kwargs.pop("pin_memory", None)
        return run_on_host(operation, args, kwargs, index)


# What torch.cuda offers


class Graph:
    """A capture notes each operation with its very tensors, and changes nothing. A replay runs no other Python."""

    def __init__(self):
        self.tape = []
        self.overwritten = []
        self.is_broken = False
        self.replays = 0

    def capture_begin(self, *pool, **options):
        assert shim.get_stream() != 0, "CUDA graphs must be captured on a non-default stream"
        card.capturing = self
        self.waits_before = shim.get_waits()

    def capture_end(self):
        card.capturing = None
        while self.overwritten:
            tensor, value = self.overwritten.pop()
            tensor.data.copy_(value)
        if self.is_broken or self.waits_before != shim.get_waits():
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        card.graphs.append(self)

    def replay(self):
        self.replays += 1
        with _disable_current_modes(), torch.no_grad():
            for kernel, args, kwargs, result in self.tape:
                for old, new in zip(tensors_in(result), tensors_in(kernel(*args, **kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def nothing(*arguments, **options):
    return None


class Stream:
    wait_stream = wait_event = synchronize = nothing

    def __init__(self, number=1):
        self.number = number


class Event:
    record = nothing


class OnStream:
    """A class, because torch.cuda.graph makes its context long before it enters it."""

    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        self.before = shim.get_stream()
        shim.set_stream(self.stream.number)

    def __exit__(self, *error):
        shim.set_stream(self.before)


@contextlib.contextmanager
def on_device(device):
    before = shim.get_device()
    shim.set_device(device if isinstance(device, int) else index_of(torch.device(device)))
    try:
        yield
    finally:
        shim.set_device(before)


CpuGenerator = torch.Generator


class MakesCpuGenerators(type):
    def __call__(cls, device="cpu"):
        return CpuGenerator()

    def __instancecheck__(cls, value):
        return isinstance(value, CpuGenerator)


def properties(device=None):
    return SimpleNamespace(
        name="Pretend",
        major=card.major,
        minor=5,
        is_integrated=False,
        total_memory=card.total_bytes,
        gcnArchName="gfx1100",
    )


def cudnn_version():
    if card.has_old_neighbour:
        raise RuntimeError(f"cuDNN version {card.cudnn_version} is not compatible with devices with SM < 7.5.")
    return card.cudnn_version


def install():
    # These look for a device when they are imported, and must not find this one.
    for name in ("peft", "lycoris.modules.lokr", "torch._dynamo"):
        __import__(name)
    idle = ["_lazy_init", "empty_cache", "synchronize", "get_rng_state", "set_rng_state", "manual_seed"]
    vars(torch.cuda).update(
        dict.fromkeys(idle, nothing),
        is_available=lambda: True,
        device_count=lambda: 2,
        current_device=shim.get_device,
        device=on_device,
        get_device_properties=properties,
        get_device_capability=lambda device=None: (card.major, 5),
        get_arch_list=lambda: ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"],
        get_device_name=lambda device=None: "Pretend",
        is_bf16_supported=lambda *arguments, **options: True,
        mem_get_info=lambda device=None: (card.free_bytes, card.total_bytes),
        memory_reserved=lambda device=None: 0,
        memory_allocated=lambda device=None: 0,
        max_memory_reserved=lambda device=None: 0,
        get_per_process_memory_fraction=lambda device=None: card.allocator_cap,
        set_per_process_memory_fraction=lambda share, device=None: setattr(card, "allocator_cap", share),
        Stream=Stream,
        Event=Event,
        stream=OnStream,
        current_stream=lambda device=None: Stream(shim.get_stream()),
        CUDAGraph=Graph,
        graph_pool_handle=lambda: (0, 1),
        is_current_stream_capturing=lambda: card.capturing is not None,
    )
    torch.backends.cuda.is_flash_attention_available = lambda: card.has_flash
    torch.backends.cudnn.version = cudnn_version
    torch.Generator = MakesCpuGenerators("Generator", (), {})
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.Tensor.record_stream = nothing
    torch._C._host_emptyCache = nothing
    torch._C._set_only_lift_cpu_tensors(True)
    Pretend().__enter__()


install()
