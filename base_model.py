"""The frozen model: found in an install, on the Hub or in a ComfyUI file and loaded, or borrowed from the caller."""

import contextlib
import dataclasses
import inspect
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function

from .checkpoint import LoadedFactors, layer_number
from .console import InputError, listing, progress_bar, say, suggestion, warn
from .decoder import Decoder, ModelConfig
from .device import CPU, DTYPES, emulates, return_freed_pages
from .fast import use_fast_kernels
from .files import TensorFile, read_json
from .options import TrainConfig

VARIANTS = ("turbo", "base", "sft", "turbo-shift1", "turbo-shift3", "turbo-continuous", "xl-base", "xl-sft", "xl-turbo")
MAIN_REPOSITORY = "ACE-Step/Ace-Step1.5"
WEIGHTS_FILE, INDEX_FILE, SILENCE_FILE = "model.safetensors", "model.safetensors.index.json", "silence_latent.pt"
COMFY_PREFIX = "model.diffusion_model."
NULL_CONDITION = "null_condition_emb"
LAYER_MATRIX = re.compile(r"layers\..*_proj\.weight")


@dataclass(frozen=True)
class BaseModel:
    name: str | None  # None if it is lent
    sizes: ModelConfig
    fingerprint: str
    decoder: nn.Module
    null_condition: Tensor | None  # [1, condition width], on the CPU
    device: torch.device
    dtype: torch.dtype  # what autocast computes in
    weight_dtype: torch.dtype  # the same, unless a caller lends fp32 weights

    def velocity(
        self, noisy: Tensor, t: Tensor, context: Tensor, conditions: list[Tensor], live_rows: Tensor | None = None
    ) -> Tensor:
        """noisy and the fp32 result: [B, T, 64]; t: [B]; context: [B, T, 128]; conditions: B of [rows, width]."""
        is_ours = isinstance(self.decoder, Decoder)
        if len(noisy) > 1 and not is_ours:
            # Another module may ignore its masks, as the official one does, so it gets one song a call.
            songs = zip(noisy.split(1), t.split(1), context.split(1), conditions, strict=True)
            return torch.cat([self.velocity(x, time, beside, [rows]) for x, time, beside, rows in songs])
        conditions = [condition.to(self.weight_dtype) for condition in conditions]
        padding = {} if live_rows is None else {"live_rows": live_rows}  # a caller's module does not take it
        outputs = self.decoder(
            hidden_states=noisy.to(self.weight_dtype),
            timestep=t.to(self.weight_dtype),
            timestep_r=t.to(self.weight_dtype),
            attention_mask=None if is_ours else conditions[0].new_ones(noisy.shape[:2]),
            encoder_hidden_states=conditions[0][None] if len(conditions) == 1 else conditions,
            encoder_attention_mask=None if is_ours else conditions[0].new_ones(1, len(conditions[0])),
            context_latents=context.to(self.weight_dtype),
            **padding,
        )
        return outputs[0].float()


# Finding a model's files


