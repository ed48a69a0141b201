"""What the commands' parsers share."""

import argparse
import codecs
from collections.abc import Callable
from pathlib import Path

from ..settings import OPTIONS, InputError, Parser, checked_number


def command_parser(name: str, description: str | None) -> Parser:
    return Parser(prog=f"acestep-lora {name}", description=description, allow_abbrev=False)


def user_path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def number(kind: type, **limits: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            return checked_number(text, kind, f"cannot be {text!r}", **limits)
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


def add_encoding_flag(parser: Parser) -> None:
    parser.add_argument("--encoding", type=code_page, help="the code page of text files that are not Unicode")
