"""What the commands' parsers share."""

import argparse
import codecs
import difflib
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from ..runtime import InputError, format_command, inline, short_path
from ..settings import OPTIONS, Parser, flag, parse_number

WIDTH = 100  # columns, of what a command prints by default
Flags = Parser | argparse._ArgumentGroup  # whatever flags can be added to


def command_parser(name: str, description: str | None) -> Parser:
    return Parser(prog=f"acestep-lora {name}", description=description, allow_abbrev=False)


def number(kind: type, **limits: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            return parse_number(text, kind, f"cannot be {text!r}", **limits)
        except InputError as error:  # argparse would replace the message of a ValueError
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


def add_model_flags(parser: Parser, default: str | None) -> None:
    meaning = OPTIONS["model"].metadata["help"]
    parser.add_argument(
        "--model",
        "--model-variant",
        default=default,
        help=f"{meaning} (default: {default or 'the adapter records it'})",
    )
    parser.add_argument("--checkpoint-dir", help=OPTIONS["checkpoint_dir"].metadata["help"])


def add_device_flag(parser: Parser) -> None:
    parser.add_argument("--device", default="auto", help=OPTIONS["device"].metadata["help"])


def code_page(name: str) -> str:
    try:
        "".encode(codecs.lookup(name).name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name} is no known encoding; write it like cp1251") from None
    return name


def add_encoding_flag(parser: Flags) -> None:
    parser.add_argument("--encoding", type=code_page, help="the code page of text files that are not Unicode")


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


def command_line(arguments: list[str], processes: int = 1) -> str:
    """Return a command of ours that works when pasted here. It starts the program as the user did, if that is known."""
    started = Path(sys.argv[0])
    if started.stem == "acestep-lora" and processes == 1:
        return format_command([program_name(started), *arguments])
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", str(processes)] if processes > 1 else []
    script = short_path(Path(__file__).parents[1] / "acestep_lora.py")
    return format_command([program_name(Path(sys.executable)), *torchrun, script, *arguments])


def program_name(program: Path) -> str:
    """Return the shortest word that starts this program: its name if that is on the PATH, and else its path."""
    name = program.name.removesuffix(".exe")
    on_path = shutil.which(name)
    if on_path and Path(on_path).parent == program.absolute().parent:
        return name
    path = short_path(program)
    return path if os.path.dirname(path) else os.path.join(".", path)