@dataclass
class Source:
    """A local folder or safetensors file, or the folder `path` inside a Hub repository."""

    name: str
    path: Path
    repository: str | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.repository} on the Hub)" if self.repository else str(self.path)

    @property
    def is_single_file(self) -> bool:
        return not self.repository and self.path.is_file()

    def file(self, *names: str) -> Path:
        """The first of these files that the source has, downloaded if need be."""
        if not self.repository:
            for name in names:
                if (self.path / name).is_file():
                    return self.path / name
            raise InputError(f"{self.path} has no {' or '.join(names)}; complete the model's download")
        from huggingface_hub import hf_hub_download

        for name in names:
            try:
                return Path(hf_hub_download(self.repository, (self.path / name).as_posix()))
            except Exception as error:  # the client's errors differ between its versions and share no base class
                failure = error
                if "EntryNotFound" not in type(error).__name__:
                    break
        raise InputError(
            f"cannot download {names[0]} of {self}: {(str(failure).strip() or repr(failure)).splitlines()[0]}\n"
            "If this machine is offline, point --checkpoint-dir at the checkpoints folder of an official install, "
            "or --model at a model folder or file."
        ) from failure

    @cached_property
    def index(self) -> dict[str, str]:
        """Each tensor's name, and the name of the file that holds it."""
        found = self.path if self.is_single_file else self.file(WEIGHTS_FILE, INDEX_FILE)
        if found.suffix != ".json":
            return {key.removeprefix(COMFY_PREFIX): found.name for key in TensorFile(found).tensors}
        index = read_json(found).get("weight_map")
        if not isinstance(index, dict) or any(Path(str(shard)).name != shard for shard in index.values()):
            raise InputError(f"{found} has no weight_map of files beside it; download it again")
        return index

    def locate(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, tuple[TensorFile, str]]:
        """Each tensor's file and key, once all names and shapes have been checked."""
        if missing := [name for name in shapes if name not in self.index]:
            raise InputError(f"{self} lacks {listing(missing)}; it is incomplete or not an ACE-Step 1.5 model")
        shards = sorted({self.index[name] for name in shapes})
        files = {shard: TensorFile(self.path if self.is_single_file else self.file(shard)) for shard in shards}
        places = {}
        for name, shape in shapes.items():
            file = files[self.index[name]]
            key = name if name in file.tensors else COMFY_PREFIX + name
            if key not in file.tensors:
                raise InputError(f"{file.path} lacks {name}, which the index promises; download both again")
            stored = file.tensors[key]
            if stored.shape != shape:
                raise InputError(
                    f"{file.path}: {name} has the shape {list(stored.shape)}, not {list(shape)}; "
                    "use the config.json that came with these weights"
                )
            if stored.dtype not in ("F64", "F32", "BF16", "F16"):
                raise InputError(f"{file.path}: {name} is {stored.dtype}; use the unquantised model")
            places[name] = file, key
        return places

    def tensors(self, shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, Tensor]]:
        """One at a time, so that loading needs no more memory than the result."""
        for name, (file, key) in progress_bar(self.locate(shapes).items(), "Loading weights"):
            yield name, file.read(key)

    @cached_property
    def config(self) -> ModelConfig:
        return config_from_shapes(self.path) if self.is_single_file else config_from_json(self.file("config.json"))


def config_from_json(path: Path) -> ModelConfig:
    fields = {field.name for field in dataclasses.fields(ModelConfig)}
    values = {key: value for key, value in read_json(path).items() if key in fields and value is not None}
    try:
        config = ModelConfig(**values)
        with torch.device("meta"):
            Decoder(config)
    except (TypeError, IndexError, RuntimeError) as error:
        raise InputError(
            f"{path.parent} has a config.json that is not an ACE-Step 1.5 model's ({error}); get it again"
        ) from error
    return config


def config_from_shapes(path: Path) -> ModelConfig:
    shapes = {key.removeprefix(COMFY_PREFIX): stored.shape for key, stored in TensorFile(path).tensors.items()}
    try:
        width, condition_width = shapes["decoder.condition_embedder.weight"]
        (head_dim,) = shapes["decoder.layers.0.self_attn.q_norm.weight"]
        return ModelConfig(
            hidden_size=width,
            intermediate_size=shapes["decoder.layers.0.mlp.up_proj.weight"][0],
            num_hidden_layers=len({key.split(".")[2] for key in shapes if key.startswith("decoder.layers.")}),
            num_attention_heads=shapes["decoder.layers.0.self_attn.q_proj.weight"][0] // head_dim,
            num_key_value_heads=shapes["decoder.layers.0.self_attn.k_proj.weight"][0] // head_dim,
            head_dim=head_dim,
            encoder_hidden_size=None if condition_width == width else condition_width,
            is_turbo="turbo" in path.name.lower(),
        )
    except KeyError as error:
        raise InputError(f"{path} lacks {error.args[0]}; give --model a whole ACE-Step 1.5 model") from error


