"""The command line and config files, turned into a TrainConfig."""

import argparse
import contextlib
import dataclasses
import importlib
import os
import re
import shlex
import signal
import sys
import threading
import time
import tomllib
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NoReturn

from .console import InputError, RunError, say, suggestion, write_line
from .files import read_json, read_text
from .options import OPTIONS, TrainConfig, checked, flag, has_tools, kind_of
from .run import Event
from .run_folder import CONFIG_FILE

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
    "bias": ["none"],
    "num_inference_steps": ["8"],
    "loss_fn": ["mse"],
    "num_devices": ["1"],
    "strategy": ["auto"],
    **{name: ["false"] for name in ("lokr_use_scalar", "lokr_rs_lora", "preprocess")},
    **{name: [] for name in ("self_target_modules", "cross_target_modules", "max_latent_length")},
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


COMMANDS = {
    "demo": "demo",
    "prepare": "songs.prepare",
    "sample": "sound.sample",
    "inspect": "inspect",
    "convert": "adapters.convert",
    "merge": "adapters.merge",
    "report": "report.page",
}


ECHO_SECONDS = 2


STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class Signals:
    """During training the first signal asks for a stop. Before it there is nothing to save, and it ends the command."""

    def __init__(self) -> None:
        self.stop, self.training, self.status = threading.Event(), False, 128 + signal.SIGTERM
        self.asked = 0.0

    def listen(self, event: Event) -> None:
        self.training = True

    def handle(self, number: int, frame: object) -> None:
        alone = os.environ.get("WORLD_SIZE", "1") == "1"
        if self.stop.is_set():
            # One request can arrive twice: from a closing terminal, or from a scheduler and then from torchrun.
            if signal.Signals(number).name == "SIGHUP" or (not alone and time.monotonic() < self.asked + ECHO_SECONDS):
                return
            os._exit(128 + number)
        self.status, self.asked = 128 + number, time.monotonic()
        self.stop.set()
        # Under torchrun only the first process hears events, and no process may leave the others waiting.
        if alone and not self.training:
            raise SystemExit(self.status)
        with contextlib.suppress(OSError):  # not print(), which this handler may have interrupted
            os.write(2, b"\nFinishing this step and saving. A second signal exits at once.\n")

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for number in STOP_SIGNALS:
                if not (number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):  # as under nohup
                    stack.callback(signal.signal, number, signal.signal(number, self.handle))
            yield


def shell_line(words: list[str]) -> str:
    if os.name != "nt":
        return shlex.join(words)
    return " ".join(word if re.fullmatch(r"[\w.:\\/=-]+", word) else f'"{word}"' for word in words)


def resume_advice(output_dir: str) -> str:
    processes, here = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    launcher, advice = [sys.executable], "To resume, run:"
    if processes > 1:
        launcher += ["-m", "torch.distributed.run", "--nproc-per-node", str(here)]
    if processes > here:
        # Machines may hold unequal numbers of processes, so take torchrun's own count of them.
        machines = os.environ.get("GROUP_WORLD_SIZE", str(processes // here))
        launcher += ["--nnodes", machines, "--node-rank", "EACH_MACHINES_RANK"]
        launcher += ["--master-addr", os.environ["MASTER_ADDR"], "--master-port", os.environ["MASTER_PORT"]]
        advice = (
            f"Each machine needs {CONFIG_FILE} at the path below, or its first flags with --resume-from latest.\n"
            "To resume, run this on each, with its own rank and number of processes:"
        )
    script = Path(__file__).absolute().with_name("acestep_lora.py")
    config = Path(output_dir).expanduser().absolute() / CONFIG_FILE
    return f"{advice}\n{shell_line([*launcher, str(script), '--config', str(config), '--resume-from', 'latest'])}"


def dispatch(arguments: list[str], train: Callable[..., Any], signals: Signals) -> int:
    if arguments and not arguments[0].startswith("-"):
        name = arguments[0]
        if name not in COMMANDS:
            raise InputError(f"{name} is not a command; {suggestion(name, COMMANDS)}. To train, use --tensor-dir DIR")
        if not has_tools():
            raise InputError(f"`{name}` needs the project's tools/ folder; copy it beside {__file__}")
        return importlib.import_module(f".tools.{COMMANDS[name]}", __package__).main(arguments[1:])
    config = parse_flags(arguments, epilog=f"Other commands: {', '.join(COMMANDS)}.")
    if train(config, listeners=[signals.listen], stop=signals.stop).finished:
        return 0
    say(resume_advice(config.output_dir))
    return signals.status


def run_command(arguments: list[str], train: Callable[..., Any]) -> int:
    signals = Signals()
    try:
        with signals.installed():
            return dispatch(arguments, train, signals)
    except (InputError, RunError, OSError) as error:
        write_line("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]), sys.stderr)
        return 2 if isinstance(error, InputError) else 1
