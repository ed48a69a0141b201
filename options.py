"""Every setting of a run, with its default, help and range. The flags and the config files derive from this."""

import dataclasses
import math
import os
import re
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from .console import InputError, suggestion
from .song_files import MAX_REPEATS

Precision = Literal["auto", "fp32", "bf16", "fp16"]
DEFAULT_LR = {"lora": 1e-4, "dora": 1e-4, "lokr": 1e-3}  # docs/recipes.md has the measurement behind LoKr's
LARGEST_COUNT = 2**63 - 1


def option(default: Any, help: str, **limits: float) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, **limits})


@dataclass(kw_only=True)
class TrainConfig:
    """The training flags, with underscores. Paths may be strings or path objects."""

    tensor_dir: str = option(dataclasses.MISSING, "the folder of preprocessed songs")
    model: str = option("turbo", "a variant's name, a model folder or a safetensors file")
    checkpoint_dir: str | None = option(None, "an official install's checkpoints folder, searched before the Hub")
    output_dir: str = option("lora_output", "the run's folder")

    adapter_type: Literal["lora", "dora", "lokr"] = option("lora", "the kind of adapter")
    rank: int = option(64, "the rank of LoRA and DoRA", least=1, most=4096)
    alpha: float = option(128.0, "their change is scaled by alpha / rank", above=0)
    dropout: float = option(0.1, "dropout on their input", least=0, below=1)
    target_modules: tuple[str, ...] = option(("q_proj", "k_proj", "v_proj", "o_proj"), "the linear layers to adapt")
    attention_type: Literal["self", "cross", "both"] = option("both", "the attention blocks to adapt")
    target_mlp: bool = option(False, "also adapt gate_proj, up_proj and down_proj")
    layers: str | None = option(None, "the layers to adapt, such as 0-11,20 (default: all)")
    lokr_linear_dim: int = option(64, "the rank of a LoKr factor that is large enough to split", least=1)
    lokr_linear_alpha: float = option(128.0, "scales LoKr by alpha / dim, unless both factors are whole", above=0)
    lokr_factor: int = option(-1, "the size of LoKr's first factor; -1 is near the square root", least=-1)
    lokr_decompose_both: bool = option(False, "split LoKr's first factor too")
    lokr_weight_decompose: bool = option(False, "learn each row's length apart (DoRA)")
    lokr_full_matrix: bool = option(False, "keep both LoKr factors whole")
    lokr_unbalanced_factorization: bool = option(False, "swap the sizes of the two factors on the output side")

    lr: float | None = option(None, f"the peak learning rate (default: {DEFAULT_LR})", above=0)
    weight_decay: float = option(0.01, "AdamW's weight decay", least=0)
    max_grad_norm: float = option(1.0, "clip the gradient to this norm; 0 does not clip", least=0)
    warmup_steps: int = option(100, "warm-up updates, at most a tenth of the run", least=0)
    scheduler_type: Literal["cosine", "linear", "constant"] = option("cosine", "the rate after the warm-up")
    batch_size: int = option(1, "songs a pass; those of equal length are computed together", least=1)
    gradient_accumulation: int = option(4, "batches an update", least=1)
    epochs: int = option(100, "passes over the songs", least=1, most=LARGEST_COUNT)
    max_steps: int | None = option(None, "updates in all; wins over --epochs", least=1, most=LARGEST_COUNT)
    timestep_mode: Literal["discrete", "continuous"] | None = option(None, "default: discrete for turbo only")
    shift: float | None = option(None, "of the discrete times (default: 1 for turbo-shift1, else 3)", above=0, most=100)
    loss_weighting: Literal["none", "min_snr"] = option("none", "min_snr gives less weight to nearly clean draws")
    snr_gamma: float = option(5.0, "the signal-to-noise ratio above which min_snr lowers the weight", above=0)
    cfg_ratio: float | None = option(None, "condition dropout (default: 0 for turbo, else 0.15)", least=0, most=1)
    hint_ratio: float | None = option(None, "passes with hints (default: 0.5 if the songs have them)", least=0, most=1)
    chunk_duration: float | None = option(None, "train on a random window of so many seconds", least=0.04, most=1e6)
    noise_draws: int = option(1, "noise and time draws for each song loaded", least=1, most=1000)
    song_repeats: bool = option(False, "use each song as often in an epoch as its stored `repeat` says")
    dataset_repeats: int = option(1, "use every song so many times as often in an epoch", least=1, most=MAX_REPEATS)
    preserve_dir: str | None = option(None, "a tensor folder on which to keep the base model's prediction")
    preserve_weight: float = option(1.0, "the weight of that term", least=0)
    ema_decay: float = option(0.0, "average the adapter with this decay, such as 0.99", least=0, below=1)
    seed: int = option(42, "decides every random draw", least=0, most=LARGEST_COUNT)

    val_split: float = option(0.0, "the share of songs held out", least=0, below=1)
    val_every: int | None = option(None, "updates between validations (default: a tenth of the work)", least=1)
    early_stop_patience: int | None = option(None, "end after so many validations without a new best", least=1)

    device: str = option("auto", "auto, cpu, cuda, cuda:N, mps or xpu")
    precision: Precision = option("auto", "the compute dtype")
    gradient_checkpointing: bool | None = option(None, "recompute all layers or none (default: as memory requires)")
    offload_layers: int | None = option(None, "frozen layers in host memory (default: as memory requires)", least=0)
    cuda_graphs: bool | None = option(None, "replay each pass as a CUDA graph (default: where it applies)")
    fast_kernels: bool = option(True, "--no-fast-kernels trains on decoder.py as it is written, without graphs")
    quantize: Literal["none", "int8"] = option("none", "how to store the frozen weights")
    optimizer_type: Literal["adamw", "adamw8bit"] = option("adamw", "adamw8bit needs bitsandbytes")
    compile: bool = option(False, "compile each layer with torch.compile")

    save_every: int = option(10, "epochs between checkpoints", least=1)
    save_every_steps: int | None = option(None, "also save every so many updates", least=1)
    keep_last: int | None = option(None, "checkpoints to keep (default: all)", least=1)
    keep_states: int = option(3, "checkpoints that stay resumable; older ones stay as adapters", least=1)
    log_every: int = option(10, "updates between lines when there is no terminal", least=1)
    sample_every: int | None = option(None, "epochs between audio previews (needs the audio extra)", least=1)
    sample_prompts: str | None = option(None, "a file of captions, lyrics and seeds for the previews")
    tensorboard: bool = option(False, "also log to TensorBoard")
    resume_from: str | None = option(None, "latest, or the path of a checkpoint or a run")
    init_from: str | None = option(None, "start a new run from this adapter, in its shape")
    overwrite: bool = option(False, "replace the run in the output folder")
    skip_invalid: bool = option(False, "train on the good songs if some are bad")
    allow_changed_songs: bool = option(False, "resume although songs of the same names now hold other values")

    def __post_init__(self) -> None:
        for name in OPTIONS:
            setattr(self, name, checked(name, getattr(self, name)))
        if self.lokr_factor == 0:
            raise InputError("--lokr-factor cannot be 0; the nearest valid values are -1 (automatic) and 1")
        if not self.val_split and (self.early_stop_patience or self.val_every):
            raise InputError("--early-stop-patience and --val-every need held-out songs; add --val-split 0.1")


