"""The command line and config files, turned into a TrainConfig."""

import argparse
import dataclasses
import tomllib
import typing
from pathlib import Path
from typing import Any, Literal, NoReturn

from .files import read_json, read_text
from .messages import InputError, say, suggestion
from .options import OPTIONS, TrainConfig, checked, flag, kind_of

ALIASES = {
    "dataset_dir": "tensor_dir",
    "model_variant": "model",
    "learning_rate": "lr",
    "sample_every_n_epochs": "sample_every",
}
# Options of the official trainer and of Side-Step that change nothing in the result.
NO_MEANING = ["num_workers", "pin_memory", "prefetch_factor", "persistent_workers", "offload_encoder", "plain", "yes"]
NO_MEANING += ["log_dir", "log_heavy_every", "run_name", "base_model", "ignore_fisher_map", "save_best"]
NO_MEANING += ["lokr_use_tucker", "lokr_bypass_mode"]
# Those that would change it, each with the values that mean what we do anyway.
LACKED = {
    "scheduler_type": ["cosine"],
    "bias": ["none"],
    "shift": ["3", "3.0"],
    "num_inference_steps": ["8"],
    "loss_weighting": ["none"],
    "loss_fn": ["mse"],
    "dataset_repeats": ["1"],
    "num_devices": ["1"],
    "strategy": ["auto"],
    **{name: ["false"] for name in ("lokr_use_scalar", "lokr_rs_lora", "preprocess")},
    **{name: [] for name in ("snr_gamma", "self_target_modules", "cross_target_modules", "max_latent_length")},
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


def training_parser(epilog: str) -> Parser:
    parser = Parser(
        prog="acestep-lora",
        usage="%(prog)s --tensor-dir DIR [flags]\n       %(prog)s COMMAND [--help]",
        description="Train a LoRA or LoKr adapter for ACE-Step 1.5.",
        epilog=epilog,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="TOML or JSON of these names with underscores; flags win")
    for name, field in OPTIONS.items():
        kind, _ = kind_of(name)
        how: dict[str, Any] = {"metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif typing.get_origin(kind) is tuple:
            how = {"nargs": "+", "metavar": "NAME"}
        elif typing.get_origin(kind) is Literal:
            how = {"metavar": "|".join(typing.get_args(kind))}
        default = " ".join(field.default) if isinstance(field.default, tuple) else field.default
        silent = kind is bool or default in (None, dataclasses.MISSING)
        spellings = [flag(name), *(flag(alias) for alias, meant in ALIASES.items() if meant == name)]
        parser.add_argument(
            *spellings, help=field.metadata["help"] + ("" if silent else f" (default: {default})"), **how
        )
    for name in [*NO_MEANING, *LACKED]:
        parser.add_argument(flag(name), nargs="*", help=argparse.SUPPRESS)
        parser.add_argument(flag(f"no_{name}"), dest=name, action="store_false", help=argparse.SUPPRESS)
    parser.add_argument("-r", dest="rank", help=argparse.SUPPRESS)
    parser.add_argument("-y", dest="yes", action="store_true", help=argparse.SUPPRESS)
    return parser


def our_settings(given: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in given.items():
        name = key.strip().lower().replace("-", "_")
        name = ALIASES.get(name, name)
        if name in settings:
            raise InputError(f"{name} is set twice, once as {key}; keep one")
        if name in OPTIONS:
            settings[name] = checked(name, value)
        elif name in LACKED:
            text = (" ".join(map(str, value)) if isinstance(value, list) else str(value)).lower()
            if text not in LACKED[name]:
                raise InputError(
                    f"{flag(name)} {text} would change the result, and this trainer lacks it; leave it out"
                )
            say(f"Note: {flag(name)} {text} is what this trainer always does")
        elif name in NO_MEANING:
            say(f"Note: {flag(name)} has no meaning here and is ignored")
        else:
            raise InputError(f"{key} is not a setting; {suggestion(name, OPTIONS)}")
    return settings


def read_config_file(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
        given = read_json(path, "correct it") if is_json else tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML ({error}); put text in quotes, Windows paths in single ones"
        ) from None
    try:
        settings = our_settings(given)
        # In double quotes, "D:\tensors\new" parses well, with a tab and a line break in it.
        if mangled := [name for name, value in settings.items() if isinstance(value, str) and min(value) < " "]:
            raise InputError(f"{mangled[0]} has a backslash that was read as an escape; write the path with /")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return settings


def parse_flags(arguments: list[str], epilog: str = "") -> TrainConfig:
    namespace, unknown = training_parser(epilog).parse_known_args(arguments)
    if unknown:
        word = unknown[0].partition("=")[0]
        raise InputError(f"{word} is not a flag; {suggestion(word, map(flag, [*OPTIONS, 'config']))}")
    given = vars(namespace)
    settings = read_config_file(Path(given.pop("config")).expanduser()) if "config" in given else {}
    settings |= our_settings(given)
    if "tensor_dir" not in settings:
        raise InputError("--tensor-dir is required; see --help, or run `demo` to try the trainer")
    return TrainConfig(**settings)
