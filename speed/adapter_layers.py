"""Lean forward passes for the adapted layers. The plain layers are the definition, and own the weights."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from ..checkpoint import Factors
from ..decoder import BaseModel
from ..injection import Adapter, kronecker_factors, row_norms, weight_in_fp32
from ..settings import ResolvedConfig

MASK_SPACING = 16  # values between two layers' views of the dropout mask, which keeps each view aligned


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


class Adapted(nn.Module):
    """Stands in for a frozen linear layer while it trains. The factors are fp32, and the arithmetic is the layer's."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.enabled = True

    @property
    def weight(self) -> Tensor:
        return self.base.weight

    def enable_adapters(self, enabled: bool) -> None:
        self.enabled = enabled

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return self.base(x)
        rows = x.reshape(-1, x.shape[-1])
        out = self.base(rows)
        return self.adapt(rows.to(out.dtype), out).view(*x.shape[:-1], -1)

    def factors(self) -> Factors:
        raise NotImplementedError

    def adapt(self, x: Tensor, out: Tensor) -> Tensor:
        """x: [N, in]; out: [N, out], the frozen layer's result, which may be overwritten."""
        raise NotImplementedError

    def decomposed(self, out: Tensor, rescaled: Tensor, norms: Tensor) -> Tensor:
        """Weight decomposition gives each row of the adapted weight a learned length.

        rescaled: [N, out], the adapted layer's result; norms: [out], the present lengths of its rows.
        """
        if self.base.bias is not None:
            rescaled = rescaled - self.base.bias.to(out.dtype)
        # The growth is kept apart from the 1, which would swamp it in bf16.
        growth = self.factors()["dora_scale"].flatten() / norms - 1
        return torch.addcmul(out, rescaled, growth.to(out.dtype))


class Lora(Adapted):
    """The forward pass of a PEFT layer, in the compute dtype and with its view of the shared dropout mask."""

    def __init__(self, peft_layer: Any, mask: Tensor, dropout: float) -> None:
        super().__init__(peft_layer.base_layer)
        self.peft_layer = peft_layer
        self.scale = peft_layer.scaling["default"]
        self.mask = mask
        self.dropout = dropout

    def factors(self) -> Factors:
        return {"lora_A": self.peft_layer.lora_A["default"].weight, "lora_B": self.peft_layer.lora_B["default"].weight}

    def dropout_mask(self, x: Tensor) -> Tensor:
        """1 for each value of x that dropout keeps, else 0."""
        mask = self.mask
        if x.numel() > len(mask):  # a caller's module may have more tokens than ours would
            mask = mask.repeat(math.ceil(x.numel() / len(mask)))
        return mask[: x.numel()].view_as(x)

    def down_project(self, x: Tensor) -> Tensor:
        """[N, in] -> [N, rank], after dropout, and with the scale multiplied in."""
        down = self.factors()["lora_A"].to(x.dtype)
        if self.training and self.dropout:
            return MaskedProduct.apply(x, self.dropout_mask(x), down) * (self.scale / (1 - self.dropout))
        return F.linear(x, down) * self.scale

    def adapt(self, x: Tensor, out: Tensor) -> Tensor:
        up = self.factors()["lora_B"].to(x.dtype)
        return out.addmm_(self.down_project(x), up.T)


class Dora(Lora):
    def factors(self) -> Factors:
        return super().factors() | {"dora_scale": self.peft_layer.lora_magnitude_vector["default"].weight}

    def adapt(self, x: Tensor, out: Tensor) -> Tensor:
        factors = self.factors()
        # As in the paper and in PEFT, no gradient flows through the norms.
        with torch.no_grad():
            change = factors["lora_B"] @ factors["lora_A"]
            norms = row_norms(torch.add(weight_in_fp32(self.base), change, alpha=self.scale))
        change_out = F.linear(self.down_project(x), factors["lora_B"].to(x.dtype))
        adapted_out = out + change_out
        if not (self.training and self.dropout):
            return self.decomposed(adapted_out, adapted_out, norms)
        # PEFT rescales what the frozen layer makes of the input after dropout, which takes a second product.
        out_after_dropout = self.base(x * self.dropout_mask(x) / (1 - self.dropout))
        return self.decomposed(adapted_out, out_after_dropout + change_out, norms)


class Lokr(Adapted):
    """The forward pass of a LoKr, without building the Kronecker product."""

    def __init__(self, plain_layer: Any) -> None:
        super().__init__(plain_layer.base_layer)
        self.structure = plain_layer.lycoris
        self.scale = self.structure.scale

    def factors(self) -> Factors:
        return dict(self.structure.named_parameters())

    def adapt(self, x: Tensor, out: Tensor) -> Tensor:
        w1, w2 = kronecker_factors(self.factors())
        w1 = w1 * self.scale
        groups = x.unflatten(1, (w1.shape[1], -1))
        out += KroneckerProduct.apply(groups, w1.to(x.dtype), w2.to(x.dtype)).flatten(1)
        if not self.structure.wd:
            return out
        # Recomputing the norms spares keeping the whole adapted weight in fp32.
        norms = checkpoint(self.adapted_norms, w1, w2, use_reentrant=False, preserve_rng_state=False)
        return self.decomposed(out, out, norms)

    def adapted_norms(self, w1: Tensor, w2: Tensor) -> Tensor:
        return row_norms(weight_in_fp32(self.base) + torch.kron(w1.float(), w2.float()))


class SharedDropout:
    """One mask a pass, drawn before it, so that recomputing, compiling and graphs all see the same one."""

    def __init__(self, adapter: Adapter, model: BaseModel, config: ResolvedConfig, tokens: int) -> None:
        """tokens: of the largest batch."""
        self.rate = config.dropout
        self.view_length = 0
        length = 0
        if config.dropout and config.adapter_type in ("lora", "dora"):
            self.view_length = tokens * max(layer.in_features for layer in adapter.layers.values())
            length = self.view_length + MASK_SPACING * len(adapter.layers)
        self.mask = torch.ones(length, device=model.device, dtype=model.dtype)

    def view(self, layer_number: int) -> Tensor:
        return self.mask[MASK_SPACING * layer_number :][: self.view_length]

    def draw(self, seed: int) -> None:
        if self.mask.numel():
            generator = torch.Generator(self.mask.device).manual_seed(seed)
            self.mask.bernoulli_(1 - self.rate, generator=generator)


@contextlib.contextmanager
def lean_layers(decoder: nn.Module, adapter: Adapter, dropout: SharedDropout) -> Iterator[None]:
    """Puts a lean layer in the place of each plain one. A kind of adapter that has none stays plain."""
    plain_layers = dict(adapter.layers)
    kind = adapter.shape["adapter_type"]
    try:
        for number, (name, plain) in enumerate(plain_layers.items()):
            if kind == "lokr":
                adapter.layers[name] = Lokr(plain)
            elif kind in ("lora", "dora"):
                adapter.layers[name] = (Dora if kind == "dora" else Lora)(plain, dropout.view(number), dropout.rate)
            decoder.set_submodule(name, adapter.layers[name])
        yield
    finally:
        for name, plain in plain_layers.items():
            adapter.layers[name] = plain
            decoder.set_submodule(name, plain)
