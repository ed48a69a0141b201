"""The ACE-Step 1.5 diffusion transformer in plain PyTorch, and finding and loading an official one."""

import contextlib
import dataclasses
import inspect
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .checkpoint import BaseModelRecord, SafetensorsFile, checksum
from .runtime import (
    DTYPES,
    InputError,
    detail,
    listing,
    progress_bar,
    read_json,
    release_freed_memory,
    suggestion,
    user_path,
    warn,
)
from .settings import ResolvedConfig, TrainConfig

LATENT_CHANNELS = 64
FRAMES_PER_SECOND = 25


# The model, under the official submodule names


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

    def attention_window(self, layer: int) -> int | None:
        """Return how many tokens to each side a layer's self-attention sees, or None if it sees all."""
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer % 2 == 0
        return self.sliding_window if slides else None


class RotaryEmbedding(NamedTuple):
    """The rotary position embedding (RoPE) for one length. It is made once in a pass, and the layers share it."""

    cos: Tensor  # [T, 1, head_dim]
    sin: Tensor  # the same, with the first half negated


Conditions = Tensor | Sequence[Tensor]  # one [rows, width] for each song of a batch


def rotary_embedding(x: Tensor, config: ModelConfig) -> RotaryEmbedding:
    """Return the rotary embedding for the tokens x, [B, T, width]."""
    rates = config.rope_theta ** (-torch.arange(0, config.head_dim, 2, device=x.device) / config.head_dim)
    angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * rates
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)
    return RotaryEmbedding(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


def apply_rotary(x: Tensor, rotation: RotaryEmbedding) -> Tensor:
    """Rotate x, [B, T, heads, d], by its positions. Channel i turns together with channel i + d/2."""
    partners = x.roll(x.shape[-1] // 2, -1)
    return torch.addcmul(x * rotation.cos, partners, rotation.sin)


class Norm(nn.Module):
    """An RMS norm, which the timestep may shift and scale."""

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

    def __init__(self, attention_window: int | None) -> None:
        super().__init__()
        self.attention_window = attention_window

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """Attend from q, [B, T, heads, d], to k and v, [B, S, shared heads, d]. Only cross-attention gives a mask."""
        if self.attention_window is not None:
            places = torch.arange(q.shape[1], device=q.device)
            mask = (places[:, None] - places).abs() <= self.attention_window
        group = q.shape[2] // k.shape[2]
        k = k.repeat_interleave(group, 2)
        v = v.repeat_interleave(group, 2)
        # MPS's kernel for a few queries misreads strided inputs (pytorch issue 181133).
        q, k, v = (one.transpose(1, 2).contiguous() for one in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, attention_window: int | None = None) -> None:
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
        self.attend = Attend(attention_window)

    def heads(self, x: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q = self.q_proj(x).unflatten(-1, (-1, self.head_dim))
        k = self.k_proj(source).unflatten(-1, (-1, self.head_dim))
        v = self.v_proj(source).unflatten(-1, (-1, self.head_dim))
        return self.q_norm(q), self.k_norm(k), v


class SelfAttention(Attention):
    def forward(self, x: Tensor, rotation: RotaryEmbedding) -> Tensor:
        q, k, v = self.heads(x, x)
        out = self.attend(apply_rotary(q, rotation), apply_rotary(k, rotation), v)
        return self.o_proj(out.flatten(2))


class CrossAttention(Attention):
    def forward(self, x: Tensor, condition: Tensor, rows: list[int]) -> Tensor:
        """Let each song attend to its own condition. condition: [1, rows, width], all songs' conditions end to end."""
        q, k, v = self.heads(x, condition)
        return self.o_proj(self.attend_by_song(q, k, v, rows).flatten(2))

    def attend_by_song(self, q: Tensor, k: Tensor, v: Tensor, rows: list[int]) -> Tensor:
        if len(rows) == 1:
            return self.attend(q, k, v)
        songs = zip(q.split(1), k.split(rows, 1), v.split(rows, 1), strict=True)
        return torch.cat([self.attend(*song) for song in songs])


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, attention_window: int | None) -> None:
        super().__init__()
        self.self_attn_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(config, attention_window)
        self.cross_attn_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.cross_attn = CrossAttention(config)
        self.mlp_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Mlp(config)
        self.scale_shift_table = nn.Parameter(torch.zeros(1, 6, config.hidden_size))

    def forward(self, x: Tensor, time: Tensor, rotation: RotaryEmbedding, condition: Tensor, rows: list[int]) -> Tensor:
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
        """Return the embedding of t, [B, 1, width], and the layers' modulation, [B, 6, width].

        t: [B], in the compute dtype, because generation rounds 1000·t in it: in bf16, 954.5 is seen as 952.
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
        self.layers = nn.ModuleList(
            Layer(config, config.attention_window(number)) for number in range(config.num_hidden_layers)
        )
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
        encoder_hidden_states: Conditions,
        encoder_attention_mask: Tensor | None = None,
        context_latents: Tensor,
    ) -> tuple[Tensor]:
        """Predict the velocity, with the official signature. Each song gets what it would get alone, and zeros at
        masked frames.
        """
        dtype = self.scale_shift_table.dtype
        frames = torch.cat([context_latents.to(dtype), hidden_states.to(dtype)], -1)
        t = timestep.to(dtype).expand(len(frames))
        r = timestep_r.to(dtype).expand(len(frames))
        conditions = encoder_hidden_states
        if encoder_attention_mask is not None:
            conditions = [rows[live] for rows, live in zip(conditions, encoder_attention_mask.bool(), strict=True)]
        if attention_mask is None or attention_mask.all():
            return (self.velocity(frames, t, r, conditions),)
        velocity = frames.new_zeros(hidden_states.shape)
        for song, live in enumerate(attention_mask.bool()):
            alone = self.velocity(frames[song, live][None], t[[song]], r[[song]], [conditions[song]])
            velocity[song, live] = alone[0].to(dtype)
        return (velocity,)

    def embed_conditions(self, conditions: Conditions, dtype: torch.dtype) -> tuple[Tensor, list[int]]:
        """Return the songs' embedded conditions end to end, [1, rows, width], and how many rows each song has."""
        end_to_end = torch.cat([one.to(dtype) for one in conditions])
        return self.condition_embedder(end_to_end[None]), [len(one) for one in conditions]

    def velocity(self, frames: Tensor, t: Tensor, r: Tensor, conditions: Conditions) -> Tensor:
        """Predict the velocity of unpadded songs, [B, T, 64]. frames: [B, T, 192]; t, r: [B]."""
        embedding, time = self.time_embed(t)
        embedding_r, time_r = self.time_embed_r(t - r)
        time = time + time_r
        condition, rows = self.embed_conditions(conditions, frames.dtype)

        length = frames.shape[1]
        whole_patches = F.pad(frames.mT, (0, -length % self.config.patch_size))
        x = self.proj_in(whole_patches).mT.contiguous()
        rotation = rotary_embedding(x, self.config)
        if x.dtype == torch.float16:
            x = x.float()  # the published model's residual stream is reported to overflow fp16 at high noise
        for layer in self.layers:
            x = layer(x, time, rotation, condition, rows)

        shift, scale = (self.scale_shift_table + (embedding + embedding_r)).split(1, 1)
        x = self.norm_out(x, shift, scale)
        return self.proj_out(x.mT).mT[:, :length]


@dataclass(frozen=True)
class BaseModel:
    """A frozen decoder, ours or the caller's, with what a run must know of it."""

    name: str | None  # None if it is the caller's
    sizes: ModelConfig
    fingerprint: str
    decoder: nn.Module
    null_condition: Tensor | None  # [1, condition width], on the CPU
    device: torch.device
    dtype: torch.dtype  # what autocast computes in
    weight_dtype: torch.dtype  # the same, unless the caller's weights are fp32

    def record(self) -> BaseModelRecord:
        return BaseModelRecord(name=self.name, family=self.sizes.family, fingerprint=self.fingerprint)

    def velocity(self, noisy: Tensor, t: Tensor, context: Tensor, conditions: Conditions) -> Tensor:
        """Predict the velocity, [B, T, 64] in fp32. noisy: [B, T, 64]; t: [B]; context: [B, T, 128]."""
        if isinstance(self.decoder, Decoder):
            inputs: dict[str, Any] = {"encoder_hidden_states": conditions, "context_latents": context}
            inputs |= {"attention_mask": None, "encoder_attention_mask": None}
            return self.decoder(hidden_states=noisy, timestep=t, timestep_r=t, **inputs)[0].float()
        # Another module may ignore its masks, as the official one does, so it gets one unpadded song a call.
        songs = zip(noisy, t, context, conditions, strict=True)
        return torch.cat([self.external_velocity(*(one[None].to(self.weight_dtype) for one in song)) for song in songs])

    def external_velocity(self, noisy: Tensor, t: Tensor, context: Tensor, condition: Tensor) -> Tensor:
        outputs = self.decoder(
            hidden_states=noisy,
            timestep=t,
            timestep_r=t,
            attention_mask=noisy.new_ones(noisy.shape[:2]),
            encoder_hidden_states=condition,
            encoder_attention_mask=condition.new_ones(condition.shape[:2]),
            context_latents=context,
        )
        return outputs[0].float()


# Finding an official model

VARIANTS = ("turbo", "base", "sft", "turbo-shift1", "turbo-shift3", "turbo-continuous", "xl-base", "xl-sft", "xl-turbo")
MAIN_REPOSITORY = "ACE-Step/Ace-Step1.5"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SILENCE_FILE = "silence_latent.pt"
NULL_CONDITION = "null_condition_emb"
HUB_REFUSALS = {
    401: "the repository is gated or private; ask for access on its page, and run `hf auth login`",
    403: "the repository is gated, and this account has no access; ask for it on its page",
    429: "the Hub has had too many requests from here; wait a few minutes, or run `hf auth login`",
    500: "the Hub is down; try again later",  # and every higher status
}


@dataclass
class Source:
    """Where a model's files are: a local folder, or the folder `path` inside a Hub repository."""

    name: str
    path: Path
    repository: str | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.repository} on the Hub)" if self.repository else str(self.path)

    @property
    def reference(self) -> str:
        """Return what --model must be to find it again."""
        return self.name if self.repository else str(self.path)

    def file(self, *names: str) -> Path:
        """Return the first of these files that the source has. The Hub is asked only for what its cache lacks."""
        folders = [snapshot / self.path for snapshot in self.snapshots()] if self.repository else [self.path]
        for folder, name in itertools.product(folders, names):
            if (folder / name).is_file():
                return folder / name
        if not self.repository:
            raise InputError(f"{self.path} has no {' or '.join(names)}; complete the model's download")
        return self.download(names)

    def snapshots(self) -> list[Path]:
        """Return the cached commits that have some of this model's files: the fullest first, and then the newest."""
        from huggingface_hub.constants import HF_HUB_CACHE

        cache = Path(HF_HUB_CACHE) / f"models/{self.repository}".replace("/", "--")
        found = [snapshot for snapshot in cache.glob("snapshots/*") if (snapshot / self.path).is_dir()]
        return sorted(found, key=lambda one: (-len(os.listdir(one / self.path)), -one.stat().st_mtime))

    def download(self, names: tuple[str, ...]) -> Path:
        from huggingface_hub import hf_hub_download

        commit = next((snapshot.name for snapshot in self.snapshots()), None)  # so that no model mixes two commits
        for name in names:
            try:
                return Path(hf_hub_download(self.repository, (self.path / name).as_posix(), revision=commit))
            except Exception as error:  # the client's errors differ between its versions and share no base class
                failure = error.__cause__ or error
            status = getattr(getattr(failure, "response", None), "status_code", 0)
            if status != 404:
                break
        cause = HUB_REFUSALS.get(min(status, 500)) or (str(failure).strip() or repr(failure)).splitlines()[0]
        raise InputError(
            f"cannot download {names[0]} of {self}: {cause}\n"
            "To work offline, point --checkpoint-dir at the checkpoints folder of an official install, "
            "or --model at a model folder or file."
        ) from failure

    @cached_property
    def config(self) -> ModelConfig:
        path = self.file("config.json")
        fields = {field.name for field in dataclasses.fields(ModelConfig)}
        values = {key: value for key, value in read_json(path).items() if key in fields and value is not None}
        try:
            config = ModelConfig(**values)
            empty_decoder(config)
        except (TypeError, IndexError, RuntimeError) as error:
            raise InputError(f"{path} is not that of an ACE-Step 1.5 model ({error}); get it again") from error
        return config

    def open(self, shard: str) -> SafetensorsFile:
        return SafetensorsFile(self.file(shard))

    @cached_property
    def index(self) -> dict[str, str]:
        """Return the name of the file that holds each tensor."""
        found = self.file(WEIGHTS_FILE, INDEX_FILE)
        if found.name == WEIGHTS_FILE:
            return dict.fromkeys(self.open(WEIGHTS_FILE).tensors, WEIGHTS_FILE)
        index = read_json(found).get("weight_map")
        if not isinstance(index, dict) or any(Path(str(shard)).name != shard for shard in index.values()):
            raise InputError(f"{found} has no weight_map of files beside it; download it again")
        return index

    def locate(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, SafetensorsFile]:
        """Return each tensor's file, after checking all names and shapes."""
        if missing := [name for name in shapes if name not in self.index]:
            raise InputError(f"{self} lacks {listing(missing)}; it is incomplete or not an ACE-Step 1.5 model")
        shards = {shard: self.open(shard) for shard in sorted({self.index[name] for name in shapes})}
        files = {name: shards[self.index[name]] for name in shapes}
        for name, file in files.items():
            if name not in file.tensors:
                raise InputError(f"{file.path} lacks {name}, which the index promises; download both again")
            stored = file.tensors[name]
            if stored.shape != shapes[name]:
                wrong = f"{name} has the shape {list(stored.shape)}, not {list(shapes[name])}"
                raise InputError(f"{file.path}: {wrong}; use the config.json that came with these weights")
            if stored.dtype not in ("F64", "F32", "BF16", "F16"):
                raise InputError(f"{file.path}: {name} is {stored.dtype}; use the unquantised model")
        return files

    def tensors(self, shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, Tensor]]:
        """Yield the named tensors one at a time, so that loading needs no more memory than the result."""
        for name, file in progress_bar(self.locate(shapes).items(), "Loading weights"):
            yield name, file.read(name)


