"""The ACE-Step 1.5 diffusion transformer in plain PyTorch, under the official submodule names."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .lean_ops import attention, gated_add, rms_norm, swiglu

LATENT_CHANNELS = 64
FRAMES_PER_SECOND = 25


@dataclass(frozen=True)
class ModelConfig:
    """The fields of the official config.json that matter here. Those with a default are alike in 2B and XL."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int = 128
    encoder_hidden_size: int | None = None
    layer_types: list[str] | None = None
    sliding_window: int = 128
    patch_size: int = 2
    rms_norm_eps: float = 1e-6
    rope_theta: float = 1e6
    timestep_mu: float = -0.4
    timestep_sigma: float = 1.0
    is_turbo: bool = False

    @property
    def condition_width(self) -> int:
        return self.encoder_hidden_size or self.hidden_size

    @property
    def family(self) -> str:
        return "XL" if self.encoder_hidden_size else "2B"

    def slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else layer % 2 == 0


class Positions(NamedTuple):
    """What self-attention needs to know of a length. Made once a pass and shared by the layers."""

    cos: Tensor  # [T, 1, head_dim]
    sin: Tensor  # the same, with the first half negated
    band: Tensor  # [B · blocks, 1, window · group, 3 · window]: 0 where a query may look, else -inf


def positions_of(x: Tensor, config: ModelConfig) -> Positions:
    """x: [B, T, width]."""
    songs, length, window = x.shape[0], x.shape[1], config.sliding_window
    rates = config.rope_theta ** (-torch.arange(0, config.head_dim, 2, device=x.device) / config.head_dim)
    angles = torch.arange(length, device=x.device)[:, None, None] * rates
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    queries = torch.arange(math.ceil(length / window) * window, device=x.device).view(-1, window, 1)
    keys = queries[:, :1] + torch.arange(-window, 2 * window, device=x.device)
    unseen = (keys < queries - window) | (keys > queries + window) | (keys < 0) | (keys >= length)
    band = x.new_zeros(unseen.shape).masked_fill_(unseen, -math.inf)
    band = band.repeat(songs, 1, config.num_attention_heads // config.num_key_value_heads)
    return Positions(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1), band.view(len(band), 1, -1, 3 * window))


def rotated(x: Tensor, positions: Positions) -> Tensor:
    return torch.addcmul(x * positions.cos, x.roll(x.shape[-1] // 2, -1), positions.sin)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """q: [B, T, heads, d]; k, v: [B, S, shared heads, d]; the result: [B, T, heads · d].

    Heads that share a key head become further queries. That suits every fused kernel, whereas `enable_gqa` falls
    back to the T x S product with a mask, on Windows, and on cards before Ampere.
    """
    length = q.shape[1]
    q = q.unflatten(2, (k.shape[2], -1)).transpose(1, 2).flatten(2, 3)
    out = attention(q, k.transpose(1, 2), v.transpose(1, 2), mask)
    return out.unflatten(2, (length, -1)).transpose(1, 2).flatten(2)


def attend_nearby(q: Tensor, k: Tensor, v: Tensor, band: Tensor, window: int) -> Tensor:
    """Each block of `window` queries meets its own keys and both neighbours', so the cost is linear in T."""
    songs, length = q.shape[:2]
    spare = band.shape[0] // songs * window - length

    def spans(x: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, 0, 0, window, window + spare))
        return padded.unfold(1, 3 * window, window).movedim(-1, 2).flatten(0, 1)

    blocks = F.pad(q, (0, 0, 0, 0, 0, spare)).reshape(-1, window, *q.shape[2:])
    out = attend(blocks, spans(k), spans(v), band)
    return F.pad(out.reshape(songs, -1, out.shape[-1]), (0, 0, 0, -spare))


class Norm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor, shift: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
        gain = self.weight if scale is None else torch.addcmul(self.weight, self.weight, scale)
        return rms_norm(x, gain, shift, self.eps)


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, slides: bool = False) -> None:
        super().__init__()
        width, self.head_dim = config.hidden_size, config.head_dim
        self.window = config.sliding_window if slides else None
        self.q_proj = nn.Linear(width, config.num_attention_heads * self.head_dim, bias=False)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim, bias=False)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(config.num_attention_heads * self.head_dim, width, bias=False)
        self.q_norm = Norm(self.head_dim, config.rms_norm_eps)
        self.k_norm = Norm(self.head_dim, config.rms_norm_eps)

    def heads(self, x: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        projections = self.q_proj(x), self.k_proj(source), self.v_proj(source)
        q, k, v = (projection.unflatten(-1, (-1, self.head_dim)) for projection in projections)
        return self.q_norm(q), self.k_norm(k), v


class SelfAttention(Attention):
    def forward(self, x: Tensor, positions: Positions) -> Tensor:
        q, k, v = self.heads(x, x)
        q, k = rotated(q, positions), rotated(k, positions)
        return self.o_proj(attend_nearby(q, k, v, positions.band, self.window) if self.window else attend(q, k, v))


class CrossAttention(Attention):
    def forward(self, x: Tensor, condition: Tensor, rows: list[int]) -> Tensor:
        """condition: [1, sum(rows), width], the songs' conditions end to end, so none is padded."""
        q, k, v = self.heads(x, condition)
        if len(rows) == 1:
            return self.o_proj(attend(q, k, v))
        songs = zip(q.split(1), k.split(rows, 1), v.split(rows, 1), strict=True)
        return self.o_proj(torch.cat([attend(*song) for song in songs]))


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, slides: bool) -> None:
        super().__init__()
        self.self_attn_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(config, slides)
        self.cross_attn_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.cross_attn = CrossAttention(config)
        self.mlp_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Mlp(config)
        self.scale_shift_table = nn.Parameter(torch.zeros(1, 6, config.hidden_size))

    def forward(self, x: Tensor, time: Tensor, positions: Positions, condition: Tensor, rows: list[int]) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = (self.scale_shift_table + time).split(1, 1)
        x = gated_add(x, gate, self.self_attn(self.self_attn_norm(x, shift, scale), positions))
        x = x + self.cross_attn(self.cross_attn_norm(x), condition, rows)
        return gated_add(x, mlp_gate, self.mlp(self.mlp_norm(x, mlp_shift, mlp_scale)))


