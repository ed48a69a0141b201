"""All that can be set: `TrainConfig`, the default of each setting, the checks of values, flags and config files."""

import argparse
import dataclasses
import json
import math
import os
import posixpath
import pprint
import re
import tomllib
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch

from .runtime import InputError, Precision, inline, read_json, read_text, require_extra, say, suggestion, user_path

__version__ = "0.2.0"

Settings = dict[str, Any]

ATTENTION_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj")
DEFAULT_LR = {"lora": 3e-4, "dora": 3e-4, "lokr": 1e-3}  # docs/recipes.md has the measurements
DEFAULT_STEPS = 2000
DEFAULT_VAL_SPLIT = 0.1
FEWEST_SONGS_TO_SPLIT = 10  # by default
OPTIMIZER_BYTES = {"adamw": 8, "adamw8bit": 2, "prodigy": 16}  # of state, for each weight
MAX_REPEATS = 9_999
MAX_COUNT = 2**63 - 1
CONFIG_FILE = "run_config.json"
INFO_FILE = "run_info.json"


# The settings


def option(default: Any, help: str, **limits: float) -> Any:
    """Declare a setting, with its help text and the limits of its value."""
    return dataclasses.field(default=default, metadata={"help": help, **limits})


@dataclass(kw_only=True)
class TrainConfig:
    """The training flags, with underscores. Paths may be strings or path objects.

    A setting that is None is open: `resolve` gives it a default, or leaves the feature off.
    """

    tensor_dir: str | None = option(None, "the folder of prepared songs")
    model: str | None = option(None, "a variant's name, a model folder or a safetensors file (default: as recorded)")
    checkpoint_dir: str | None = option(None, "an official install's checkpoints folder, searched before the Hub")
    output_dir: str = option("lora_output", "the run's folder")

    adapter_type: Literal["lora", "dora", "lokr"] = option("lora", "the kind of adapter")
    rank: int = option(64, "the rank of LoRA and DoRA", least=1, most=4096)
    alpha: float = option(128.0, "LoRA and DoRA are scaled by alpha / rank", above=0)
    dropout: float = option(0.1, "LoRA and DoRA input dropout", least=0, below=1)
    target_modules: tuple[str, ...] | None = option(None, "the linear layers to adapt (default: those of attention)")
    attention_type: Literal["self", "cross", "both"] | None = option(None, "the attention to adapt (default: both)")
    target_mlp: bool | None = option(None, "also adapt the MLP (default: on, unless one of the two above is given)")
    layers: str | None = option(None, "the layers to adapt, such as 0-11,20 (default: all)")
    lokr_linear_dim: int = option(64, "the rank of a LoKr factor that is large enough to split", least=1)
    lokr_linear_alpha: float = option(128.0, "scales LoKr by alpha / dim, unless both factors are whole", above=0)
    lokr_factor: int = option(-1, "the size of LoKr's first factor; -1 is near the square root", least=-1)
    lokr_decompose_both: bool = option(False, "split LoKr's first factor too")
    lokr_weight_decompose: bool = option(False, "LoKr with weight decomposition, as in DoRA")
    lokr_full_matrix: bool = option(False, "keep both LoKr factors whole")
    lokr_unbalanced_factorization: bool = option(False, "swap the sizes of the two factors on the output side")

    optimizer_type: Literal["adamw", "adamw8bit", "prodigy"] = option("adamw", "the last two need their extras")
    lr: float | None = option(None, "the peak learning rate (default: 3e-4; LoKr: 1e-3; Prodigy: 1)", above=0)
    weight_decay: float = option(0.01, "decoupled weight decay", least=0)
    max_grad_norm: float = option(1.0, "clip the gradient to this norm; 0 does not clip", least=0)
    warmup_steps: int = option(100, "warm-up updates, at most a tenth of the run", least=0)
    scheduler_type: Literal["cosine", "linear", "constant"] = option("cosine", "the schedule after the warm-up")
    batch_size: int = option(1, "songs per pass; those of equal length are computed together", least=1)
    gradient_accumulation: int = option(4, "batches per update", least=1)
    epochs: int | None = option(None, "passes over the songs (default: about 2,000 updates)", least=1, most=MAX_COUNT)
    max_steps: int | None = option(None, "updates in all; wins over --epochs", least=1, most=MAX_COUNT)
    timestep_mode: Literal["discrete", "continuous"] | None = option(None, "default: discrete for turbo only")
    shift: float | None = option(None, "turbo's timestep shift (default: 3; turbo-shift1: 1)", least=0.01, most=100)
    loss_weighting: Literal["none", "min_snr"] = option("none", "min_snr gives less weight to nearly clean draws")
    snr_gamma: float = option(5.0, "the signal-to-noise ratio above which min_snr lowers the weight", above=0)
    cfg_ratio: float | None = option(None, "condition dropout (default: 0 for turbo, else 0.15)", least=0, most=1)
    hint_ratio: float | None = option(None, "passes with hints (default: 0.5 if the songs have them)", least=0, most=1)
    chunk_duration: float | None = option(None, "train on a random crop of so many seconds", least=0.04, most=1e6)
    noise_draws: int = option(1, "noise and timestep draws for each song loaded", least=1, most=1000)
    song_repeats: bool = option(False, "use each song as often in an epoch as its stored `repeat` says")
    dataset_repeats: int = option(1, "use every song so many times as often in an epoch", least=1, most=MAX_REPEATS)
    preserve_dir: str | None = option(None, "a tensor folder on which to keep the base model's prediction")
    preserve_weight: float = option(1.0, "the weight of that term", least=0)
    ema_decay: float = option(0.0, "keep a moving average of the adapter, such as 0.99", least=0, below=1)
    seed: int = option(42, "decides every random draw", least=0, most=MAX_COUNT)

    val_split: float | None = option(None, "the share held out (default: 0.1 from ten songs on)", least=0, below=1)
    val_every: int | None = option(None, "updates between validations (default: a tenth of the time)", least=1)
    stop_when_learned: bool | None = option(
        None, "end once held-out songs stop gaining (default: if no length is given)"
    )
    early_stop_patience: int | None = option(None, "end after so many validations without a new best", least=1)

    device: str = option("auto", "auto, cpu, cuda, cuda:N, mps or xpu")
    precision: Precision = option("auto", "the compute dtype")
    gradient_checkpointing: bool | None = option(None, "recompute all layers or none (default: as memory requires)")
    offload_layers: int | None = option(None, "frozen layers in host memory (default: as memory requires)", least=0)
    cuda_graphs: bool | None = option(None, "replay each pass as a CUDA graph (default: where it applies)")
    fast_kernels: bool = option(True, "--no-fast-kernels trains on decoder.py as it is written, without graphs")
    quantize: Literal["none", "int8"] = option("none", "how to store the frozen weights")
    compile: bool = option(False, "compile each layer with torch.compile")

    save_every: int | None = option(None, "epochs between checkpoints (default: a tenth, at least 10)", least=1)
    save_every_steps: int | None = option(None, "also save every so many updates", least=1)
    keep_last: int | None = option(None, "checkpoints to keep (default: all)", least=1)
    keep_states: int = option(3, "checkpoints that stay resumable; older ones stay as adapters", least=1)
    log_every: int = option(10, "updates between lines when there is no terminal", least=1)
    verbose: bool = option(False, "also print the device, the memory plan, every song and every validation")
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
            setattr(self, name, parse_setting(name, getattr(self, name)))
        if self.lokr_factor == 0:
            raise InputError("--lokr-factor cannot be 0; the nearest valid values are -1 (automatic) and 1")
        if self.early_stop_patience and self.val_split == 0:
            raise InputError("--early-stop-patience needs held-out songs; add --val-split 0.1")
        if self.optimizer_type == "prodigy" and self.lr and self.lr < 0.01:
            raise InputError(f"Prodigy finds its own rate, and --lr {self.lr:g} would only stifle it; leave --lr out")


