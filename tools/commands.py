"""Runs a command line: one of the commands here, training, or what another trainer's line means."""

import contextlib
import importlib

from ..acestep_lora import run_config
from ..runtime import InputError, Signals, warn
from ..settings import TrainConfig, parse_flags
from . import album
from .arguments import unknown_name
from .switching import BEFORE_THE_COMMAND, COUNTERPARTS, THEIR_COMMANDS, rewrite

# Each command, and its module here. That is imported only when it runs.
COMMANDS = {
    "demo": "demo",
    "describe": "describe.drafts",
    "prepare": "songs.prepare",
    "sample": "sound.sample",
    "compare": "sound.compare",
    "score": "adapters.score",
    "inspect": "inspect",
    "convert": "adapters.convert",
    "merge": "adapters.merge",
    "mix": "adapters.mix",
    "report": "report.page",
}


def run_tool(name: str, arguments: list[str]) -> int:
    if name not in COMMANDS:
        raise InputError(f"{unknown_name(name, 'command', COMMANDS)}; see --help. To train, use --tensor-dir DIR")
    return importlib.import_module(f".{COMMANDS[name]}", __package__).main(arguments)


def gives(arguments: list[str], *flags: str) -> int:
    """Return how often the line has any of these flags."""
    return sum(word.partition("=")[0] in flags for word in arguments)


def parse_our_line(arguments: list[str]) -> album.Album | TrainConfig:
    return album.parse(arguments) if gives(arguments, "--audio-dir") else parse_flags(arguments)


def parse_line(arguments: list[str]) -> album.Album | TrainConfig:
    """Parse a line that trains. One that is not ours may be another trainer's, and that reading names any mistake."""
    if gives(arguments, "--tensor-dir", "--dataset-dir", "-d") > 1:
        warn("only the last --tensor-dir is used; put all songs in one folder")
    with contextlib.suppress(InputError):
        return parse_our_line(arguments)
    return parse_our_line(rewrite(arguments))


def run_line(arguments: list[str], signals: Signals) -> int:
    first = next((word for word in arguments if word not in BEFORE_THE_COMMAND), "-")
    wants_help = gives(arguments, "-h", "--help")
    if first == "preprocess" and wants_help:
        return run_tool("prepare", ["--help"])
    if not first.startswith("-") and first not in [*THEIR_COMMANDS, *COUNTERPARTS]:
        return run_tool(first, arguments[arguments.index(first) + 1 :])
    if wants_help:
        parser = album.album_parser()
        parser.epilog = f"Other commands: {', '.join(COMMANDS)}. Each has its own --help."
        parser.print_help()
        parser.exit()
    line = parse_line(arguments)
    return album.run(line, signals) if isinstance(line, album.Album) else run_config(line, signals)
