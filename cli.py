"""The command line: flags and config files, signals, the commands and their exit statuses."""

import argparse
import contextlib
import dataclasses
import difflib
import importlib
import importlib.util
import json
import os
import posixpath
import pprint
import re
import shlex
import signal
import sys
import threading
import time
import tomllib
import typing
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from .console import InputError, RunError, inline, launch, listing, say, warn, write_line
from .files import read_json, read_text
from .options import OPTIONS, TrainConfig, checked, flag, kind_of
from .run_folder import CONFIG_FILE, INFO_FILE

Settings = dict[str, Any]

ALIASES = {
    "dataset_dir": "tensor_dir",
    "model_variant": "model",
    "learning_rate": "lr",
    "sample_every_n_epochs": "sample_every",
    "blocks_to_swap": "offload_layers",
}
# Other trainers' options that change nothing here, some only with one value. tools/switching.py translates the rest.
HARMLESS = [
    "num_workers", "pin_memory", "prefetch_factor", "persistent_workers", "offload_encoder", "plain", "yes", "log_dir",
    "log_heavy_every", "run_name", "base_model", "ignore_fisher_map", "save_best", "lokr_use_tucker",
    "lokr_bypass_mode", "bias=none", "num_inference_steps=8", "loss_fn=mse", "num_devices=1", "strategy=auto",
    "lokr_use_scalar=false", "lokr_rs_lora=false", "preprocess=false",
]  # fmt: skip


# Flags and config files


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


def add_option(parser: Parser, name: str) -> None:
    """Values stay text here. `checked` converts them, as it does those of a config file."""
    spellings = [flag(name), *(flag(alias) for alias, meant in ALIASES.items() if meant == name)]
    kind, _ = kind_of(name)
    meaning = OPTIONS[name].metadata["help"]
    default: Any = OPTIONS[name].default
    if kind is bool:
        parser.add_argument(*spellings, help=meaning, action=argparse.BooleanOptionalAction)
    elif typing.get_origin(kind) is tuple:
        parser.add_argument(*spellings, help=f"{meaning} (default: {' '.join(default)})", nargs="+", metavar="NAME")
    else:
        if default not in (None, dataclasses.MISSING):
            meaning += f" (default: {default})"
        placeholder = {int: "N", float: "X", str: "TEXT"}.get(kind) or "|".join(typing.get_args(kind))
        parser.add_argument(*spellings, help=meaning, metavar=placeholder)


def training_parser() -> Parser:
    parser = Parser(
        prog="acestep-lora",
        usage="%(prog)s --tensor-dir DIR [flags]\n       %(prog)s COMMAND [--help]",
        description="Train a LoRA, DoRA or LoKr adapter for ACE-Step 1.5.",
        epilog=import_tool("commands", "--help").OVERVIEW if has_tools() else None,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="TOML or JSON of these names with underscores; flags win")
    for name in OPTIONS:
        add_option(parser, name)
    for name in [entry.partition("=")[0] for entry in HARMLESS]:
        parser.add_argument(flag(name), nargs="*", help=argparse.SUPPRESS)
        parser.add_argument(flag(f"no_{name}"), dest=name, action="store_false", help=argparse.SUPPRESS)
    parser.add_argument("-r", dest="rank", help=argparse.SUPPRESS)
    parser.add_argument("-y", dest="yes", action="store_true", help=argparse.SUPPRESS)
    return parser


def unknown_name(word: str, kind: str, choices: Iterable[str]) -> str:
    """Suggests a choice only if the word looks like a typo of it, since a far one would mislead."""
    by_spelling = {flag(choice.lstrip("-")): choice for choice in choices}
    close = difflib.get_close_matches(flag(word.lstrip("-").lower()), by_spelling, n=1, cutoff=0.82)
    hint = f" (the nearest valid one is {by_spelling[close[0]]})" if close else ""
    return f"{inline(word)} is not a {kind}{hint}"


def unknown_flags(words: list[str], names: Iterable[str]) -> list[str]:
    """A message for each flag among the words that argparse left over. The other words are mostly their values."""
    choices = [flag(name) for name in names]
    wrong = [word.partition("=")[0] for word in words if word.startswith("--")]
    return [unknown_name(word, "flag", choices) for word in wrong or words[:1]]


def our_settings(given: Settings) -> Settings:
    """The checked values under the names of TrainConfig."""
    settings: Settings = {}
    problems = []
    for key, value in given.items():
        spelling = key.strip().lower().replace("-", "_")
        name = ALIASES.get(spelling, spelling)
        words = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        if name in settings:
            problems.append(f"{name} is set twice, once as {inline(key)}; keep one")
        elif name in OPTIONS:
            settings[name] = checked(name, value)
        elif name in HARMLESS or f"{name}={words.lower()}" in HARMLESS:
            say(f"Note: {flag(name)} has no meaning here and is ignored")
        else:
            problems.append(unknown_name(key, "setting", OPTIONS))
    if problems:
        raise InputError("\n".join(problems))
    return settings


