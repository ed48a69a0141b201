"""Every private name of torch that this folder uses. One that moves costs its fast path, and fails a test."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..runtime import warn


def sliding_flash(q: Tensor, k: Tensor, v: Tensor, attention_window: int) -> Tensor:
    """scaled_dot_product_attention has no argument for this kernel's reach."""
    length = q.shape[1]
    return torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        None,
        None,
        length,
        length,
        0.0,
        False,
        False,
        window_size_left=attention_window,
        window_size_right=attention_window,
    )[0]


def release_graph_pool(pool: Any) -> None:
    """After a broken capture, the allocator keeps the pool, and in some versions believes that the capture goes on."""
    # The first name is that of torch 2.7.
    for name in ("_cuda_endAllocateCurrentStreamToPool", "_cuda_endAllocateToPool", "_cuda_releasePool"):
        with contextlib.suppress(RuntimeError, AttributeError):
            getattr(torch._C, name)(torch.cuda.current_device(), pool)


@contextlib.contextmanager
def compiling_for_all_lengths() -> Iterator[bool]:
    """Yields whether this torch can be set up for it."""
    with contextlib.ExitStack() as undo:
        is_set_up = False
        try:
            # There are two kinds of layer, each with and without gradients, the adapter, and a one-row condition.
            undo.enter_context(torch._dynamo.config.patch(recompile_limit=128))
            # Sizes that are equal by chance in the first song must not be assumed equal in all.
            undo.enter_context(torch.fx.experimental._config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
            is_set_up = True
        except AttributeError as error:
            warn(f"--compile does not work with torch {torch.__version__} ({error}); going on without it")
        yield is_set_up


def is_compiler_error(error: BaseException) -> bool:
    return any(kind.__name__ == "TorchDynamoException" for kind in type(error).__mro__)