def install_folder(checkpoint_dir: str | None) -> Path:
    if checkpoint_dir and not Path(os.path.expanduser(checkpoint_dir)).is_dir():
        raise InputError(f"--checkpoint-dir {checkpoint_dir} is not a folder; correct it, or leave it out")
    default = Path(os.environ.get("ACESTEP_PROJECT_ROOT", ".")) / "checkpoints"
    return user_path(checkpoint_dir or os.environ.get("ACESTEP_CHECKPOINTS_DIR") or default)


def choose_model(
    config: TrainConfig, origin_model: str | None, song_models: Iterable[str], find: Callable[[str, str | None], Source]
) -> Source:
    """Find the model of --model. Without that flag, take the first that is named of these:

    origin_model: that of the checkpoint, or of the adapter of --init-from.
    song_models: those for which the songs were prepared.
    The last resort is turbo.
    """
    if config.model:
        return find(config.model, config.checkpoint_dir)
    names = [origin_model] if origin_model else sorted(set(filter(None, song_models)))
    if len(names) > 1:
        raise InputError(f"the songs were prepared for several models ({listing(names)}); choose one with --model")
    name = names[0] if names else "turbo"
    try:
        return find(name, config.checkpoint_dir)
    except InputError as error:
        raise InputError(f"{error}. The songs or the adapter were made for {name}; give its path as --model") from error