OPTIONS = {field.name: field for field in dataclasses.fields(TrainConfig)}
ADAPTER_SHAPE = {
    "lora": ["rank", "alpha"],
    "dora": ["rank", "alpha"],
    "lokr": [name for name in OPTIONS if name.startswith("lokr_")],
}
# These decide what is learned and name no path, so adapters record them and a resumed run reports their changes.
RECIPE = [
    *ADAPTER_SHAPE["lora"], *ADAPTER_SHAPE["lokr"], "adapter_type", "dropout",
    "target_modules", "target_mlp", "attention_type", "layers",
    "lr", "weight_decay", "max_grad_norm", "warmup_steps", "scheduler_type", "epochs", "max_steps",
    "batch_size", "gradient_accumulation", "song_repeats", "dataset_repeats", "chunk_duration", "noise_draws",
    "timestep_mode", "shift", "cfg_ratio", "hint_ratio", "loss_weighting", "snr_gamma", "preserve_weight", "ema_decay",
    "seed", "val_split", "val_every", "early_stop_patience", "precision", "quantize", "optimizer_type",
]  # fmt: skip
# When these are not given, a new run works them out, and a resumed one takes them from its checkpoint.
DERIVED = ["lr", "timestep_mode", "shift", "cfg_ratio", "hint_ratio", "val_every"]
PATHS = ["tensor_dir", "checkpoint_dir", "output_dir", "preserve_dir", "init_from", "resume_from", "sample_prompts"]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kind_of(name: str) -> tuple[Any, bool]:
    """An option's type, and whether it may be None."""
    hint = OPTIONS[name].type
    if type(None) in typing.get_args(hint):
        return typing.get_args(hint)[0], True
    return hint, False