@dataclass(kw_only=True)
class ResolvedConfig(TrainConfig):
    """The settings of one run, with none left open. `resolve` makes it, and every part of the run shares it."""

    target_modules: tuple[str, ...]
    attention_type: Literal["self", "cross", "both"]
    target_mlp: bool
    lr: float
    epochs: int
    timestep_mode: Literal["discrete", "continuous"]
    shift: float
    cfg_ratio: float
    hint_ratio: float
    val_split: float
    stop_when_learned: bool
    save_every: int

    @property
    def optimizer_bytes(self) -> int:
        """Return the bytes of optimizer state for each trained value. An unknown optimizer counts as AdamW."""
        return OPTIMIZER_BYTES.get(self.optimizer_type, OPTIMIZER_BYTES["adamw"])


OPTIONS = {field.name: field for field in dataclasses.fields(TrainConfig)}
ADAPTER_SHAPE = {
    "lora": ["rank", "alpha"],
    "dora": ["rank", "alpha"],
    "lokr": [name for name in OPTIONS if name.startswith("lokr_")],
}
# These say where and how a run works, and not what it learns. A new setting that names a path belongs here.
NOT_RECIPE = [
    "tensor_dir", "model", "checkpoint_dir", "output_dir", "preserve_dir", "resume_from", "init_from",
    "device", "gradient_checkpointing", "offload_layers", "cuda_graphs", "fast_kernels", "compile",
    "save_every", "save_every_steps", "keep_last", "keep_states", "log_every", "sample_every", "sample_prompts",
    "verbose", "tensorboard", "overwrite", "skip_invalid", "allow_changed_songs",
]  # fmt: skip
# Adapters record all the other settings, and a resumed run keeps them or reports their changes.
RECIPE = [name for name in OPTIONS if name not in NOT_RECIPE]
TARGET_SETTINGS = ["target_modules", "attention_type", "target_mlp", "layers"]
# When these are not given, a new run works them out, and a resumed one keeps what it began with.
DERIVED = [
    "lr", "target_modules", "attention_type", "target_mlp", "epochs", "save_every",
    "timestep_mode", "shift", "cfg_ratio", "hint_ratio", "val_split", "val_every", "stop_when_learned",
]  # fmt: skip
INPUT_PATHS = ["tensor_dir", "preserve_dir", "checkpoint_dir", "init_from", "sample_prompts"]