def install_folder(checkpoint_dir: str | None) -> Path:
    if checkpoint_dir and not Path(checkpoint_dir).expanduser().is_dir():
        raise InputError(f"--checkpoint-dir {checkpoint_dir} is not a folder; correct it, or leave it out")
    default = Path(os.environ.get("ACESTEP_PROJECT_ROOT", ".")) / "checkpoints"
    return Path(checkpoint_dir or os.environ.get("ACESTEP_CHECKPOINTS_DIR") or default).expanduser().absolute()


def refuse_other_formats(path: Path) -> None:
    """Names what people give as a model, and is none that we can load."""
    remedy = "give a variant such as turbo, an official acestep-v15-* folder, or a ComfyUI safetensors file"
    names = [path.name] if path.is_file() else os.listdir(path)
    if WEIGHTS_FILE in names or INDEX_FILE in names:
        return
    configs = [*path.glob("acestep-v15-*/config.json"), *path.glob("checkpoints/acestep-v15-*/config.json")]
    if configs:
        inside = sorted(str(config.parent.relative_to(path)) for config in configs)
        raise InputError(f"{path} is a folder of an official install; name a model inside it: {listing(inside)}")
    if any(name.startswith(("model_index.json", "diffusion_pytorch_model")) for name in names):
        raise InputError(f"{path} is in diffusers' format; {remedy}")
    if gguf_files := [name for name in names if name.lower().endswith(".gguf")]:
        raise InputError(f"{path}: {gguf_files[0]} is a GGUF file, which is quantised for inference; {remedy}")


def find_model(model: str, checkpoint_dir: str | None = None) -> Source:
    path = Path(model).expanduser().absolute()
    variant = model.lower().replace("_", "-")
    if variant not in VARIANTS and path.exists():
        is_official_weights = re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", path.name)
        if is_official_weights and path.with_name("config.json").is_file():
            path = path.parent
        refuse_other_formats(path)
        return Source(path.resolve().name, path)
    install = install_folder(checkpoint_dir)
    variant = variant.removeprefix("acestep-v15-")
    folder = f"acestep-v15-{variant}" if variant in VARIANTS else model
    if (install / folder).is_dir():
        return Source(folder, install / folder)
    if variant not in VARIANTS:
        raise InputError(
            f"--model {model} is no folder, file or variant ({', '.join(VARIANTS)}); {suggestion(variant, VARIANTS)}"
        )
    say(f"{folder} is not in {install}; using the Hub and its cache")
    if variant == "turbo":
        return Source(folder, Path(folder), MAIN_REPOSITORY)
    return Source(folder, Path(), f"ACE-Step/{folder}")


def usual_shift(model_name: str | None) -> float:
    """The shift of the times at which a turbo model was distilled."""
    return 1.0 if re.search(r"shift1(?!\d)", model_name or "") else 3.0


# Loading


def checksum(name: str, tensor: Tensor, dtype: torch.dtype = torch.bfloat16) -> int:
    """In bf16 by default, so that it survives a change of precision or of layout."""
    values = tensor.detach().to("cpu", dtype).flatten().view(torch.uint8).numpy()
    return zlib.crc32(values.data, zlib.crc32(name.encode()))


def fingerprint(checksums: list[int]) -> str:
    return f"{sum(checksums):012x}"


def empty_decoder(source: Source) -> Decoder:
    """Needs only the config, so that the settings can be checked before the weights are downloaded."""
    with torch.device("meta"):
        return Decoder(source.config)