def checked(name: str, value: Any) -> Any:
    """The value in its option's type. Text is converted, because flags and some config files hold only text."""
    kind, optional = kind_of(name)
    if value is None and optional:
        return None
    wrong = f"{flag(name)} cannot be {value!r}"
    if name == "layers":
        return checked_layers(value, wrong)
    if typing.get_origin(kind) is Literal:
        return checked_choice(value, typing.get_args(kind), wrong)
    if typing.get_origin(kind) is tuple:
        return checked_names(value, wrong)
    if kind is bool:
        return checked_choice(value, ("true", "false"), wrong) == "true"
    if kind is str:
        return checked_text(value, wrong)
    return checked_number(value, kind, wrong, **OPTIONS[name].metadata)


def checked_layers(value: Any, wrong: str) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    span = r"\d{1,4}(-\d{1,4})?"
    if not re.fullmatch(f"{span}(,{span})*", text.replace(" ", "")):
        raise InputError(f"{wrong}; write it like 0-11,20")
    return text


def checked_choice(value: Any, choices: tuple[str, ...], wrong: str) -> str:
    choice = str(value).strip().lower()
    if choice not in choices:
        raise InputError(f"{wrong}: the choices are {', '.join(choices)}; {suggestion(choice, choices)}")
    return choice


def checked_names(value: Any, wrong: str) -> tuple[str, ...]:
    words = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(word, str) for word in words):
        names = " ".join(words).replace(",", " ").split()
        if names:
            return tuple(names)
    raise InputError(f"{wrong}; give one or more names")


def checked_text(value: Any, wrong: str) -> str:
    text = str(value)
    if not isinstance(value, str | os.PathLike | torch.device) or not text.strip() or "\0" in text:
        raise InputError(f"{wrong}; give it some text")
    return text


def checked_number(value: Any, kind: type, wrong: str, **limits: Any) -> float:
    text = str(value)
    try:
        # A large seed would lose digits as a float.
        number = int(text) if text.isdecimal() else float(text)
        is_valid = math.isfinite(number) and (kind is float or number == int(number))
    except (ValueError, OverflowError):
        is_valid = False
    if not is_valid:
        example = "a whole number" if kind is int else "a number, such as 0.5 or 1e-4"
        raise InputError(f"{wrong}; give it {example}")
    if number < limits.get("least", -math.inf):
        raise InputError(f"{wrong}; it must be at least {limits['least']}")
    if number <= limits.get("above", -math.inf):
        raise InputError(f"{wrong}; it must be above {limits['above']}")
    if number > limits.get("most", math.inf):
        raise InputError(f"{wrong}; it must be at most {limits['most']}")
    if number >= limits.get("below", math.inf):
        raise InputError(f"{wrong}; it must be below {limits['below']}")
    return kind(number)


def with_absolute_paths(config: TrainConfig) -> TrainConfig:
    """A copy whose paths hold from any working directory."""
    changes: dict[str, Any] = {}
    for name in PATHS:
        path = getattr(config, name)
        if path and (name, path) != ("resume_from", "latest"):
            changes[name] = Path(path).expanduser().absolute()
    return dataclasses.replace(config, **changes)