def settings_of(config: TrainConfig, names: Iterable[str]) -> Settings:
    """Return the named settings as JSON values. A LoKr's dropout is left out, because it has none."""
    used = [name for name in names if (name, config.adapter_type) != ("dropout", "lokr")]
    return json.loads(json.dumps({name: getattr(config, name) for name in used}))


def shape_of(config: TrainConfig) -> Settings:
    """Return the settings that decide the shapes of the adapter's weights."""
    return settings_of(config, ["adapter_type", *ADAPTER_SHAPE[config.adapter_type]])


# Resolving: what is given wins over what is inherited, and that wins over a default


@dataclass(frozen=True)
class SplitSize:
    """The counts of a split that decide how long a run is, and how often it is validated."""

    epoch_items: int = 1  # the songs that are trained on, with their repeats
    held_out: int = 0
    validation_items: int = 1  # the validated songs, where one with hints counts twice
    songs_per_update: int = 1

    @property
    def updates_per_epoch(self) -> int:
        return math.ceil(self.epoch_items / self.songs_per_update)


@dataclass(frozen=True)
class Facts:
    """All that the defaults depend on, besides the other settings."""

    model: str | None = None  # as --model would name it; None for a caller's decoder
    model_name: str = ""
    is_turbo: bool = True
    device: str = "cpu"
    precision: Precision = "fp32"
    has_hints: bool = False
    split: SplitSize = SplitSize()


def inherit(given: TrainConfig, recorded: Settings, fixed: Settings) -> TrainConfig:
    """Return the given settings, with the open ones taken from the run that is resumed.

    recorded: that run's settings, or nothing for a new run.
    fixed: what the adapter of --init-from dictates, such as its rank. This wins even over a given value.
    """
    names = DERIVED if given.epochs else [*DERIVED, "max_steps"]
    if given.epochs or given.max_steps:  # a length that is given is always kept
        names = [name for name in names if name != "stop_when_learned"]
    inherited: Settings = {name: recorded.get(name) for name in names if getattr(given, name) is None}
    return dataclasses.replace(given, **inherited | fixed)


