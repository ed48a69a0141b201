"""Rewrites a command line or a preset of the official trainer or of Side-Step as a line of ours."""

import argparse
import os
from pathlib import Path
from typing import Any, NamedTuple

from ..decoder import FRAMES_PER_SECOND
from ..runtime import InputError, inline, say
from ..settings import (
    CONFIG_FILE,
    OPTIONS,
    Parser,
    Settings,
    file_settings,
    flag,
    override_with_flags,
    parse_number,
    parse_setting,
    parse_settings,
    read_config_file,
    training_parser,
    without,
)
from .arguments import unknown_flags, unknown_name


class Defaults(NamedTuple):
    """What a command of theirs means where its line is silent."""

    owner: str
    settings: Settings


CONTINUOUS = {"timestep_mode": "continuous", "cfg_ratio": 0.15}
DISCRETE = {"timestep_mode": "discrete", "cfg_ratio": 0}
OFFICIAL = {"lr": 1e-4, "target_mlp": False, "epochs": 100, "val_split": 0}
TRAINING_COMMANDS = {
    "fixed": Defaults("the official `fixed`", OFFICIAL | CONTINUOUS),
    "vanilla": Defaults("the official `vanilla`", OFFICIAL | DISCRETE),
    "train": Defaults("Side-Step", {"model": "base", "epochs": 1000, "save_every": 50, "val_split": 0} | CONTINUOUS),
}
OFFICIAL_COMMANDS = ["fixed", "vanilla"]
THEIR_COMMANDS = [*TRAINING_COMMANDS, "preprocess"]
# Commands of theirs whose lines are not translated, each with what there is here.
COUNTERPARTS = {
    "export": "here it is `convert ADAPTER NAME.safetensors --for comfyui`",
    "audio-analyze": "here `describe AUDIO_DIR` drafts each song's tempo and key",
    "captions": "here it is `describe AUDIO_DIR --captions`",
    "analyze": "nothing here makes a Fisher map, and training uses none",
    "estimate": "nothing here estimates gradients; choose the layers with --target-modules and --layers",
}
BEFORE_THE_COMMAND = ["--plain", "--yes", "-y"]

SHORT_FLAGS = {
    "-a": "adapter_type", "-b": "batch_size", "-c": "checkpoint_dir", "-d": "tensor_dir", "-e": "epochs",
    "-g": "gradient_accumulation", "-i": "audio_dir", "-l": "lr", "-m": "max_steps", "-M": "model",
    "-n": "run_name", "-o": "output_dir", "-r": "rank", "-R": "dataset_repeats", "-s": "seed",
}  # fmt: skip
RENAMED = {
    "dataset_dir": "tensor_dir",
    "model_variant": "model",
    "learning_rate": "lr",
    "sample_every_n_epochs": "sample_every",
    "blocks_to_swap": "offload_layers",
    "adapter": "adapter_type",
    "optimizer": "optimizer_type",
    "scheduler": "scheduler_type",
    "gradient_accumulation_steps": "gradient_accumulation",
    "max_epochs": "epochs",
    "save_every_n_epochs": "save_every",
    "output": "output_dir",
    "input": "audio_dir",
    "custom_tag": "trigger",
    "target_modules_str": "target_modules",
    "self_target_modules_str": "self_target_modules",
    "cross_target_modules_str": "cross_target_modules",
}
RENAMED_VALUES = {
    "scheduler_type": {"constant_with_warmup": "constant"},
    "optimizer_type": {"auto": "adamw"},
    "normalize": {"lufs": "loudness"},
}
LABELS = ["name", "description"]
ZERO_IS_OFF = [
    "max_steps", "early_stop_patience", "sample_every", "save_best_after", "target_loss", "chunk_duration",
]  # fmt: skip

