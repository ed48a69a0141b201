"""The listeners that a run gets when tools/ is there. Only a failed export is an error."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from ..acestep_lora import Evaluating
from ..checkpoint import remove, write_json
from ..data import Dataset
from ..run_folder import LINE_FILE, Event, Listener
from ..runtime import process_info, require_extra, say, warn
from ..settings import TrainConfig
from .adapters.export import Export
from .adapters.exported import recommended_export
from .answer import answer_for, as_text
from .history import History, add_to_info
from .introduction import introduce
from .lines import CURRENT_LINE
from .peak_memory import PeakMemory
from .report.page import Activity, write_report
from .sound.previews import Previews

Argument = TypeVar("Argument")
REPORT_SECONDS = 30
REPORT_TIME_SHARE = 0.02  # of the run's time, at most


def record_state(folder: Path, event: Event) -> None:
    """Record how the run was started and how it ended, for the same line again and for `report` and `inspect`."""
    if event["event"] not in ("start", "end") or not folder.is_dir():
        return
    if line := CURRENT_LINE.get():
        write_json(folder / LINE_FILE, line)
    else:  # the run goes on by other means, so an earlier line may no longer be true of it
        remove(folder / LINE_FILE)
    export = recommended_export(folder)
    add_to_info(
        folder,
        outcome=event.get("outcome"),
        problem=event.get("problem"),
        processes=process_info().world_size,
        export=export.name if export else None,
    )


def tell_answer(folder: Path, event: Event) -> None:
    """Print the answer when a run ends. The command itself gives a failure's cause, and a stop's line that goes on."""
    if event["event"] != "end" or not folder.is_dir():
        return
    answer = answer_for(History.read(folder))
    if event["outcome"] == "failed":
        say("\n".join(map(str, answer.next_steps)))
        return
    if event["outcome"] == "stopped":
        answer.next_steps.pop()
    say("\n" + as_text(answer, folder))


class LiveReport:
    """Rewrites report.html from the run's files."""

    def __init__(self, config: TrainConfig) -> None:
        self.folder = Path(config.output_dir)
        self.due = 0.0
        self.first_step = 0
        self.started: float | None = None  # when the first step of this process began
        self.seconds_a_step: float | None = None

    def __call__(self, event: Event) -> None:
        is_first_step = event["event"] == "step" and self.started is None
        if event["event"] == "step":
            if self.started is None:
                self.first_step = event["step"]
                self.started = time.monotonic() - event["seconds"]
            self.seconds_a_step = (time.monotonic() - self.started) / (event["step"] - self.first_step + 1)
        if is_first_step or event["event"] == "end" or time.monotonic() >= self.due:
            self.write()

    def write(self, is_making_previews: bool = False) -> None:
        if not self.folder.is_dir():  # it was renamed or removed, which the run itself reports
            return
        started = time.monotonic()
        self.due = started + REPORT_SECONDS
        write_report(History.read(self.folder), Activity(self.seconds_a_step, is_making_previews))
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


def harmless(work: Callable[[Argument], object], what: str) -> Callable[[Argument], None]:
    told = set()

    def attempt(argument: Argument) -> None:
        try:
            work(argument)
        except Exception as error:  # whatever went wrong here, the run is worth more
            text = f"{what} failed, which costs the run nothing: {error}"
            if text not in told:
                warn(text)
                told.add(text)

    return attempt


def require_extras(config: TrainConfig) -> None:
    if config.sample_every or config.sample_prompts:
        require_extra("audio", ["diffusers", "av"], "making previews")
    if config.tensorboard:
        require_extra("tensorboard", ["tensorboard"], "--tensorboard")


def listeners_for(data: Dataset, evaluating: Evaluating) -> list[Listener]:
    """Return the listeners in their order. The model has not loaded yet, so previews can use the empty device."""
    config = data.config
    require_extras(config)
    device = torch.device(config.device)
    folder = Path(config.output_dir)
    report = LiveReport(config)
    listeners: list[Listener] = [
        partial(introduce, config),
        harmless(PeakMemory(device), "measuring the memory"),
        harmless(partial(record_state, folder), "recording the run's state"),
        Export(config, evaluating),
        harmless(report, "writing the report"),
    ]
    if config.sample_every:
        previews = Previews(data, device, harmless(report.write, "writing the report"))
        listeners.append(harmless(lambda event: previews.listen(event, evaluating), "a preview"))
    if config.tensorboard:
        listeners.append(harmless(TensorBoard(config), "writing to TensorBoard"))
    return [*listeners, harmless(partial(tell_answer, folder), "the verdict")]