def resolve(chosen: TrainConfig, facts: Facts) -> ResolvedConfig:
    """Return the settings with a default for each one that is still open. This reads nothing but its arguments."""
    epochs = math.ceil(total_steps(chosen, facts.split) / facts.split.updates_per_epoch)
    save_every = chosen.save_every or max(10, math.ceil(epochs / 10))
    has_own_end = chosen.epochs or chosen.max_steps or chosen.early_stop_patience
    defaults: Settings = {
        "lr": default_lr(chosen.optimizer_type, chosen.adapter_type),
        "target_modules": ATTENTION_TARGETS,
        "attention_type": "both",
        "target_mlp": not (chosen.target_modules or chosen.attention_type),
        "timestep_mode": "discrete" if facts.is_turbo else "continuous",
        "shift": default_shift(facts.model_name),
        "cfg_ratio": 0.0 if facts.is_turbo else 0.15,
        "hint_ratio": 0.5 if facts.has_hints else 0.0,
        "epochs": epochs,
        "save_every": save_every,
        "sample_every": save_every if chosen.sample_prompts else None,
        "val_split": DEFAULT_VAL_SPLIT if facts.split.held_out else 0.0,
        "val_every": validation_interval(chosen, facts.split),
        "stop_when_learned": bool(facts.split.held_out) and not has_own_end,
    }
    settings = {name: getattr(chosen, name) for name in OPTIONS}
    settings |= {name: default for name, default in defaults.items() if settings[name] is None}
    settings |= {"model": facts.model or chosen.model, "device": facts.device, "precision": facts.precision}
    return ResolvedConfig(**settings)


def total_steps(config: TrainConfig, split: SplitSize) -> int:
    """Return the run's length in updates. By default that is the whole number of epochs nearest to 2,000 updates."""
    default_epochs = min(max(round(DEFAULT_STEPS / split.updates_per_epoch), 10), 800)
    return config.max_steps or (config.epochs or default_epochs) * split.updates_per_epoch


def validation_interval(config: TrainConfig, split: SplitSize) -> int | None:
    """Return the updates between validations, chosen so that validating takes a tenth of the run's time.

    A run that is too short for even one gets None, unless its settings ask for validation.
    """
    if config.val_every:
        return config.val_every
    # A song is validated at eight timesteps, which is about the work of four training passes.
    passes_per_update = min(split.songs_per_update, split.epoch_items) * config.noise_draws
    cost_in_updates = 4 * split.validation_items / passes_per_update
    steps = total_steps(config, split)
    affordable = math.floor(steps / 10 / cost_in_updates) - 1  # the base model is measured once too
    if affordable > 0:
        return math.ceil(steps / affordable)
    is_asked_for = config.val_split or config.early_stop_patience
    return math.ceil(10 * cost_in_updates) if is_asked_for else None


def default_lr(optimizer_type: str, adapter_type: str) -> float:
    return 1.0 if optimizer_type == "prodigy" else DEFAULT_LR[adapter_type]


def default_shift(model_name: str | None) -> float:
    """Return the shift of the timesteps at which a turbo model of this name was distilled."""
    return 1.0 if re.search(r"shift1(?!\d)", model_name or "") else 3.0


def with_absolute_paths(config: TrainConfig) -> TrainConfig:
    changes: Settings = {}
    for name in [*INPUT_PATHS, "output_dir", "resume_from"]:
        path = getattr(config, name)
        if path and (name, path) != ("resume_from", "latest"):
            changes[name] = user_path(path)
    return dataclasses.replace(config, **changes)


# Checking values


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def option_type(name: str) -> tuple[Any, bool]:
    """Return a setting's type, and whether it may be None."""
    hint = OPTIONS[name].type
    if type(None) in typing.get_args(hint):
        return typing.get_args(hint)[0], True
    return hint, False


def parse_setting(name: str, value: Any) -> Any:
    """Check a value, and return it in its setting's type. Flags and some config files hold only text."""
    kind, optional = option_type(name)
    if value is None and optional:
        return None
    wrong = f"{flag(name)} cannot be {value!r}"
    if name == "layers":
        return parse_layers(value, wrong)
    if typing.get_origin(kind) is Literal:
        return parse_choice(value, typing.get_args(kind), wrong)
    if typing.get_origin(kind) is tuple:
        return parse_names(value, wrong)
    if kind is bool:
        return parse_choice(value, ("true", "false"), wrong) == "true"
    if kind is str:
        return parse_text(value, wrong)
    return parse_number(value, kind, wrong, **OPTIONS[name].metadata)


def parse_layers(value: Any, wrong: str) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    span = r"\d{1,4}(-\d{1,4})?"
    if not re.fullmatch(f"{span}(,{span})*", text.replace(" ", "")):
        raise InputError(f"{wrong}; write it like 0-11,20")
    return text