def stored_weights(module: nn.Module, source: Source, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """The stored value of each of the module's parameters, one at a time."""
    layer_count = len(getattr(module, "layers", ()))
    if any(name.startswith(f"{prefix}layers.{layer_count}.") for name in source.index):
        raise InputError(
            f"{source} has more than the {layer_count} layers of its config.json; use the one that came with it"
        )
    shapes = {prefix + name: tuple(weight.shape) for name, weight in module.named_parameters()}
    for count, (key, stored) in enumerate(source.tensors(shapes)):
        if count % 20 == 0:
            return_freed_pages()
        yield key.removeprefix(prefix), stored
    return_freed_pages()


def set_frozen(module: nn.Module, name: str, weight: Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    module.get_submodule(owner).register_parameter(leaf, nn.Parameter(weight, requires_grad=False))


def fill(module: nn.Module, source: Source, prefix: str, device: torch.device, dtype: torch.dtype) -> None:
    """Loads a module that was built on the meta device."""
    for name, stored in stored_weights(module, source, prefix):
        set_frozen(module, name, stored.to(device, dtype))
    module.eval()


def load_null_condition(source: Source) -> Tensor:
    """[1, condition width], the row that stands for no condition."""
    stored = dict(source.tensors({NULL_CONDITION: (1, 1, source.config.condition_width)}))
    return stored[NULL_CONDITION][0].float()


def unpacked(weight: Tensor, row_scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) if row_scales is None else weight.to(dtype).mul_(row_scales.to(dtype))


class PackedProduct(Function):
    """Unpacks the weight in each direction, and keeps no unpacked copy in between."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, row_scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.weight = weight
        ctx.row_scales = row_scales
        ctx.work_dtype = dtype
        # On a CPU, autocast would undo the choice of fp32.
        with torch.autocast("cpu", enabled=False):
            return F.linear(x.to(dtype), unpacked(weight, row_scales, dtype)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight = unpacked(ctx.weight, ctx.row_scales, ctx.work_dtype)
        return (grad.to(weight.dtype) @ weight).to(grad.dtype), None, None, None


class PackedLinear(nn.Linear):
    """A frozen layer without bias, stored smaller than it computes: as int8 with a scale a row, or in 16 bits."""

    row_scales: Tensor | None

    def __init__(self, weight: Tensor, int8: bool, work_dtype: torch.dtype) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        row_scales = None
        if int8:
            row_scales = (weight.abs().amax(1, keepdim=True) / 127).clamp_min(torch.finfo(weight.dtype).tiny)
            weight = (weight / row_scales.float()).round_().clamp_(-127, 127).to(torch.int8)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_buffer("row_scales", row_scales)
        self.work_dtype = work_dtype

    def forward(self, x: Tensor) -> Tensor:
        return PackedProduct.apply(x, self.weight, self.row_scales, self.work_dtype)


def load_model(source: Source, device: torch.device, dtype: torch.dtype, int8: bool, offloaded: int) -> BaseModel:
    """Each weight is packed as it arrives, and the first `offloaded` layers stay on the host."""
    decoder = empty_decoder(source)
    work_dtype = torch.float32 if emulates(device, dtype) else dtype
    checksums = []
    for name, stored in stored_weights(decoder, source, "decoder."):
        checksums.append(checksum(name, stored))
        home = CPU if layer_number(name) in range(offloaded) else device
        if LAYER_MATRIX.fullmatch(name) and (int8 or work_dtype != dtype):
            # Packing is done on the device for every layer, so that offloaded ones are rounded alike.
            packed = PackedLinear(stored.to(device, dtype), int8, work_dtype)
            decoder.set_submodule(name.removesuffix(".weight"), packed.to(home))
        else:
            set_frozen(decoder, name, stored.to(home, dtype))
    null_condition = load_null_condition(source)
    return BaseModel(
        source.name, source.config, fingerprint(checksums), decoder.eval(), null_condition, device, dtype, dtype
    )


def load_decoder(
    model: str | os.PathLike[str], device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> Decoder:
    """The frozen decoder of a variant, a model folder or a ComfyUI file."""
    source = find_model(os.fspath(model))
    decoder = empty_decoder(source)
    fill(decoder, source, "decoder.", torch.device(device), dtype)
    use_fast_kernels(decoder)
    return decoder


# Borrowing the caller's decoder


def first_weight(decoder: nn.Module) -> Tensor:
    """A linear layer's, since norms are at times kept in a wider dtype."""
    for layer in decoder.modules():
        if isinstance(layer, nn.Linear):
            return layer.weight
    raise InputError("the decoder has no linear layers to adapt; pass the model's `decoder`")


def config_of_lent(decoder: nn.Module) -> ModelConfig:
    """What a lent decoder tells of its kind. A size that is unknown is 0."""
    told = getattr(decoder, "config", None)
    facts = {}
    for name in ("is_turbo", "timestep_mu", "timestep_sigma", "encoder_hidden_size"):
        value = told.get(name) if isinstance(told, Mapping) else getattr(told, name, None)
        if value is not None:
            facts[name] = value
    width = getattr(getattr(decoder, "condition_embedder", None), "in_features", 0)
    return ModelConfig(
        width, intermediate_size=0, num_hidden_layers=0, num_attention_heads=0, num_key_value_heads=0, **facts
    )


def check_lent(decoder: nn.Module, config: TrainConfig) -> None:
    unusual = [
        name
        for name, weight in decoder.named_parameters()
        if weight.dtype not in DTYPES.values() or type(weight.data) is not Tensor or weight.is_meta
    ]
    unusual += [name for name, layer in decoder.named_modules() if "quantized" in type(layer).__module__]
    if unusual:
        raise InputError(f"the decoder is quantised or not loaded ({listing(unusual, 3)}); load it with INT8 off")
    if any(isinstance(module, LoadedFactors) for module in decoder.modules()):
        raise InputError("the decoder has been through load_adapter; load the model again, and use init_from to go on")
    if any(".lora_A" in name or "_lycoris_wrappers" in vars(layer) for name, layer in decoder.named_modules()):
        raise InputError(
            "the decoder already has an adapter, which the official app's unload leaves in place; "
            "load the model again, and use init_from to go on from the adapter"
        )
    if config.quantize != "none" or config.offload_layers or (config.compile and not isinstance(decoder, Decoder)):
        raise InputError(
            "quantize, offload_layers and compile are for models that the trainer loads; leave them or the decoder out"
        )


def settings_for_lent(decoder: nn.Module, config: TrainConfig) -> TrainConfig:
    """The settings, with the device and the precision that the caller's weights already have."""
    check_lent(decoder, config)
    weight = first_weight(decoder)
    stored: Any = next(name for name, dtype in DTYPES.items() if dtype == weight.dtype)
    if config.device not in ("auto", weight.device.type, str(weight.device)):
        raise InputError(f"device is {config.device}, but the decoder is on {weight.device}; move it first")
    if stored != "fp32" and config.precision not in ("auto", stored):
        raise InputError(f"precision is {config.precision}, but the decoder is in {stored}; convert it first")
    device = "mps" if weight.device.type == "mps" else str(weight.device)
    precision = config.precision if stored == "fp32" else stored
    return dataclasses.replace(config, device=device, precision=precision)


def lent_model(decoder: nn.Module, null: Tensor | None, config: TrainConfig, device: torch.device) -> BaseModel:
    if config.cfg_ratio and null is None:
        raise InputError("condition dropout needs null_condition; pass the model's null_condition_emb, or cfg_ratio=0")
    sizes = config_of_lent(decoder)
    if null is not None:
        if null.ndim == 0 or sizes.condition_width not in (0, null.shape[-1]):
            raise InputError(f"null_condition has the shape {list(null.shape)}; pass this model's null_condition_emb")
        null = null.detach().to("cpu", torch.float32, copy=True).reshape(-1, null.shape[-1])[:1]
    checksums = [checksum(name, weight) for name, weight in decoder.named_parameters()]
    dtype = DTYPES[config.precision]
    return BaseModel(None, sizes, fingerprint(checksums), decoder, null, device, dtype, first_weight(decoder).dtype)


def replace_inference_tensors(layer: nn.Module) -> None:
    """Autograd refuses tensors that were made under inference mode, so ordinary copies take their place for good."""
    for name, weight in list(layer.named_parameters(recurse=False)):
        if weight.is_inference():
            setattr(layer, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
    for name, buffer in list(layer.named_buffers(recurse=False)):
        if buffer.is_inference():
            setattr(layer, name, buffer.clone())


@contextlib.contextmanager
def borrowed(decoder: nn.Module, gradient_checkpointing: bool | None) -> Iterator[None]:
    """Freezes the decoder for training, and afterwards puts back all that was changed."""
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
    say("Memory: using the decoder's own gradient checkpointing")
