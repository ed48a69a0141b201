"""The condition encoder, built from the decoder's own blocks: caption, lyrics and timbre in, condition rows out."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn

from ...decoder import LATENT_CHANNELS, Mlp, ModelConfig, Norm, RotaryEmbedding, SelfAttention, rotary_embedding
from ..models import use_fast_kernels

ENCODER_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


class EncoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, attention_window: int | None) -> None:
        super().__init__()
        self.input_layernorm = Norm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(config, attention_window)
        self.post_attention_layernorm = Norm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Mlp(config)

    def forward(self, x: Tensor, rotation: RotaryEmbedding) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation)
        return x + self.mlp(self.post_attention_layernorm(x))


class Encoder(nn.Module):
    def __init__(self, config: ModelConfig, input_width: int, layers: int, leading_token: bool = False) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Linear(input_width, config.hidden_size)
        self.special_token = nn.Parameter(torch.zeros(1, 1, config.hidden_size)) if leading_token else None
        self.layers = nn.ModuleList(EncoderLayer(config, config.attention_window(i)) for i in range(layers))
        self.norm = Norm(config.hidden_size, config.rms_norm_eps)

    def forward(self, rows: Tensor) -> Tensor:
        """[B, L, input width] -> [B, L, width], and one row more with a leading token."""
        x = self.embed_tokens(rows)
        if self.special_token is not None:
            x = torch.cat([self.special_token.expand(len(x), -1, -1), x], 1)
        return self.through_layers(x)

    def through_layers(self, x: Tensor) -> Tensor:
        rotation = rotary_embedding(x, self.config)
        for layer in self.layers:
            x = layer(x, rotation)
        return self.norm(x)


def encoder_sizes(config: ModelConfig, fields: dict[str, Any]) -> ModelConfig:
    """fields: the whole config.json. XL gives its encoders sizes of their own."""
    own_sizes = {name: fields[f"encoder_{name}"] for name in ENCODER_SIZES if fields.get(f"encoder_{name}")}
    return dataclasses.replace(config, **own_sizes)


class ConditionEncoder(nn.Module):
    def __init__(self, config: ModelConfig, fields: dict[str, Any]) -> None:
        """fields: the whole config.json. Only XL gives its timbre a leading token."""
        super().__init__()
        sizes = encoder_sizes(config, fields)
        text_width = fields["text_hidden_dim"]
        self.timbre_frames = fields.get("timbre_fix_frame", 750)
        self.text_projector = nn.Linear(text_width, sizes.hidden_size, bias=False)
        self.lyric_encoder = Encoder(sizes, text_width, fields["num_lyric_encoder_hidden_layers"])
        timbre_layers = fields["num_timbre_encoder_hidden_layers"]
        self.timbre_encoder = Encoder(sizes, LATENT_CHANNELS, timbre_layers, leading_token=config.family == "XL")
        use_fast_kernels(self)

    def timbre(self, silence: Tensor) -> Tensor:
        """silence: [frames, 64]. The one row that says there is no reference audio, the same for every song."""
        return self.timbre_encoder(silence[None, : self.timbre_frames].to(self.text_projector.weight))[0, :1]

    def forward(self, caption: Tensor, lyrics: Tensor, timbre: Tensor) -> Tensor:
        """caption: Qwen3's last hidden state; lyrics: its embeddings alone. Both are [tokens, text width]."""
        lyric_rows = self.lyric_encoder(lyrics[None].to(self.text_projector.weight))[0]
        return torch.cat([lyric_rows, timbre, self.caption_rows(caption)])

    def caption_rows(self, caption: Tensor) -> Tensor:
        """The last rows of a condition. No other row depends on the caption."""
        return self.text_projector(caption.to(self.text_projector.weight))


def context_for(source: Tensor, frames: int) -> Tensor:
    """[frames, 128]: silence or hints as the source audio, and ones, which ask for every frame to be generated."""
    source = source.repeat(math.ceil(frames / len(source)), 1)[:frames]
    return torch.cat([source, torch.ones_like(source)], 1)
