"""Finding a base model, in an official install, on the Hub or in a ComfyUI file, and loading only what is needed."""

import dataclasses
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from .console import InputError, listing, progress_bar, say, suggestion
from .decoder import Decoder, ModelConfig
from .device import return_freed_pages
from .files import TensorFile, read_json
from .lean_ops import PackedLinear

VARIANTS = ("turbo", "base", "sft", "turbo-shift1", "turbo-shift3", "turbo-continuous", "xl-base", "xl-sft", "xl-turbo")
MAIN_REPOSITORY = "ACE-Step/Ace-Step1.5"
WEIGHTS_FILE, INDEX_FILE, SILENCE_FILE = "model.safetensors", "model.safetensors.index.json", "silence_latent.pt"
COMFY_PREFIX = "model.diffusion_model."
NULL_CONDITION = "null_condition_emb"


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
        inside = [found.parent.name for found in sorted(path.parent.glob("acestep-*/config.json"))]
        remedy = f"name a model inside it: {listing(inside)}" if inside else f"get it again ({error})"
        raise InputError(f"{path.parent} has a config.json that is not an ACE-Step 1.5 model's; {remedy}") from error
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


def find_model(model: str, checkpoint_dir: str | None = None) -> Source:
    path = Path(model).expanduser().absolute()
    variant = model.lower().replace("_", "-")
    if variant not in VARIANTS and path.exists():
        if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", path.name) and path.with_name("config.json").is_file():
            path = path.parent
        return Source(path.resolve().name, path)
    install, variant = install_folder(checkpoint_dir), variant.removeprefix("acestep-v15-")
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


def checksum(name: str, tensor: Tensor, dtype: torch.dtype = torch.bfloat16) -> int:
    """Their sum is a model's fingerprint. Taken in bf16, so that it survives a change of precision or of layout."""
    values = tensor.detach().to("cpu", dtype).flatten().view(torch.uint8).numpy()
    return zlib.crc32(values.data, zlib.crc32(name.encode()))


def fill(
    module: nn.Module,
    source: Source,
    prefix: str,
    device: torch.device,
    dtype: torch.dtype,
    int8: bool = False,
    work_dtype: torch.dtype | None = None,
) -> str:
    """Loads a module that was built on the meta device, one tensor at a time, and returns its fingerprint."""
    shapes = {prefix + name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    layers, total = len(getattr(module, "layers", ())), 0
    if any(name.startswith(f"{prefix}layers.{layers}.") for name in source.index):
        raise InputError(
            f"{source} has more than the {layers} layers of its config.json; use the one that came with it"
        )
    for count, (key, stored) in enumerate(source.tensors(shapes)):
        if count % 20 == 0:
            return_freed_pages()
        name = key.removeprefix(prefix)
        total += checksum(name, stored)
        owner, _, leaf = name.rpartition(".")
        tensor = stored.to(device, dtype, copy=True)
        if (int8 or work_dtype) and re.search(r"layers\..*_proj$", owner):
            module.set_submodule(owner, PackedLinear(tensor, int8, work_dtype or dtype))
        else:
            module.get_submodule(owner).register_parameter(leaf, nn.Parameter(tensor, requires_grad=False))
    module.eval()
    return_freed_pages()
    return f"{total:012x}"


def empty_decoder(source: Source) -> Decoder:
    """Needs only the config, so that the settings can be checked before the weights are downloaded."""
    with torch.device("meta"):
        return Decoder(source.config)


def load_null_condition(source: Source) -> Tensor:
    """[1, condition width], the row that stands for no condition."""
    shapes: dict[str, tuple[int, ...]] = {NULL_CONDITION: (1, 1, source.config.condition_width)}
    return [tensor[0].to(torch.float32, copy=True) for _, tensor in source.tensors(shapes)][0]


def load_decoder(
    model: str | os.PathLike[str], device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> Decoder:
    """The frozen decoder of a variant, a model folder or a ComfyUI file."""
    source = find_model(os.fspath(model))
    decoder = empty_decoder(source)
    fill(decoder, source, "decoder.", torch.device(device), dtype)
    return decoder