def local_model_path(model: str) -> Path | None:
    """Return the file or folder that --model names, or None if it names a variant or nothing that exists."""
    is_variant = model.lower().replace("_", "-") in VARIANTS
    return user_path(model) if not is_variant and user_path(model).exists() else None


def find_model(model: str, checkpoint_dir: str | None = None) -> Source:
    """Find the model that --model names. A variant comes from an official install, and else from the Hub."""
    if path := local_model_path(model):
        if path.is_file():
            remedy = "name a model's folder, or copy the project's tools/ folder too"
            raise InputError(f"--model {path} is one file; {remedy}")
        return Source(path.resolve().name, path)
    install = install_folder(checkpoint_dir)
    variant = model.lower().replace("_", "-").removeprefix("acestep-v15-")
    folder = f"acestep-v15-{variant}" if variant in VARIANTS else model
    if (install / folder).is_dir():
        return Source(folder, install / folder)
    if variant not in VARIANTS:
        raise InputError(
            f"--model {model} is no folder, file or variant ({', '.join(VARIANTS)}); {suggestion(variant, VARIANTS)}"
        )
    detail(f"{folder} is not in {install}; using the Hub and its cache")
    if variant == "turbo":
        return Source(folder, Path(folder), MAIN_REPOSITORY)
    return Source(folder, Path(), f"ACE-Step/{folder}")


