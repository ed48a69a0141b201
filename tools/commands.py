"""Runs a command line: one of the commands here, training, or what another trainer's line means."""

import contextlib
import importlib
import os

from ..acestep_lora import run_config
from ..runtime import InputError, Signals, say, warn
from ..settings import TrainConfig, parse_flags
from . import album
from .arguments import command_line, unknown_name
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

USUAL_FLAGS = ["--trigger", "mystyle", "--caption", "indie folk, warm vocals", "--describe", "--output-dir", "my_style"]
SHORT_HELP = """\
Trains an adapter for ACE-Step 1.5 on a folder of songs:

acestep-lora --audio-dir songs --trigger mystyle --caption "indie folk, warm vocals" --describe --output-dir my_style

  --audio-dir DIR       the songs. Run the same line again to go on after a stop
  --trigger WORD        the word that will call up your style
  --caption TEXT        how the songs sound, for those without a caption of their own
  --describe            draft the lyrics, tempo and key that the songs lack
  --instrumental        nothing is sung in the songs that have no lyrics
  --output-dir DIR      the run's folder. The adapter will be in its export/
  --dry-run             only show what would be learned
  --epochs N            train this long, and do not end once it has learned
  --model NAME          turbo (the default), base, sft, xl-turbo, or a folder
  --checkpoint-dir DIR  the models of your official install, to spare the download
  --tensor-dir DIR      in place of --audio-dir: train on prepared tensors

Other commands: {commands}.
--help shows every flag, also after a command."""


def usual_line(folder: str) -> str:
    return f"To train on a folder of songs, run:\n{command_line(['--audio-dir', folder, *USUAL_FLAGS])}"


def run_tool(name: str, arguments: list[str]) -> int:
    if name not in COMMANDS:
        folder = name if os.path.isdir(name) else "songs"
        raise InputError(f"{unknown_name(name, 'command', COMMANDS)}; see -h. {usual_line(folder)}")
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
    ours = rewrite(arguments)
    if not gives(ours, "--audio-dir", "--tensor-dir", "--config"):
        raise InputError(f"--audio-dir or --tensor-dir is required; see -h. {usual_line('songs')}")
    return parse_our_line(ours)


def run_line(arguments: list[str], signals: Signals) -> int:
    first = next((word for word in arguments if word not in BEFORE_THE_COMMAND), "-")
    wants_help = gives(arguments, "-h", "--help")
    if first == "preprocess" and wants_help:
        return run_tool("prepare", ["--help"])
    if not first.startswith("-") and first not in [*THEIR_COMMANDS, *COUNTERPARTS]:
        return run_tool(first, arguments[arguments.index(first) + 1 :])
    if wants_help and not gives(arguments, "--help"):
        say(SHORT_HELP.format(commands=", ".join(COMMANDS)))
        raise SystemExit(0)
    if wants_help:
        parser = album.album_parser()
        parser.epilog = f"Other commands: {', '.join(COMMANDS)}. Each has its own --help."
        parser.print_help()
        parser.exit()
    line = parse_line(arguments)
    return album.run(line, signals) if isinstance(line, album.Album) else run_config(line, signals)
