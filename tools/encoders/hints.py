"""Hints: a song's latents, reduced to five codes a second and rebuilt, as the decoder gets them from the planner."""

from typing import Any

import torch
from torch import Tensor, nn

from ...decoder import LATENT_CHANNELS, ModelConfig
from ...runtime import InputError
from ..models import Source, fill
from .conditioning import Conditioner, encoder_fields
from .encoder import Encoder, context_for, encoder_sizes
from .parts import read_silence, silence_file, stamp

FRAMES_A_CODE = 5
LEVELS = (8, 8, 8, 5, 5, 5)  # a code is a number with six digits, each in its own base
CODES_A_PASS = 128  # each code is made on its own, so a long song needs no more memory than 26 seconds do


class Quantizer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project_in = nn.Linear(width, len(LEVELS))
        self.project_out = nn.Linear(len(LEVELS), width)

    def codes(self, rows: Tensor) -> Tensor:
        """[N, width] -> [N]. Each of six numbers is rounded to one of its levels, which run from -1 to 1."""
        levels, place_values = digit_system(rows.device)
        reach = 1 + 1 / (levels - 1)  # half a level beyond the outermost ones
        softened = torch.tanh(self.project_in(rows) / reach) * reach
        share = (softened.clamp(-1, 1) + 1) / 2
        digits = torch.floor(share * (levels - 1) + 0.5).long()
        return (digits * place_values).sum(-1)

    def rows(self, codes: Tensor) -> Tensor:
        """[N] -> [N, width]"""
        levels, place_values = digit_system(codes.device)
        digits = codes[:, None] // place_values % levels
        return self.project_out(2 * digits / (levels - 1) - 1)


def digit_system(device: torch.device) -> tuple[Tensor, Tensor]:
    """The base of each digit of a code, and what one step of that digit is worth."""
    levels = torch.tensor(LEVELS)
    return levels.to(device), (levels.cumprod(0) // levels).to(device)


class Tokenizer(nn.Module):
    def __init__(self, sizes: ModelConfig, layers: int) -> None:
        super().__init__()
        self.audio_acoustic_proj = nn.Linear(LATENT_CHANNELS, sizes.hidden_size)
        self.attention_pooler = Encoder(sizes, sizes.hidden_size, layers, leading_token=True)
        self.quantizer = Quantizer(sizes.hidden_size)

    def forward(self, groups: Tensor) -> Tensor:
        """[N, 5, 64] -> N codes"""
        pooled = self.attention_pooler(self.audio_acoustic_proj(groups))[:, 0]
        if not pooled.isfinite().all():  # rounding would turn NaN into a code like any other
            raise InputError("its hints hold NaN or infinity; check the song and the model's download")
        return self.quantizer.codes(pooled)


class Detokenizer(Encoder):
    def __init__(self, sizes: ModelConfig, layers: int) -> None:
        super().__init__(sizes, sizes.hidden_size, layers)
        self.special_tokens = nn.Parameter(torch.zeros(1, FRAMES_A_CODE, sizes.hidden_size))
        self.proj_out = nn.Linear(sizes.hidden_size, LATENT_CHANNELS)

    def forward(self, rows: Tensor) -> Tensor:
        """[N, width] -> [N, 5, 64]"""
        copies = self.embed_tokens(rows)[:, None] + self.special_tokens
        return self.proj_out(self.through_layers(copies))


class HintModel(nn.Module):
    """It keeps the plain attention, because the fast one would pad each group of five frames to a block of 128."""

    def __init__(self, config: ModelConfig, fields: dict[str, Any], silence: Tensor) -> None:
        """fields: the whole config.json; silence: [frames, 64]."""
        super().__init__()
        sizes = encoder_sizes(config, fields)
        layers = fields.get("num_attention_pooler_hidden_layers") or 2
        self.tokenizer = Tokenizer(sizes, layers)
        self.detokenizer = Detokenizer(sizes, layers)
        self.silence = silence

    @torch.no_grad()
    def codes(self, latents: Tensor) -> Tensor:
        """[T, 64] -> a code for each five frames, on the CPU. Silence completes the last five."""
        frames = torch.cat([latents.float().cpu(), self.silence[: -len(latents) % FRAMES_A_CODE]])
        groups = frames.unflatten(0, (-1, FRAMES_A_CODE))
        device = self.tokenizer.audio_acoustic_proj.weight.device
        return torch.cat([self.tokenizer(part.to(device)).cpu() for part in groups.split(CODES_A_PASS)])

    @torch.no_grad()
    def hints(self, latents: Tensor) -> Tensor:
        """[T, 64] -> [T, 64], on the CPU."""
        device = self.detokenizer.special_tokens.device
        groups = []
        for codes in self.codes(latents).split(CODES_A_PASS):
            rows = self.tokenizer.quantizer.rows(codes.to(device))
            groups.append(self.detokenizer(rows).cpu())
        return torch.cat(groups).flatten(0, 1)[: len(latents)]

    def context(self, latents: Tensor) -> Tensor:
        """[T, 64] -> [T, 128]: the decoder's context, with the hints in the place of silence."""
        return context_for(self.hints(latents), len(latents))


class HintWeights:
    """Finds and checks its tensors at once, and loads them only when asked."""

    def __init__(self, model: Source, fields: dict[str, Any], silence: Tensor, device: torch.device) -> None:
        self.model = model
        self.fields = fields
        self.silence = silence
        self.device = device
        shapes = {name: tuple(weight.shape) for name, weight in self.empty_model().named_parameters()}
        if missing := [name for name in shapes if name not in model.index]:
            raise InputError(
                f"{model} lacks the audio tokenizer that makes hints ({missing[0]} is not in it); "
                "give --model a variant such as turbo, or a whole model's folder or file"
            )
        self.files = sorted({file.path for file in model.locate(shapes).values()})

    def stamp(self) -> str:
        return stamp(self.files)

    def empty_model(self) -> HintModel:
        with torch.device("meta"):
            return HintModel(self.model.config, self.fields, self.silence)

    def load_tokenizer(self) -> HintModel:
        """The half that makes codes. In fp32, because rounding to codes makes small errors large."""
        network = self.empty_model()
        fill(network.tokenizer, self.model, "tokenizer.", self.device, torch.float32)
        return network

    def load(self) -> HintModel:
        network = self.load_tokenizer()
        fill(network.detokenizer, self.model, "detokenizer.", self.device, torch.float32)
        return network


def find_hint_weights(model: Source, checkpoint_dir: str | None, device: torch.device) -> HintWeights:
    """Without a Conditioner, which would download the text encoder."""
    try:
        fields = encoder_fields(model)
    except KeyError as error:
        raise InputError(f"{model} has no encoders (it lacks {error}); give --model a whole model") from error
    return HintWeights(model, fields, read_silence(silence_file(model, checkpoint_dir)), device)


class Hinter(HintWeights):
    """Those of a Conditioner's model."""

    def __init__(self, conditioner: Conditioner) -> None:
        super().__init__(conditioner.model, conditioner.fields, conditioner.silence, conditioner.device)
        self.conditioner = conditioner