# Loading it


def empty_decoder(config: ModelConfig) -> Decoder:
    """Return a decoder without weights, so that the settings can be checked before any are downloaded."""
    with torch.device("meta"):
        return Decoder(config)


def stored_weights(module: nn.Module, source: Source, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Yield the stored value of each of the module's parameters, one at a time."""
    layer_count = len(getattr(module, "layers", ()))
    if any(name.startswith(f"{prefix}layers.{layer_count}.") for name in source.index):
        raise InputError(f"{source} has more than the {layer_count} layers of its config.json; get that file again")
    shapes = {prefix + name: tuple(weight.shape) for name, weight in module.named_parameters()}
    for count, (key, stored) in enumerate(source.tensors(shapes)):
        if count % 20 == 0:
            release_freed_memory()
        yield key.removeprefix(prefix), stored
    release_freed_memory()


def set_frozen(module: nn.Module, name: str, weight: Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    module.get_submodule(owner).register_parameter(leaf, nn.Parameter(weight, requires_grad=False))


def load_model(
    source: Source,
    device: torch.device,
    dtype: torch.dtype,
    place: Callable[[Decoder, str, Tensor], None] | None = None,
) -> BaseModel:
    """Load a frozen model.

    place: a function that puts each weight into the decoder, if it is to be packed or offloaded.
    """
    decoder = empty_decoder(source.config)
    total = 0
    for name, stored in stored_weights(decoder, source, "decoder."):
        total += checksum(name, stored, torch.bfloat16)  # in bf16 it survives a change of precision or of layout
        if place:
            place(decoder, name, stored)
        else:
            set_frozen(decoder, name, stored.to(device, dtype))
    null = dict(source.tensors({NULL_CONDITION: (1, 1, source.config.condition_width)}))[NULL_CONDITION]
    return BaseModel(source.name, source.config, f"{total:012x}", decoder.eval(), null[0].float(), device, dtype, dtype)


# Taking the caller's decoder


def first_weight(decoder: nn.Module) -> Tensor:
    """Return the first linear layer's weight. A norm's is no guide, since norms are at times kept in a wider dtype."""
    for layer in decoder.modules():
        if isinstance(layer, nn.Linear):
            return layer.weight
    raise InputError("the decoder has no linear layers to adapt; pass the model's `decoder`")


def external_config(decoder: nn.Module) -> ModelConfig:
    """Return what can be learned of a caller's decoder. A size that is unknown is 0."""
    told = getattr(decoder, "config", None)
    facts = {}
    for name in ("is_turbo", "timestep_mu", "timestep_sigma", "encoder_hidden_size"):
        value = told.get(name) if isinstance(told, Mapping) else getattr(told, name, None)
        if value is not None:
            facts[name] = value
    width = getattr(getattr(decoder, "condition_embedder", None), "in_features", 0)
    return ModelConfig(width, 0, 0, 0, 0, **facts)


def check_external(decoder: nn.Module, config: TrainConfig) -> None:
    """Raise if a caller's decoder cannot be trained as it is."""
    unusual = [
        name
        for name, weight in decoder.named_parameters()
        if weight.dtype not in DTYPES.values() or type(weight.data) is not Tensor or weight.is_meta
    ]
    unusual += [name for name, layer in decoder.named_modules() if "quantized" in type(layer).__module__]
    if unusual:
        raise InputError(f"the decoder is quantised or not loaded ({listing(unusual, 3)}); load it with INT8 off")
    for name, layer in decoder.named_modules():
        if ".lora_A" in name or ".loaded_adapter" in name or "_lycoris_wrappers" in vars(layer):
            raise InputError(
                "the decoder already has an adapter, which even the official app's unload leaves in place; "
                "load the model again, and use init_from to go on from the adapter"
            )
    if config.quantize != "none" or config.offload_layers or (config.compile and not isinstance(decoder, Decoder)):
        raise InputError("quantize, offload_layers and compile are for models that the trainer loads; leave them out")


def settings_for_external(decoder: nn.Module, config: TrainConfig) -> TrainConfig:
    """Return the settings with the device and the precision that the caller's weights already have."""
    check_external(decoder, config)
    weight = first_weight(decoder)
    stored: Any = next(name for name, dtype in DTYPES.items() if dtype == weight.dtype)
    if config.device not in ("auto", weight.device.type, str(weight.device)):
        raise InputError(f"device is {config.device}, but the decoder is on {weight.device}; move it first")
    if stored != "fp32" and config.precision not in ("auto", stored):
        raise InputError(f"precision is {config.precision}, but the decoder is in {stored}; convert it first")
    device = "mps" if weight.device.type == "mps" else str(weight.device)
    precision = config.precision if stored == "fp32" else stored
    return dataclasses.replace(config, device=device, precision=precision)


def wrap_external_decoder(decoder: nn.Module, null: Tensor | None, config: ResolvedConfig) -> BaseModel:
    if config.cfg_ratio and null is None:
        raise InputError("condition dropout needs null_condition; pass the model's null_condition_emb, or cfg_ratio=0")
    sizes = external_config(decoder)
    if null is not None:
        if null.ndim == 0 or sizes.condition_width not in (0, null.shape[-1]):
            raise InputError(f"null_condition has the shape {list(null.shape)}; pass this model's null_condition_emb")
        null = null.detach().to("cpu", torch.float32, copy=True).reshape(-1, null.shape[-1])[:1]
    total = sum(checksum(name, weight, torch.bfloat16) for name, weight in decoder.named_parameters())
    device = torch.device(config.device)
    dtype = DTYPES[config.precision]
    return BaseModel(None, sizes, f"{total:012x}", decoder, null, device, dtype, first_weight(decoder).dtype)


def replace_inference_tensors(layer: nn.Module) -> None:
    """Replace tensors that were made under inference mode by ordinary copies, because autograd refuses them."""
    for name, weight in list(layer.named_parameters(recurse=False)):
        if weight.is_inference():
            setattr(layer, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
    for name, buffer in list(layer.named_buffers(recurse=False)):
        if buffer.is_inference():
            setattr(layer, name, buffer.clone())


@contextlib.contextmanager
def frozen(decoder: nn.Module, gradient_checkpointing: bool | None) -> Iterator[None]:
    """Freeze the decoder inside the block, and afterwards put back all that was changed."""
    with contextlib.ExitStack() as undo:
        for layer in decoder.modules():
            undo.callback(setattr, layer, "training", layer.training)
            replace_inference_tensors(layer)
        for weight in decoder.parameters():
            undo.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        if not isinstance(decoder, Decoder) and gradient_checkpointing is not False:
            use_own_checkpointing(decoder, undo, was_asked=bool(gradient_checkpointing))
        yield


def use_own_checkpointing(decoder: Any, undo: contextlib.ExitStack, was_asked: bool) -> None:
    if not getattr(decoder, "supports_gradient_checkpointing", hasattr(decoder, "gradient_checkpointing_enable")):
        if was_asked:
            warn("the decoder has no gradient_checkpointing_enable(), so it runs without checkpointing")
        return
    if not getattr(decoder, "is_gradient_checkpointing", False) and hasattr(decoder, "gradient_checkpointing_disable"):
        undo.callback(decoder.gradient_checkpointing_disable)
    if inspect.signature(decoder.gradient_checkpointing_enable).parameters:
        # The reentrant kind gives no gradients when the inputs need none.
        decoder.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    else:
        decoder.gradient_checkpointing_enable()
    detail("Memory: using the decoder's own gradient checkpointing")