# These say whether to prepare, from where and to where.
PREPARE_ORDERS = ["preprocess", "preprocess_only", "dry_run", "audio_dir", "tensor_output"]
PREPARE_FLAGS = [
    "dataset_json", "trigger", "tag_position", "caption", "genre_ratio", "max_duration", "split", "normalize",
    "encoding", "instrumental", "hints", "add", "show",
]  # fmt: skip
DESCRIBE_FLAGS = ["describe", "caption_model", "whisper_model"]
SHARED_WITH_PREPARE = ["model", "checkpoint_dir", "device"]

# These change nothing here.
NO_MEANING = [
    "num_workers", "pin_memory", "prefetch_factor", "persistent_workers", "offload_encoder", "plain", "yes", "log_dir",
    "log_heavy_every", "run_name", "base_model", "ignore_fisher_map", "save_best", "lokr_use_tucker",
    "lokr_bypass_mode", "num_inference_steps", "gradient_checkpointing_ratio", "save_best_after",
    "save_best_every_n_steps", "strict_resume",
]  # fmt: skip
# What would change the result, each with the values that mean what this trainer does anyway.
LACKED: dict[str, list[str]] = {
    "bias": ["none"],
    "loss_fn": ["mse"],
    "num_devices": ["1"],
    "strategy": ["auto"],
    "lokr_use_scalar": ["false"],
    "lokr_rs_lora": ["false"],
    "weight_quantize": ["false"],
    **{name: ["false"] for name in ("channel_balance", "dynamic_channel_balance", "vae_channel_prior")},
    **{name: ["0"] for name in ("adaptive_timestep_ratio", "chunk_decay_every", "ema_start_step", "latent_noise")},
    "t_bias": ["0"],
    "target_loss": [],
    "warmup_start_factor": ["0.1"],
    "cosine_eta_min_ratio": ["0.01"],
    "timestep_mu": ["-0.4"],
    "timestep_sigma": ["1"],
    "data_proportion": ["0.5"],
    "target_db": ["-1"],
    "target_lufs": ["-14"],
    "legacy_loss": ["true"],
    "crop_mode": ["full", "seconds", "latent"],
}
LACKED_CHOICES = {
    "adapter_type": ["loha", "oft"],
    "optimizer_type": ["adafactor"],
    "scheduler_type": ["cosine_restarts", "custom"],
    "loss_weighting": ["flow_snr"],
}
# These only tune something that is lacked. If that is on, it is named in their place.
DETAILS_OF_THE_LACKED = [
    "huber_delta", "cosine_restarts_count", "scheduler_formula", "weight_qtype",
    "target_loss_floor", "target_loss_warmup", "target_loss_smoothing",
    "loha_linear_dim", "loha_linear_alpha", "loha_factor", "loha_use_tucker", "loha_use_scalar",
    "oft_block_size", "oft_coft", "oft_eps",
]  # fmt: skip
INSTEAD = {
    "num_devices": "torchrun starts several processes",
    "strategy": "torchrun starts several processes",
    "weight_quantize": "--quantize int8 stores the frozen weights in 8 bits",
    "run_name": "--output-dir names a run",
    "optimizer_type": "there are adamw, adamw8bit and prodigy",
    "scheduler_type": "there are cosine, linear and constant",
    "adapter_type": "there are lora, dora and lokr",
    "loss_weighting": "there are none and min_snr",
}
ATTENTION_LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj"]
BLOCK_TARGETS = {"self_attn": "self_target_modules", "cross_attn": "cross_target_modules"}

THEIR_NAMES = [
    *PREPARE_ORDERS, *PREPARE_FLAGS, *DESCRIBE_FLAGS, *NO_MEANING, *LACKED, *DETAILS_OF_THE_LACKED,
    *BLOCK_TARGETS.values(), "max_latent_length",
]  # fmt: skip


# Reading their line and their preset


def their_parser() -> Parser:
    parser = training_parser()
    for name in dict.fromkeys(THEIR_NAMES):
        parser.add_argument(flag(name), nargs="*", metavar="", help=argparse.SUPPRESS)
        parser.add_argument(flag(f"no_{name}"), dest=name, action="store_false", help=argparse.SUPPRESS)
    for spelling, name in ({flag(theirs): ours for theirs, ours in RENAMED.items()} | SHORT_FLAGS).items():
        parser.add_argument(spelling, dest=name, help=argparse.SUPPRESS)
    return parser


