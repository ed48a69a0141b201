"""The ACE-Step 1.5 diffusion transformer in plain PyTorch, under the official submodule names.

This file needs only torch, and can be copied alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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

    def reach(self, layer: int) -> int | None:
        """How many tokens to each side a layer's self-attention sees. None is all of them."""
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer % 2 == 0
        return self.sliding_window if slides else None


class Rotation(NamedTuple):
    """The rotary positions of one length. They are made once a pass and shared by the layers."""

    cos: Tensor  # [T, 1, head_dim]
    sin: Tensor  # the same, with the first half negated


class Padding(NamedTuple):
    """Finds each song's rows in conditions that lie end to end and are padded to B x R rows."""

    places: Tensor  # [B x R]: for each song, the R rows from its first one on
    bias: Tensor  # [B, 1, 1, R]: 0 where that row is the song's own, and -inf elsewhere


Rows = list[int] | Padding


def padding_for(condition: Tensor, live_rows: Tensor) -> Padding:
    """condition: [1, B x R, width]; live_rows: [B]."""
    offsets = torch.arange(condition.shape[1] // len(live_rows), device=condition.device)
    firsts = live_rows.cumsum(0) - live_rows
    is_beyond = offsets >= live_rows.view(-1, 1, 1, 1)
    bias = condition.new_zeros(is_beyond.shape).masked_fill(is_beyond, -math.inf)
    return Padding((firsts[:, None] + offsets).flatten(), bias)


def rotation_for(x: Tensor, config: ModelConfig) -> Rotation:
    """x: [B, T, width]."""
    rates = config.rope_theta ** (-torch.arange(0, config.head_dim, 2, device=x.device) / config.head_dim)
    angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * rates
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)
    return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