class TimeEmbedder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear_1 = nn.Linear(256, width)
        self.linear_2 = nn.Linear(width, width)
        self.time_proj = nn.Linear(width, 6 * width)

    def forward(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """t: [B], in the compute dtype, because generation rounds 1000·t in it: in bf16, 954.5 is seen as 952."""
        rates = torch.exp(-math.log(10000) * torch.arange(128, device=t.device) / 128)
        angles = (t * 1000).float()[:, None] * rates
        embedding = self.linear_2(F.silu(self.linear_1(torch.cat([angles.cos(), angles.sin()], -1).to(t.dtype))))
        return embedding[:, None], self.time_proj(F.silu(embedding)).unflatten(-1, (6, -1))


def call_layer(layer: nn.Module, *inputs: object) -> Tensor:
    return layer(*inputs)


def live_rows(rows: Tensor, mask: Tensor) -> Tensor:
    count = int(mask.count_nonzero())
    return rows[:count] if mask[:count].all() else rows[mask.bool()]  # a slice does not wait for the device


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.checkpointed_layers = 0  # the first so many are recomputed in the backward pass
        self.call_layer: Callable[..., Tensor] = call_layer  # the one place that --compile replaces
        width, patch = config.hidden_size, config.patch_size
        # The official checkpoints have each convolution at index 1.
        self.proj_in = nn.Sequential(nn.Identity(), nn.Conv1d(3 * LATENT_CHANNELS, width, patch, patch))
        self.time_embed = TimeEmbedder(width)
        self.time_embed_r = TimeEmbedder(width)
        self.condition_embedder = nn.Linear(config.condition_width, width)
        self.layers = nn.ModuleList(Layer(config, config.slides(i)) for i in range(config.num_hidden_layers))
        self.norm_out = Norm(width, config.rms_norm_eps)
        self.scale_shift_table = nn.Parameter(torch.zeros(1, 2, width))
        self.proj_out = nn.Sequential(nn.Identity(), nn.ConvTranspose1d(width, LATENT_CHANNELS, patch, patch))

    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        timestep_r: Tensor,
        attention_mask: Tensor | None = None,
        *,
        encoder_hidden_states: Tensor,
        encoder_attention_mask: Tensor | None = None,
        context_latents: Tensor,
    ) -> tuple[Tensor]:
        """The official signature. Each song gets the velocity it would get alone, and zeros at its masked frames."""
        dtype = self.scale_shift_table.dtype
        frames = torch.cat([context_latents.to(dtype), hidden_states.to(dtype)], -1)
        t, r = timestep.to(dtype).expand(len(frames)), timestep_r.to(dtype).expand(len(frames))
        conditions = list(encoder_hidden_states.to(dtype))
        if encoder_attention_mask is not None:
            conditions = [live_rows(*pair) for pair in zip(conditions, encoder_attention_mask, strict=True)]
        if attention_mask is None or attention_mask.all():
            return (self.velocity(frames, t, r, conditions),)
        velocity = frames.new_zeros(hidden_states.shape)
        for i, live in enumerate(attention_mask.bool()):
            velocity[i, live] = self.velocity(frames[i, live][None], t[[i]], r[[i]], [conditions[i]])[0].to(dtype)
        return (velocity,)

    def velocity(self, frames: Tensor, t: Tensor, r: Tensor, conditions: list[Tensor]) -> Tensor:
        """frames: [B, T, 192], unpadded; t, r: [B]; conditions: B of [rows, condition width]."""
        length, rows = frames.shape[1], [len(condition) for condition in conditions]
        (embedding, time), (embedding_r, time_r) = self.time_embed(t), self.time_embed_r(t - r)
        x = self.proj_in(F.pad(frames.mT, (0, -length % self.config.patch_size))).mT.contiguous()
        shared = time + time_r, positions_of(x, self.config), self.condition_embedder(torch.cat(conditions)[None]), rows
        for i, layer in enumerate(self.layers):
            if i < self.checkpointed_layers and torch.is_grad_enabled():
                x = checkpoint(self.call_layer, layer, x, *shared, use_reentrant=False)
            else:
                x = self.call_layer(layer, x, *shared)
        shift, scale = (self.scale_shift_table + (embedding + embedding_r)).split(1, 1)
        return self.proj_out(self.norm_out(x, shift, scale).mT).mT[:, :length]