def flag_value(value: Any) -> Any:
    """argparse gives a list for each flag of theirs, and an empty one for a switch."""
    if value == []:
        return True
    if isinstance(value, list) and len(value) == 1:
        return value[0]
    return value


def spelling_of(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def our_name(key: str) -> str:
    name = spelling_of(key)
    return RENAMED.get(name, name)


def as_text(value: Any) -> str:
    words = value if isinstance(value, list) else [value]
    return " ".join(map(str, words)).lower()


def text_of(value: Any) -> str:
    """One spelling for 1, 1.0 and "1"."""
    text = as_text(value).strip()
    try:
        return f"{float(text):g}"
    except ValueError:
        return text


def is_off(name: str, value: Any) -> bool:
    return name in ZERO_IS_OFF and text_of(value) == "0"


def preset_settings(path: Path, preset: Settings) -> Settings:
    """Under our names, without the labels and the fields that were left empty."""
    settings: Settings = {}
    for key, value in preset.items():
        name = our_name(key)
        if name in LABELS or value in (None, "", []):
            continue
        if name in settings and text_of(settings[name]) != text_of(value):
            raise InputError(f"{path}: {name} is set twice, once as {inline(key)}; keep one")
        settings[name] = value
    return settings


# What counts, and what is lacked


def with_window_in_seconds(settings: Settings) -> Settings:
    """Their --max-latent-length is our --chunk-duration, counted in frames."""
    frames = settings.get("max_latent_length", 0)
    settings = without(settings, ["max_latent_length"])
    mode = text_of(settings.get("crop_mode"))
    if mode == "latent":
        settings = without(settings, ["chunk_duration"])
    if mode in ("full", "seconds") or text_of(frames) == "0":
        return settings
    seconds = parse_number(frames, int, f"--max-latent-length cannot be {frames!r}", least=1) / FRAMES_PER_SECOND
    if text_of(settings.get("chunk_duration", 0)) not in ("0", text_of(seconds)):
        raise InputError("--max-latent-length and --chunk-duration ask for different windows; set one of them to 0")
    say(f"Note: --max-latent-length {frames} is --chunk-duration {seconds:g} here")
    return settings | {"chunk_duration": seconds}


def inactive(settings: Settings) -> list[str]:
    """The settings that have no effect, given the others."""

    def value(name: str) -> str:
        return text_of(settings.get(name, ""))

    names = [*DETAILS_OF_THE_LACKED, *(name for name in settings if is_off(name, settings[name]))]
    names += ["bias"] if value("adapter_type") == "lokr" else ["lokr_use_scalar", "lokr_rs_lora"]
    if value("loss_weighting") != "min_snr" and value("snr_gamma") == "0":
        names.append("snr_gamma")
    if value("ema_decay") in ("", "0"):
        names.append("ema_start_step")
    if value("chunk_duration") in ("", "0"):
        names.append("chunk_decay_every")
    if value("crop_mode") == "full":
        names += ["chunk_duration", "chunk_decay_every"]
    if value("scheduler_type") not in ("", "cosine"):
        names.append("cosine_eta_min_ratio")
    if value("normalize") != "peak":
        names.append("target_db")
    if value("normalize") != "loudness":
        names.append("target_lufs")
    if value("num_devices") in ("", "1"):
        names.append("strategy")
    if value("warmup_steps") == "0":
        names.append("warmup_start_factor")
    if value("timestep_mode") == "discrete":
        names += ["timestep_mu", "timestep_sigma", "adaptive_timestep_ratio", "t_bias"]
    return names


def meaningless(settings: Settings, is_theirs: bool) -> list[str]:
    """is_theirs: whether the line has a command or a named preset of theirs."""
    names = [name for name in settings if name in NO_MEANING]
    steps = settings.get("num_inference_steps")
    # Beside the number of steps, their shift describes how to sample later, and does not reach their training.
    if steps and (is_theirs or text_of(steps) != "8") and text_of(settings.get("timestep_mode")) != "discrete":
        names += only(settings, ["shift"])
    return names


def instead_of(name: str) -> str:
    return f" ({INSTEAD[name]})" if name in INSTEAD else ""


def lacked(settings: Settings) -> list[str]:
    """A line for each setting that would change the result in a way that this trainer cannot."""
    names = [name for name in settings if name in LACKED and text_of(settings[name]) not in LACKED[name]]
    names += [name for name, choices in LACKED_CHOICES.items() if text_of(settings.get(name)) in choices]
    is_discrete = text_of(settings.get("timestep_mode")) == "discrete"
    if is_discrete and text_of(settings.get("num_inference_steps", 8)) != "8":
        names.append("num_inference_steps")
    lines = []
    for name in names:
        wish = flag(name) if settings[name] is True else f"{flag(name)} {inline(as_text(settings[name]))}"
        lines.append(f"{wish} would change the result, and this trainer lacks it; leave it out{instead_of(name)}")
    return lines


def targets_by_block(settings: Settings) -> list[str]:
    """They can list the layers of self- and of cross-attention apart. Here a target names its block."""
    shared = settings.get("target_modules", ATTENTION_LAYERS)
    targets = []
    for block, name in BLOCK_TARGETS.items():
        for layer in parse_setting("target_modules", settings.get(name, shared)):
            targets.append(f"{block}.{layer}" if layer in ATTENTION_LAYERS else layer)
    return list(dict.fromkeys(targets))


# Writing our lines


def as_flags(settings: Settings) -> list[str]:
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
            words.append(f"{flag(name)}={text}")
    return words


def only(settings: Settings, names: list[str]) -> Settings:
    return {name: settings[name] for name in names if name in settings}


def is_on(settings: Settings, name: str) -> bool:
    return text_of(settings.get(name)) == "true"


def wants_preparing(settings: Settings) -> bool:
    if is_on(settings, "preprocess") or is_on(settings, "preprocess_only"):
        return True
    return "audio_dir" in settings and "preprocess" not in settings


def song_folder(settings: Settings) -> str:
    for name in ["audio_dir", "tensor_output", *PREPARE_FLAGS, *DESCRIBE_FLAGS]:
        is_bare = settings.get(name) is True and name in ("audio_dir", "tensor_output", "dataset_json")
        if is_bare or isinstance(settings.get(name), list):
            raise InputError(f"{flag(name)} needs one value; put text or a path with spaces in quotes")
    if "audio_dir" in settings:
        return settings["audio_dir"]
    if "dataset_json" in settings:
        return str(Path(settings["dataset_json"]).parent)
    raise InputError("preparing needs the songs; name their folder with --audio-dir, or give --dataset-json")


def announce_defaults(theirs: Defaults, given: Settings) -> None:
    silent = without(theirs.settings, [*given, *(["epochs"] if "max_steps" in given else [])])
    if given.get("optimizer_type") == "prodigy":
        silent = without(silent, ["lr"])
    if silent:
        flags = " ".join(as_flags(silent))
        say(f"Note: where the line is silent, this trainer's defaults apply; for those of {theirs.owner}, add {flags}")


def training_line(command: str | None, settings: Settings) -> list[str]:
    training = only(settings, list(OPTIONS))
    if any(name in settings for name in BLOCK_TARGETS.values()):
        training["target_modules"] = targets_by_block(settings)
    training = parse_settings(training)
    if command and "config" not in settings:
        announce_defaults(TRAINING_COMMANDS[command], training)
    return as_flags(only(settings, ["config"]) | training)


def note_ignored(names: list[str]) -> None:
    if names:
        say(f"Note: ignoring what has no meaning here: {', '.join(flag(name) + instead_of(name) for name in names)}")


def our_line(command: str | None, settings: Settings, ignored: list[str]) -> list[str]:
    only_prepare = command == "preprocess" or is_on(settings, "preprocess_only")
    if command in OFFICIAL_COMMANDS and is_on(settings, "preprocess"):
        say("Note: --preprocess prepares and stops, as in the official trainer. To train, leave it out")
        only_prepare = True
    only_shows = is_on(settings, "dry_run") or "show" in settings
    if not (only_prepare or only_shows or wants_preparing(settings)):
        note_ignored([*ignored, *only(settings, ["audio_dir", "tensor_output", *PREPARE_FLAGS, *DESCRIBE_FLAGS])])
        return training_line(command, settings)

    songs = {"audio_dir": song_folder(settings)} | only(settings, [*PREPARE_FLAGS, *DESCRIBE_FLAGS, "dry_run"])
    switched_off = [name for name, value in songs.items() if value is False and name not in ("hints", "trigger")]
    tensors = settings.get("tensor_output") or settings.get("tensor_dir")
    if not tensors and command == "preprocess":
        tensors = settings.get("output_dir")
    words = as_flags(without(songs, switched_off) | ({"tensor_dir": tensors} if tensors else {}))
    if only_prepare:
        used = [*SHARED_WITH_PREPARE, "tensor_dir", "output_dir"]
        note_ignored([*ignored, *(name for name in settings if name in OPTIONS and name not in used)])
        return [*words, *as_flags(only(settings, SHARED_WITH_PREPARE)), "--preprocess-only"]
    if settings.get("tensor_dir", tensors) != tensors:
        raise InputError(
            "--tensor-output and --dataset-dir differ, so the new tensors would not be trained on; give one"
        )
    note_ignored(ignored)
    return [*words, *training_line(command, without(settings, ["tensor_dir"]))]


def rewrite(arguments: list[str]) -> list[str]:
    """Return the line of ours that does what this one does there. Raise if it asks for what this trainer lacks."""
    words = [word for word in arguments if word not in BEFORE_THE_COMMAND]
    command = words.pop(0) if words and not words[0].startswith("-") else None
    if command in COUNTERPARTS:
        raise InputError(f"`{command}` is another trainer's command; {COUNTERPARTS[command]}")
    if command == "preprocess" and words and not words[0].startswith("-"):
        words.insert(0, "--audio-dir")

    namespace, left_over = their_parser().parse_known_args(words)
    flags = {name: flag_value(value) for name, value in vars(namespace).items()}
    preset_path = Path(os.path.expanduser(flags.get("config", "")))
    preset = {}
    # A run's own file stays behind --config, where it also means that run's folder.
    if "config" in flags and preset_path.name != CONFIG_FILE:
        preset = read_config_file(preset_path)
        del flags["config"]

    is_theirs = bool(command or only(preset, LABELS))
    preset = preset_settings(preset_path, preset)
    settings = with_window_in_seconds(override_with_flags(preset, flags))
    for name, values in RENAMED_VALUES.items():
        if text_of(settings.get(name)) in values:
            settings[name] = values[text_of(settings[name])]
    if is_theirs and (text_of(settings.get("optimizer_type")), text_of(settings.get("lr"))) == ("prodigy", "0.0001"):
        del settings["lr"]  # with Prodigy, both trainers read their default rate as 1
    settings = without(settings, inactive(settings))
    ignored = meaningless(settings, is_theirs)

    known = [*OPTIONS, *THEIR_NAMES]
    problems = unknown_flags(left_over, [*known, "config"])
    problems += [f"{preset_path}: {unknown_name(key, 'setting', known)}" for key in preset if key not in known]
    problems += lacked(settings)
    settings = without(settings, ignored)
    if problems:
        raise InputError("\n".join(problems))
    from_preset = [name for name in preset if name in OPTIONS and name not in flags]
    file_settings(preset_path, only(settings, from_preset))  # so that a wrong value names its file
    return our_line(command, settings, ignored)
