"""The command line: choosing the command, signals, and exit statuses."""

import contextlib
import importlib
import os
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .checkpoint import CONFIG_FILE
from .flags import parse_flags
from .messages import InputError, RunError, say, suggestion, write_line
from .run import Event
from .start import has_tools

COMMANDS = ("demo", "prepare", "sample", "inspect", "convert", "merge", "report")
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
        return importlib.import_module(f".tools.{name}", __package__).main(arguments[1:])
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
