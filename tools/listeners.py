"""The listeners that a run gets when tools/ is there. None of them may end it."""

import time
from functools import partial
from pathlib import Path

import torch

from ..acestep_lora import Evaluating
from ..data import Dataset
from ..run_folder import Event, Listener
from ..runtime import require_extra, say, warn
from ..settings import TrainConfig
from .adapters.export import Export
from .history import History, add_to_info
from .introduction import introduce
from .peak_memory import PeakMemory
from .report.page import write_report
from .sound.previews import Previews
from .verdict import choice_by_ear, verdict

REPORT_SECONDS = 30
REPORT_TIME_SHARE = 0.02  # of the run's time, at most


def record_outcome(folder: Path, event: Event) -> None:
    """Records how the run ended, for `report` and `inspect` too, and gives a finished run's verdict."""
    if event["event"] not in ("start", "end") or not folder.is_dir():
        return
    add_to_info(folder, outcome=event.get("outcome"), problem=event.get("problem"))
    history = History.read(folder)
    if history.is_finished:
        say(f"{verdict(history)} {choice_by_ear(history)}".rstrip())


class LiveReport:
    """Rewrites report.html from the run's files."""

    def __init__(self, config: TrainConfig) -> None:
        self.folder = Path(config.output_dir)
        self.sample_every = config.sample_every
        self.due = 0.0

    def __call__(self, event: Event) -> None:
        if not self.folder.is_dir():  # it was renamed or removed, which the run itself reports
            return
        has_preview = event["event"] == "epoch" and self.sample_every and event["epoch"] % self.sample_every == 0
        is_news = has_preview or event["event"] == "end" or (event["event"], event["step"]) == ("step", 1)
        started = time.monotonic()
        if is_news or started >= self.due:
            self.due = started + REPORT_SECONDS
            write_report(History.read(self.folder))
            self.due = max(self.due, started + (time.monotonic() - started) / REPORT_TIME_SHARE)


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
            text = f"{what} failed, which costs the run nothing: {error}"
            if text not in told:
                warn(text)
                told.add(text)

    return listen


def require_extras(config: TrainConfig) -> None:
    if config.sample_every or config.sample_prompts:
        require_extra("audio", ["diffusers", "av"], "making previews")
    if config.tensorboard:
        require_extra("tensorboard", ["tensorboard"], "--tensorboard")


def listeners_for(data: Dataset, evaluating: Evaluating) -> list[Listener]:
    """Is called before the model loads, so that previews can check their input and use the empty device."""
    config = data.config
    require_extras(config)
    device = torch.device(config.device)
    listeners: list[Listener] = [
        partial(introduce, config),
        harmless(PeakMemory(device), "measuring the memory"),
    ]
    if config.sample_every:
        previews = Previews(data, device)
        listeners.append(harmless(lambda event: previews.listen(event, evaluating), "a preview"))
    if config.tensorboard:
        listeners.append(harmless(TensorBoard(config), "writing to TensorBoard"))
    return [
        *listeners,
        harmless(partial(record_outcome, Path(config.output_dir)), "the verdict"),
        harmless(Export(config, evaluating), "updating export/"),
        harmless(LiveReport(config), "writing the report"),
    ]