def read_config_file(path: Path) -> Settings:
    """The keys and values as they were written."""
    text = read_text(path)
    form = "JSON" if path.suffix.lower() == ".json" or text.lstrip().startswith("{") else "TOML"
    try:
        content = {**json.loads(text)} if form == "JSON" else tomllib.loads(text)  # ** refuses a list
        pprint.saferepr(content)  # messages quote values, so those too deep or too long to print must fail here
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not valid {form} ({error}); put text in quotes, and write paths with /") from None
    return content


def file_settings(path: Path, given: Settings) -> Settings:
    try:
        settings = our_settings(given)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    for name, value in settings.items():
        # In double quotes, "D:\tensors\new" parses well, with a tab and a line break in it.
        if isinstance(value, str) and any(character < " " for character in value):
            raise InputError(f"{path}: {name} has a backslash that was read as an escape; write the path with /")
    return settings


def parse_flags(arguments: list[str]) -> TrainConfig:
    namespace, left_over = training_parser().parse_known_args(arguments)
    if left_over:
        raise InputError("; ".join([*unknown_flags(left_over, [*OPTIONS, "config"]), "see --help"]))
    folder_flags = [word for word in arguments if word.partition("=")[0] in ("--tensor-dir", "--dataset-dir")]
    if len(folder_flags) > 1:
        warn(f"only the last --tensor-dir is used, {inline(namespace.tensor_dir)}; put all songs in one folder")
    given = vars(namespace)
    config_file = given.pop("config", None)
    settings = our_settings(given)
    if config_file is not None:
        path = Path(config_file).expanduser()
        stored = file_settings(path, read_config_file(path))
        if path.name == CONFIG_FILE:
            stored = settings_of_run(path.absolute().parent, stored, settings)
        if settings.get("val_split") == 0:
            stored = without(stored, ["val_every", "early_stop_patience"])
        settings = stored | settings
    if "tensor_dir" not in settings:
        raise InputError("--tensor-dir is required; see --help, or run `demo` to try the trainer")
    return TrainConfig(**settings)


# A run's own config file. It holds absolute paths, and also the values that the run worked out itself.

INPUT_PATHS = ["tensor_dir", "preserve_dir", "checkpoint_dir", "model", "init_from", "sample_prompts"]


def without(settings: Settings, names: list[str]) -> Settings:
    return {name: value for name, value in settings.items() if name not in names}


def settings_of_run(folder: Path, stored: Settings, flags: Settings) -> Settings:
    """What still holds of the stored settings, now that the run may have moved and flags may change it."""
    info = {}
    if (folder / INFO_FILE).is_file():
        info = read_json(folder / INFO_FILE, f"delete it, and name {folder} with --output-dir")
        stored = stored | moved_paths(folder, stored, flags)
    if isinstance(info.get("derived"), dict):
        # A value that differs from the recorded one was typed into the file afterwards, and stays.
        return without(stored, [name for name, value in info["derived"].items() if stored.get(name) == value])
    if not has_tools():
        return stored
    return without(stored, import_tool("first_release", "a stored run").outdated_defaults(stored, flags))


def moved_paths(folder: Path, stored: Settings, flags: Settings) -> Settings:
    """The run is where its file lies. An input that is gone may have moved along with it."""
    moved = {"output_dir": str(folder)}
    old_folder = stored.get("output_dir", str(folder))
    if "output_dir" not in flags and os.path.realpath(old_folder) != os.path.realpath(folder):
        say(f"Note: the run was in {inline(old_folder)}; using {inline(folder)}, where its {CONFIG_FILE} lies")
    for name in INPUT_PATHS:
        if name in flags or not stored.get(name) or os.path.exists(stored[name]):
            continue
        # The run may come from Windows.
        old_path = stored[name].replace("\\", "/")
        if name == "model" and "/" not in old_path:
            continue  # a variant's name
        from_run = posixpath.relpath(old_path, old_folder.replace("\\", "/"))
        new_path = os.path.normpath(folder / from_run)
        if os.path.exists(new_path):
            say(inline(f"Note: {stored[name]} is gone; using {flag(name)} {new_path}, which moved with the run"))
            moved[name] = new_path
    return moved


# Stopping and resuming

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
ECHO_SECONDS = 2


