"""The listeners that a run gets when tools/ is there. None of them may end it."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from ..cli import require_extra
from ..console import Event, InputError, Listener, launch, say, warn
from ..injection import shape_of
from ..options import TrainConfig
from .adapters.playing import loader_warnings
from .peak_memory import PeakMemory
from .report.history import History
from .report.page import write_report
from .report.verdict import advice, planning, training_loss_rose, verdict
from .sound.previews import Evaluating, Previews

REPORT_SECONDS = 30
REPORT_TIME_SHARE = 0.02  # the writing thread competes with the loop for the interpreter


def conclude(history: History) -> None:
    trigger = history.info.get("trigger")
    say(f'Put the trigger word "{trigger}" in the caption.' if trigger else "Use a caption like those of your songs.")
    has_verdict = history.validations or training_loss_rose(history)
    if not (has_verdict and planning(history) in advice(history)):
        say(planning(history))
    say("In the official app, also turn the INT8 option off, or it refuses every adapter.")
    if has_verdict:
        say(f"{verdict(history)} {advice(history)}")


class LiveReport:
    """Rewrites report.html from the run's files, in the background if no caller's listener may look for it."""

    def __init__(self, config: TrainConfig, in_background: bool) -> None:
        self.in_background = in_background
        self.folder = Path(config.output_dir)
        self.sample_every = config.sample_every
        self.writer = ThreadPoolExecutor(1, "report")
        self.writing: Future | None = None
        self.due = 0.0

    def __call__(self, event: Event) -> None:
        if event["event"] == "end":
            self.writer.shutdown()
        if not self.folder.is_dir():  # it was renamed or removed, which the run itself reports
            return
        if event["event"] == "end":
            history = self.write(event["outcome"])
            if event["outcome"] in ("finished", "stopped_early"):
                conclude(history)
            return
        has_preview = event["event"] == "epoch" and self.sample_every and event["epoch"] % self.sample_every == 0
        if has_preview or (event["event"], event["step"]) == ("step", 1):
            self.due = 0.0
        if self.writing and self.writing.done():
            written = self.writing
            self.writing = None
            written.result()
        if not self.writing and time.monotonic() >= self.due:
            self.due = time.monotonic() + REPORT_SECONDS
            if self.in_background:
                self.writing = self.writer.submit(self.write)
            else:
                self.write()

    def write(self, outcome: str = "training") -> History:
        started = time.monotonic()
        history = History.read(self.folder)
        history.outcome = outcome
        try:
            adapter = history.read_newest_adapter()
        except (InputError, OSError):  # the run may have just pruned it
            adapter = None
        write_report(history, adapter)
        seconds = time.monotonic() - started
        if seconds > REPORT_SECONDS * REPORT_TIME_SHARE:
            self.due = started + seconds / REPORT_TIME_SHARE
        return history


class TensorBoard:
    def __init__(self, config: TrainConfig) -> None:
        self.folder = Path(config.output_dir) / "tensorboard"

    def __call__(self, event: Event) -> None:
        if event["event"] == "start":
            from torch.utils.tensorboard import SummaryWriter

            # The purge hides what a killed run logged after its last checkpoint.
            self.writer = SummaryWriter(str(self.folder), purge_step=event["step"] + 1, filename_suffix=".acestep_lora")
        elif event["event"] == "end":
            self.writer.close()
        elif event["event"] in ("step", "validation"):
            for name, value in event.items():
                if isinstance(value, float):
                    self.writer.add_scalar(name, value, event["step"])


def harmless(listener: Listener, what: str) -> Listener:
    told = set()

    def listen(event: Event) -> None:
        try:
            listener(event)
        except Exception as error:  # whatever went wrong here, the run is worth more
            text = f"{what} failed, and training goes on: {error}"
            if text not in told:
                warn(text)
                told.add(text)

    return listen


def check_extras(config: TrainConfig) -> None:
    if config.tensorboard:
        require_extra("tensorboard", ["tensorboard"], "--tensorboard")
    if config.sample_every or config.sample_prompts:
        require_extra("audio", ["diffusers", "av"], "making previews")


class Tools:
    """Made before the model loads, so that previews can check their input and use the empty device."""

    def __init__(self, config: TrainConfig, device: torch.device, targets: list[str]) -> None:
        for text in loader_warnings(shape_of(config), targets):
            warn(text)
        self.config = config
        self.device = device
        self.previews = Previews(config, device) if config.sample_every and launch().rank == 0 else None

    def listeners(self, evaluating: Evaluating, in_background: bool) -> list[Listener]:
        listeners = [harmless(PeakMemory(self.device), "measuring the memory")]
        if previews := self.previews:
            listeners.append(harmless(lambda event: previews.listen(event, evaluating), "a preview"))
        if self.config.tensorboard:
            listeners.append(harmless(TensorBoard(self.config), "writing to TensorBoard"))
        listeners.append(harmless(LiveReport(self.config, in_background), "writing the report"))
        return listeners