def rotated(x: Tensor, rotation: Rotation) -> Tensor:
    """x: [B, T, heads, d]. Channel i turns together with channel i + d/2."""
    partners = x.roll(x.shape[-1] // 2, -1)
    return torch.addcmul(x * rotation.cos, partners, rotation.sin)


class Norm(nn.Module):
    """RMS norm, optionally modulated by the time."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor, shift: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
        gain = self.weight if scale is None else torch.addcmul(self.weight, self.weight, scale)
        return self.normalise(x, gain, shift).to(self.weight.dtype)

    def normalise(self, x: Tensor, gain: Tensor, shift: Tensor | None) -> Tensor:
        wide = x.float()
        unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        scaled = unit.to(x.dtype) * gain
        return scaled if shift is None else scaled + shift


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.swiglu(self.gate_proj(x), self.up_proj(x)))

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up


class Attend(nn.Module):
    """Softmax attention. It has no weights, and is a module so that another kernel can take its place."""

    def __init__(self, reach: int | None) -> None:
        super().__init__()
        self.reach = reach

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """q and the result: [B, T, heads, d]; k, v: [B, S, shared heads, d]. Only cross-attention gives a mask."""
        if self.reach is not None:
            places = torch.arange(q.shape[1], device=q.device)
            mask = (places[:, None] - places).abs() <= self.reach
        group = q.shape[2] // k.shape[2]
        k = k.repeat_interleave(group, 2)
        v = v.repeat_interleave(group, 2)
        out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)
        return out.transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, reach: int | None = None) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        query_width = config.num_attention_heads * config.head_dim
        key_width = config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, query_width, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, key_width, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, key_width, bias=False)
        self.o_proj = nn.Linear(query_width, config.hidden_size, bias=False)
        self.q_norm = Norm(config.head_dim, config.rms_norm_eps)
        self.k_norm = Norm(config.head_dim, config.rms_norm_eps)
        self.attend = Attend(reach)

    def heads(self, x: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q = self.q_proj(x).unflatten(-1, (-1, self.head_dim))
        k = self.k_proj(source).unflatten(-1, (-1, self.head_dim))
        v = self.v_proj(source).unflatten(-1, (-1, self.head_dim))
        return self.q_norm(q), self.k_norm(k), v


class SelfAttention(Attention):
    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        q, k, v = self.heads(x, x)
        out = self.attend(rotated(q, rotation), rotated(k, rotation), v)
        return self.o_proj(out.flatten(2))


class CrossAttention(Attention):
    def forward(self, x: Tensor, condition: Tensor, rows: Rows) -> Tensor:
        """condition: [1, rows, width], the songs' conditions end to end. Each song attends only to its own."""
        q, k, v = self.heads(x, condition)
        if isinstance(rows, Padding):
            k, v = (one[0].index_select(0, rows.places).unflatten(0, (len(q), -1)) for one in (k, v))
            out = self.attend(q, k, v, rows.bias)
        elif len(rows) == 1:
            out = self.attend(q, k, v)
        else:
            songs = zip(q.split(1), k.split(rows, 1), v.split(rows, 1), strict=True)
            out = torch.cat([self.attend(*song) for song in songs])
        return self.o_proj(out.flatten(2))


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, reach: int | None) -> None:
        super().__init__()
        self.self_attn_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(config, reach)
        self.cross_attn_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.cross_attn = CrossAttention(config)
        self.mlp_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Mlp(config)
        self.scale_shift_table = nn.Parameter(torch.zeros(1, 6, config.hidden_size))

    def forward(self, x: Tensor, time: Tensor, rotation: Rotation, condition: Tensor, rows: Rows) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = (self.scale_shift_table + time).split(1, 1)
        x = self.add_gated(x, gate, self.self_attn(self.self_attn_norm(x, shift, scale), rotation))
        x = x + self.cross_attn(self.cross_attn_norm(x), condition, rows)
        return self.add_gated(x, mlp_gate, self.mlp(self.mlp_norm(x, mlp_shift, mlp_scale)))

    def add_gated(self, x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
        # The product is taken in the dtype of x, which may be wider than that of its factors.
        return x + gate * update.to(x.dtype)


class TimeEmbedder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear_1 = nn.Linear(256, width)
        self.linear_2 = nn.Linear(width, width)
        self.time_proj = nn.Linear(width, 6 * width)

    def forward(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """t: [B], in the compute dtype, because generation rounds 1000·t in it: in bf16, 954.5 is seen as 952.

        Returns the embedding [B, 1, width] and the layers' modulation [B, 6, width].
        """
        rates = torch.exp(-math.log(10000) * torch.arange(128, device=t.device) / 128)
        angles = (t * 1000).float()[:, None] * rates
        features = torch.cat([angles.cos(), angles.sin()], -1).to(t.dtype)
        embedding = self.linear_2(F.silu(self.linear_1(features)))
        modulation = self.time_proj(F.silu(embedding))
        return embedding[:, None], modulation.unflatten(-1, (6, -1))


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        patch = config.patch_size
        # The official checkpoints have each convolution at index 1.
        self.proj_in = nn.Sequential(nn.Identity(), nn.Conv1d(3 * LATENT_CHANNELS, width, patch, patch))
        self.time_embed = TimeEmbedder(width)
        self.time_embed_r = TimeEmbedder(width)
        self.condition_embedder = nn.Linear(config.condition_width, width)
        self.layers = nn.ModuleList(Layer(config, config.reach(number)) for number in range(config.num_hidden_layers))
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
        encoder_hidden_states: Tensor | Sequence[Tensor],
        encoder_attention_mask: Tensor | None = None,
        context_latents: Tensor,
        live_rows: Tensor | None = None,
    ) -> tuple[Tensor]:
        """The official signature. Each song gets the velocity it would get alone, and zeros at its masked frames.

        The conditions may also be a list of [rows, width] tensors, which need no padding and no mask.
        With `live_rows` [B], they lie end to end and are followed by padding, which lets songs share a CUDA graph.
        """
        dtype = self.scale_shift_table.dtype
        frames = torch.cat([context_latents.to(dtype), hidden_states.to(dtype)], -1)
        t = timestep.to(dtype).expand(len(frames))
        r = timestep_r.to(dtype).expand(len(frames))
        conditions = [condition.to(dtype) for condition in encoder_hidden_states]
        if encoder_attention_mask is not None:
            conditions = [rows[live] for rows, live in zip(conditions, encoder_attention_mask.bool(), strict=True)]
        if attention_mask is None or attention_mask.all():
            return (self.velocity(frames, t, r, conditions, live_rows),)
        velocity = frames.new_zeros(hidden_states.shape)
        for song, live in enumerate(attention_mask.bool()):
            alone = self.velocity(frames[song, live][None], t[[song]], r[[song]], [conditions[song]], None)
            velocity[song, live] = alone[0].to(dtype)
        return (velocity,)

    def velocity(
        self, frames: Tensor, t: Tensor, r: Tensor, conditions: list[Tensor], live_rows: Tensor | None
    ) -> Tensor:
        """frames: [B, T, 192], unpadded; t, r: [B]; conditions: B of [rows, condition width]."""
        embedding, time = self.time_embed(t)
        embedding_r, time_r = self.time_embed_r(t - r)
        time = time + time_r
        condition = self.condition_embedder(torch.cat(conditions)[None])
        rows = [len(one) for one in conditions] if live_rows is None else padding_for(condition, live_rows)

        length = frames.shape[1]
        whole_patches = F.pad(frames.mT, (0, -length % self.config.patch_size))
        x = self.proj_in(whole_patches).mT.contiguous()
        rotation = rotation_for(x, self.config)
        if x.dtype == torch.float16:
            x = x.float()  # the published model's residual stream is reported to overflow fp16 at high noise
        for layer in self.layers:
            x = layer(x, time, rotation, condition, rows)

        shift, scale = (self.scale_shift_table + (embedding + embedding_r)).split(1, 1)
        x = self.norm_out(x, shift, scale)
        return self.proj_out(x.mT).mT[:, :length]
