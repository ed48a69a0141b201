"""Running the decoder's layers by the plan."""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..acestep_lora import replace_forward
from ..decoder import Attend, BaseModel, Decoder
from ..runtime import Result, is_out_of_memory, release_freed_memory, warn
from .graphs import Graphs
from .kernels import best_attention, use_fast_kernels
from .offload import Offload
from .padding import accept_padded_conditions
from .plan import Plan
from .torch_internals import compiling_for_all_lengths

TRIM_EVERY = 2  # recomputed layers on a CPU; each trim costs page faults


class Runner:
    """Runs the decoder's layers and passes by the plan, and makes the plan leaner when memory runs out."""

    def __init__(self, model: BaseModel, plan: Plan, is_all_ours: bool = True) -> None:
        self.layers = model.decoder.layers if isinstance(model.decoder, Decoder) else nn.ModuleList()
        self.device = model.device
        self.is_all_ours = is_all_ours
        self.plan = plan
        self.offload = Offload(model.device)
        self.graphs = Graphs()
        self.kernels = "the decoder's own kernels"

    def offload_as_planned(self) -> None:
        for layer in list(self.layers)[len(self.offload.stored) : self.plan.offloaded]:
            self.offload.add(layer)

    def recomputing(self, number: int, forward: Callable[..., Tensor], *inputs: object) -> Tensor:
        if number >= self.plan.recomputed or not torch.is_grad_enabled():
            return forward(*inputs)

        def frugal_forward(*inputs: object) -> Tensor:
            if self.device.type == "cpu" and number % TRIM_EVERY == 0:
                release_freed_memory()
            return forward(*inputs)

        # No layer of ours draws random numbers, and a capture would refuse to save their state.
        return checkpoint(frugal_forward, *inputs, use_reentrant=False, preserve_rng_state=not self.is_all_ours)

    def retry_if_out_of_memory(self, compute: Callable[[], Result], before_retry: Callable[[], None]) -> Result:
        """If the estimate was too low, or another program took the memory, computes again with a leaner plan."""
        while True:
            try:
                return compute()
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and self.reduce_memory()):
                    raise
            gc.collect()
            torch.cuda.empty_cache()  # cuBLAS and cuDNN cannot use what torch has cached
            self.offload_as_planned()
            before_retry()

    def reduce_memory(self) -> bool:
        """Returns False when there is nothing left to give up."""
        plan = self.plan
        if self.graphs.most:
            self.graphs.stop("out of memory")
        elif plan.recomputed < plan.most_recomputed:
            plan.recomputed = math.ceil((plan.recomputed + plan.most_recomputed) / 2)
            warn(f"out of memory; going on with {plan.recomputed} layers checkpointed")
        elif plan.offloaded < plan.most_offloaded:
            plan.offloaded = math.ceil((plan.offloaded + plan.most_offloaded) / 2)
            warn(f"out of memory; going on with {plan.offloaded} layers offloaded")
        else:
            return False
        return True


@contextlib.contextmanager
def transformed(model: BaseModel, runner: Runner, fast_kernels: bool = True, compile: bool = False) -> Iterator[None]:
    """Applies every fast and lean path to the plain decoder, in this order, from the inside out."""
    with contextlib.ExitStack() as undo:
        undo.callback(runner.graphs.by_shape.clear)
        if isinstance(model.decoder, Decoder):
            for module in model.decoder.modules():
                undo.callback(setattr, module, "__class__", type(module))
            attention = Attend
            if fast_kernels:
                head_dim = model.decoder.config.head_dim
                attention, runner.kernels = undo.enter_context(best_attention(model.device, model.dtype, head_dim))
            use_fast_kernels(model.decoder, attention)
            accept_padded_conditions(model.decoder)
        compile = compile and undo.enter_context(compiling_for_all_lengths())
        if compile:
            runner.kernels += ", compiled layers"
        for number, layer in enumerate(runner.layers):
            forward = torch.compile(layer.forward, dynamic=True) if compile else layer.forward
            forward = functools.partial(runner.recomputing, number, forward)
            # Offloading goes outside the checkpoint, so that recomputing fetches nothing.
            undo.enter_context(replace_forward(layer, functools.partial(runner.offload.run, number, forward)))
        runner.offload_as_planned()
        yield
