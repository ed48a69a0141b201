"""Runs a command line: one of the commands here, training, or what another trainer's line means."""

import importlib

from ..acestep_lora import run_training
from ..runtime import InputError, Signals
from .arguments import unknown_name
from .switching import command_lines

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
OVERVIEW = f"Other commands: {', '.join(COMMANDS)}. Each has its own --help."


def run_tool(name: str, arguments: list[str]) -> int:
    if name not in COMMANDS:
        raise InputError(f"{unknown_name(name, 'command', COMMANDS)}; see --help. To train, use --tensor-dir DIR")
    return importlib.import_module(f".{COMMANDS[name]}", __package__).main(arguments)


def run_line(arguments: list[str], signals: Signals) -> int:
    lines = command_lines(arguments, OVERVIEW)
    if len(lines) > 1:
        from .album import run_stages

        return run_stages(lines, arguments, signals)
    (line,) = lines
    names_a_command = line and not line[0].startswith("-")
    return run_tool(line[0], line[1:]) if names_a_command else run_training(line, signals)