def parse_choice(value: Any, choices: tuple[str, ...], wrong: str) -> str:
    choice = str(value).strip().lower()
    if choice not in choices:
        raise InputError(f"{wrong}: the choices are {', '.join(choices)}; {suggestion(choice, choices)}")
    return choice


def parse_names(value: Any, wrong: str) -> tuple[str, ...]:
    words = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(word, str) for word in words):
        names = " ".join(words).replace(",", " ").split()
        if names:
            return tuple(names)
    raise InputError(f"{wrong}; give one or more names")


def parse_text(value: Any, wrong: str) -> str:
    text = str(value)
    if not isinstance(value, str | os.PathLike | torch.device) or not text.strip() or "\0" in text:
        raise InputError(f"{wrong}; give it some text")
    return text


def parse_number(value: Any, kind: type, wrong: str, **limits: Any) -> float:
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


def require_optimizer(config: TrainConfig) -> None:
    if config.optimizer_type == "adamw8bit":
        require_extra("8bit", ["bitsandbytes"], "--optimizer-type adamw8bit")
    if config.optimizer_type == "prodigy":
        require_extra("prodigy", ["prodigyopt"], "--optimizer-type prodigy")


def check_kernels(config: ResolvedConfig) -> None:
    """Raise if the settings need a kernel that MPS lacks."""
    if config.device != "mps":
        return
    if config.optimizer_type == "adamw8bit":
        raise InputError("--optimizer-type adamw8bit has no kernel for MPS; leave it out")
    has_kernel = getattr(torch._C, "_dispatch_has_kernel_for_dispatch_key", lambda *names: True)
    if config.precision == "fp16" and not has_kernel("aten::_amp_update_scale_", "MPS"):
        raise InputError(f"torch {torch.__version__} has no GradScaler for MPS; upgrade it, or add --precision bf16")


# Flags and config files


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if any(re.match(r'[^"]*" +--?[a-z]', word) for word in args or []):  # as Windows splits "D:\my songs\" --flag
            raise InputError('a path that ends in \\" has swallowed the flags after it; leave out its last backslash')
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


def training_parser() -> Parser:
    """Return the parser of the training flags. It leaves values as text, for `parse_setting`."""
    description = "Train a LoRA, DoRA or LoKr adapter for ACE-Step 1.5."
    usage = "%(prog)s --tensor-dir DIR [flags]"
    parser = Parser("acestep-lora", usage, description, argument_default=argparse.SUPPRESS, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"acestep-lora {__version__}")
    parser.add_argument("--config", metavar="FILE", help="TOML or JSON of these names with underscores; flags win")
    for name, field in OPTIONS.items():
        kind, _ = option_type(name)
        meaning = field.metadata.get("help", "")
        if kind is bool:
            parser.add_argument(flag(name), help=meaning, action=argparse.BooleanOptionalAction)
        elif typing.get_origin(kind) is tuple:
            parser.add_argument(flag(name), help=meaning, nargs="+", metavar="NAME")
        else:
            default = "" if field.default is None else f" (default: {field.default})"
            placeholder = {int: "N", float: "X", str: "TEXT"}.get(kind) or "|".join(typing.get_args(kind))
            parser.add_argument(flag(name), help=meaning + default, metavar=placeholder)
    return parser


def parse_settings(given: Settings) -> Settings:
    """Check the keys and values that a user wrote, and return them under the names of `TrainConfig`."""
    settings: Settings = {}
    problems = []
    for key, value in given.items():
        name = key.strip().lower().replace("-", "_")
        if name in settings:
            problems.append(f"{name} is set twice, once as {inline(key)}; keep one")
        elif name in OPTIONS:
            settings[name] = parse_setting(name, value)
        else:
            problems.append(f"{inline(key)} is not a setting; {suggestion(name, OPTIONS)}")
    if problems:
        raise InputError("\n".join(problems))
    return settings


def read_config_file(path: Path) -> Settings:
    """Return the keys and values of a TOML or JSON file, as they were written."""
    text = read_text(path)
    form = "JSON" if path.suffix.lower() == ".json" or text.lstrip().startswith("{") else "TOML"
    try:
        content = {**json.loads(text)} if form == "JSON" else tomllib.loads(text)  # ** refuses a list
        pprint.saferepr(content)  # messages quote values, so those too deep or too long to print must fail here
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not valid {form} ({error}); put text in quotes, and write paths with /") from None
    return content


