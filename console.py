"""What the user is told: two kinds of error, lines that are safe on any console, and a run's progress."""

import contextlib
import difflib
import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TextIO

from tqdm import tqdm

from .decoder import FRAMES_PER_SECOND

CAPTIONS_SHOWN = 5
# Captions and file names could otherwise move the cursor or recolour the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
LINE_BREAKS = re.compile(r"[\n\u2028\u2029]")
Event = dict[str, Any]
Listener = Callable[[Event], object]


class InputError(ValueError):
    """Wrong usage or input, found before any training. The command exits with 2."""


class RunError(RuntimeError):
    """A run that started and could not go on. The command exits with 1."""


class Launch(NamedTuple):
    """This process among those that torchrun started. Only the first one speaks."""

    rank: int = 0
    processes: int = 1
    local_rank: int = 0
    local_processes: int = 1


def launch() -> Launch:
    processes = int(os.environ.get("WORLD_SIZE", 1))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if processes == 1 or "RANK" not in os.environ:
        return Launch(local_rank=local_rank)
    return Launch(int(os.environ["RANK"]), processes, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def escaped(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def inline(name: object) -> str:
    """A file's name may hold a line break, which would pass for a line of ours."""
    return LINE_BREAKS.sub(escaped, str(name))


def write_line(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    text = CONTROL_CHARACTERS.sub(escaped, text)
    # Ctrl-C also ends a `| tee`, and the broken pipe must not cost the save that follows.
    with contextlib.suppress(OSError):
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()


def say(text: str) -> None:
    if launch().rank == 0:
        write_line(text, sys.stdout)


def warn(text: str) -> None:
    if launch().rank == 0:
        write_line(f"warning: {text}", sys.stderr)


def progress_bar(items: Iterable | None, description: str, **options: object) -> tqdm:
    shown = launch().rank == 0 and sys.stderr.isatty()
    return tqdm(items, desc=description, disable=not shown, leave=False, dynamic_ncols=True, **options)  # type: ignore


def suggestion(word: str, choices: Iterable[str]) -> str:
    return f"the nearest valid one is {difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]}"


def listing(names: Iterable[str], limit: int = 6) -> str:
    names = [inline(name) for name in names]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def size_text(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.1f} MiB"


class Console:
    """The listener that shows a run: a bar on a terminal, and plain lines in a log."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.seconds = 0.0
        self.steps = 0

    def __call__(self, event: Event) -> None:
        kind = event["event"]
        if kind == "start":
            self.start = event
            self.introduce(event)
            self.bar = progress_bar(None, "Training", total=event["total_steps"], initial=event["step"], unit="step")
        elif kind == "step":
            self.show_step(event)
        elif kind == "epoch" and self.bar.disable and event["loss"] is not None:
            say(f"epoch {event['epoch']}: mean loss {event['loss']:.4f}")
        elif kind == "validation":
            losses = f"{event['val_loss']:.4f}, against the base model's {event['base_val_loss']:.4f}"
            say(f"step {event['step']}: held-out loss {losses}")
        elif kind == "save" and event["kind"] == "checkpoint":
            say(f"Saved {event['path']}")
        elif kind == "end":
            self.bar.close()
            self.conclude(event)

    def introduce(self, start: Event) -> None:
        settings = self.settings
        name = {"lora": "rank-{rank} LoRA", "dora": "rank-{rank} DoRA", "lokr": "LoKr"}[settings["adapter_type"]]
        kind = name.format(rank=settings["rank"])
        songs = [song for song in start["songs"] if not song["held_out"]]
        minutes = sum(song["frames"] for song in songs) / FRAMES_PER_SECOND / 60
        say(
            f"Training a {kind} ({start['parameters']:,} trainable parameters in {start['adapted_layers']} layers) "
            f"for {start['base_model']['name'] or 'the given decoder'} on {len(songs)} songs ({minutes:.1f} min)"
        )
        for song in songs[:CAPTIONS_SHOWN]:
            say(f"  {song['title']}: {song['caption'] or '(no caption stored)'}")
        if len(songs) > CAPTIONS_SHOWN:
            say(f"  and {len(songs) - CAPTIONS_SHOWN} more; the `inspect` command shows every caption")
        epochs = round(start["total_steps"] / start["updates_an_epoch"], 1)
        say(
            f"{start['total_steps']} updates of up to {start['songs_an_update']} songs, in {epochs:g} epochs "
            "(the official advice is about 800 epochs for 10 to 20 songs)"
        )
        times = f"{settings['timestep_mode']} times"
        hints = f", hints in {settings['hint_ratio']:.0%} of the passes" if settings["hint_ratio"] else ""
        say(f"Peak rate {settings['lr']:g}, {times}, condition dropout {settings['cfg_ratio']:g}{hints}")
        if held_out := [song["title"] for song in start["songs"] if song["held_out"]]:
            say(f"Held out: {listing(held_out)}; validating every {settings['val_every']} updates and after the last")

    def show_step(self, event: Event) -> None:
        step = event["step"]
        total = self.start["total_steps"]
        self.seconds += event["seconds"]
        self.steps += 1
        figures = f"loss {event['loss']:.4f}, lr {event['lr']:.2e}"
        self.bar.set_postfix_str(f"epoch {event['epoch']}, {figures}", refresh=False)
        self.bar.update()
        if self.bar.disable and (step % self.settings["log_every"] == 0 or step in (1, total)):
            pace = self.seconds / self.steps
            left = self.bar.format_interval(pace * (total - step))
            say(f"step {step}/{total}: {figures}, {pace:.2f} s/step, {left} left")

    def conclude(self, end: Event) -> None:
        if end["skipped"]:
            say(f"{end['skipped']} updates were skipped because they were not finite")
        if end["outcome"] == "stopped":
            say(f"Stopped after step {end['step']}")
        if end["outcome"] == "stopped_early":
            say(f"Ended early: no new best in {self.settings['early_stop_patience']} validations")
        if end["outcome"] in ("finished", "stopped_early"):
            if end["best_step"]:  # which of the two to load is for the report's verdict to say
                say(f"Done after {end['step']} updates. The last step is in {end['path']}")
                say(f"best/ beside it holds step {end['best_step']}, chosen by the held-out loss")
            else:
                say(f"Done after {end['step']} updates. Load this folder: {end['path']}")