class Signals:
    """During training the first signal asks for a stop. Before it there is nothing to save, and it ends the command."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self.training = False
        self.status = 128 + signal.SIGTERM
        self.asked_at = 0.0

    def __call__(self, event: dict[str, Any]) -> None:
        self.training = True

    def is_echo(self, number: int) -> bool:
        """One request can arrive twice: from a closing terminal, or from a scheduler and then from torchrun."""
        if signal.Signals(number).name == "SIGHUP":
            return True
        return launch().processes > 1 and time.monotonic() < self.asked_at + ECHO_SECONDS

    def handle(self, number: int, frame: object) -> None:
        if self.stop.is_set():
            if not self.is_echo(number):
                os._exit(128 + number)
            return
        self.status = 128 + number
        self.asked_at = time.monotonic()
        self.stop.set()
        # Under torchrun only the first process hears events, and no process may leave the others waiting.
        if launch().processes == 1 and not self.training:
            raise SystemExit(self.status)
        # The signal may have interrupted a print(), which cannot be entered twice.
        with contextlib.suppress(OSError):
            os.write(2, b"\nFinishing this step and saving. A second signal exits at once.\n")

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for number in STOP_SIGNALS:
                if number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN:
                    continue  # nohup asks that the run outlive its terminal
                previous = signal.signal(number, self.handle)
                stack.callback(signal.signal, number, previous)
            yield


def shell_lines(words: list[str]) -> str:
    """The command as it must be typed. On Windows, one that needs quotes is given for PowerShell."""
    if sys.platform != "win32":
        return shlex.join(words)
    if all(re.fullmatch(r"[\w.:\\/-]+", word) for word in words):
        return " ".join(words)
    # PowerShell takes curly quotes for straight ones.
    quoted = ["'" + re.sub("(['\u2018-\u201b])", r"\1\1", word) + "'" for word in words]
    return f"In PowerShell:\n& {' '.join(quoted)}"


def resume_advice(output_dir: str) -> str:
    here = launch()
    advice = "To resume, run:"
    words = [sys.executable]
    if here.processes > 1:
        words += ["-m", "torch.distributed.run", "--nproc-per-node", str(here.local_processes)]
    if here.processes > here.local_processes:
        machines = os.environ.get("GROUP_WORLD_SIZE", here.processes // here.local_processes)
        words += ["--nnodes", str(machines), "--node-rank", "EACH_MACHINES_RANK"]
        words += ["--master-addr", os.environ["MASTER_ADDR"], "--master-port", os.environ["MASTER_PORT"]]
        advice = (
            f"Each machine needs {CONFIG_FILE} at the path below, or its first flags with --resume-from latest.\n"
            "To resume, run this on each, with its own rank and number of processes:"
        )
    script = Path(__file__).absolute().with_name("acestep_lora.py")
    config_file = Path(output_dir).expanduser().absolute() / CONFIG_FILE
    words += [str(script), "--config", str(config_file), "--resume-from", "latest"]
    return f"{advice}\n{shell_lines(words)}"


# What some settings and commands need beside the flat modules


def require_extra(extra: str, packages: list[str], needed_for: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise InputError(
            f'{needed_for} needs {listing(missing)}; in the project\'s folder, run: pip install ".[{extra}]"'
        )


def has_tools() -> bool:
    return (Path(__file__).with_name("tools") / "listeners.py").is_file()


def import_tool(name: str, needed_for: str) -> ModuleType:
    if not has_tools():
        raise InputError(f"{needed_for} needs the project's tools/ folder; copy it beside {__file__}")
    return importlib.import_module(f".tools.{name}", __package__)


def check_extras(config: TrainConfig) -> None:
    if config.optimizer_type == "adamw8bit":
        require_extra("8bit", ["bitsandbytes"], "--optimizer-type adamw8bit")
    if config.tensorboard or config.sample_every or config.sample_prompts:
        import_tool("listeners", "--tensorboard" if config.tensorboard else "making previews").check_extras(config)


# Commands


def run_training(arguments: list[str], train: Callable[..., Any], signals: Signals) -> int:
    config = parse_flags(arguments)
    result = train(config, listeners=[signals], stop=signals.stop)
    if result.finished:
        return 0
    say(resume_advice(config.output_dir))
    return signals.status


def run_command(arguments: list[str], train: Callable[..., Any]) -> int:
    """Returns the exit status: 0 done, 1 a failed run, 2 wrong input, or 128 plus the signal that stopped the run."""
    signals = Signals()
    try:
        with signals.installed():
            if has_tools() or (arguments and not arguments[0].startswith("-")):
                commands = import_tool("commands", "a command other than training")
                return commands.run_line(arguments, lambda flags: run_training(flags, train, signals))
            return run_training(arguments, train, signals)
    except (InputError, RunError, OSError) as error:
        notes = getattr(error, "__notes__", [])
        write_line("\n".join([f"error: {error}", *notes]), sys.stderr)
        return 2 if isinstance(error, InputError) else 1