def file_settings(path: Path, given: Settings) -> Settings:
    """Check the settings that were read from a file, and name that file in any error."""
    try:
        settings = parse_settings(given)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    for name, value in settings.items():
        # In double quotes, "D:\tensors\new" parses well, with a tab and a line break in it.
        if isinstance(value, str) and any(character < " " for character in value):
            raise InputError(f"{path}: {name} has a backslash that was read as an escape; write the path with /")
    return settings


def without(settings: Mapping[str, Any], names: Iterable[str]) -> Settings:
    unwanted = set(names)
    return {name: value for name, value in settings.items() if name not in unwanted}


def override_with_flags(stored: Settings, flags: Settings) -> Settings:
    """Lay the flags over a file's settings. A flag also drops the settings that would defeat or contradict it."""
    if "epochs" in flags:
        stored = without(stored, ["max_steps"])
    if "epochs" in flags or "max_steps" in flags:
        stored = without(stored, ["stop_when_learned"])
    if str(flags.get("val_split")) in ("0", "0.0"):
        stored = without(stored, ["early_stop_patience"])
    return stored | flags


def parse_flags(arguments: list[str]) -> TrainConfig:
    """Return the config of a training command line."""
    settings = settings_from_flags(vars(training_parser().parse_args(arguments)))
    if not settings.get("tensor_dir"):
        raise InputError("--tensor-dir is required; see --help")
    return TrainConfig(**settings)


def settings_from_flags(parsed: Settings) -> Settings:
    """Return the settings that parsed flags give, with those of their --config or of the run that they resume."""
    flags = parse_settings(without(parsed, ["config"]))
    stored = {}
    if "config" in parsed:
        path = user_path(parsed["config"])
        stored = file_settings(path, read_config_file(path))
        if path.name == CONFIG_FILE and path.with_name(INFO_FILE).is_file():
            stored = settings_of_run(path.parent, stored, flags)
    elif flags.get("resume_from"):
        stored = recipe_of_resumed(flags)
    return override_with_flags(stored, flags)


def recipe_of_resumed(flags: Settings) -> Settings:
    """Return the recipe of the run that --resume-from names, so that a flag that is left out keeps its value."""
    wanted = flags["resume_from"]
    path = flags.get("output_dir", OPTIONS["output_dir"].default) if wanted == "latest" else wanted
    named = Path(os.path.abspath(os.path.expanduser(path)))
    for run in [named] if wanted == "latest" else [named, named.parent.parent]:
        if all((run / name).exists() for name in (CONFIG_FILE, INFO_FILE, "checkpoints")):
            stored = file_settings(run / CONFIG_FILE, read_config_file(run / CONFIG_FILE))
            recipe = {name: value for name, value in stored.items() if name in RECIPE}
            return without(settings_of_run(run, recipe, flags), ["output_dir"])
    return {}


def settings_of_run(folder: Path, stored: Settings, flags: Settings) -> Settings:
    """Return what still holds of a run's own config file, given that the run may have moved and flags may change it."""
    derived = read_json(folder / INFO_FILE, f"delete it, and name {folder} with --output-dir").get("derived", {})
    wanted = stored | flags
    if derived.get("lr") == 1e-4 and wanted.get("adapter_type") != "lokr" and wanted.get("optimizer_type") != "prodigy":
        del derived["lr"]  # the default of an earlier release, which its runs keep
    # What the run worked out is worked out again. A value that differs was typed into the file afterwards, and stays.
    stored = without(
        stored, [name for name, value in derived.items() if stored.get(name) == parse_setting(name, value)]
    )

    old_folder = stored.get("output_dir", str(folder))
    if "output_dir" not in flags and os.path.realpath(old_folder) != os.path.realpath(folder):
        say(f"Note: the run was in {inline(old_folder)}; using {inline(folder)}, where its {CONFIG_FILE} lies")
    moved = {"output_dir": str(folder)}
    for name in [*INPUT_PATHS, "model"]:
        old_path = (stored.get(name) or "").replace("\\", "/")  # the run may come from Windows
        if name in flags or "/" not in old_path or os.path.exists(stored[name]):
            continue
        new_path = os.path.normpath(folder / posixpath.relpath(old_path, old_folder.replace("\\", "/")))
        if os.path.exists(new_path):
            say(inline(f"Note: {stored[name]} is gone; using {flag(name)} {new_path}, which moved with the run"))
            moved[name] = new_path
    return stored | moved
