"""The listeners that a run gets when tools/ is there. None of them may end it."""

import time

from ..console import warn
from ..run import Event, Listener, Run
from .report.history import History
from .report.page import write_report

REPORT_SECONDS = 30
REPORT_TIME_SHARE = 0.02


class LiveReport:
    def __init__(self, run: Run) -> None:
        self.run, self.due = run, 0.0

    def __call__(self, event: Event) -> None:
        every = self.run.config.sample_every
        has_preview = event["event"] == "epoch" and every and event["epoch"] % every == 0
        if time.monotonic() < self.due and event["event"] != "end" and not has_preview and event["step"] != 1:
            return
        started = time.monotonic()
        self.due = started + REPORT_SECONDS  # also if it fails
        write_report(History.read(self.run.folder.path), self.run.exported())
        self.due = max(self.due, started + (time.monotonic() - started) / REPORT_TIME_SHARE)


class TensorBoard:
    def __init__(self, run: Run) -> None:
        self.folder = run.folder.path / "tensorboard"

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
            if (text := f"{what} failed, and training goes on: {error}") not in told:
                warn(text)
                told.add(text)

    return listen


def listeners_for(run: Run) -> list[Listener]:
    listeners = []
    if run.config.sample_every:
        from .sound.previews import Previews

        listeners.append(harmless(Previews(run), "a preview"))
    if run.config.tensorboard:
        listeners.append(harmless(TensorBoard(run), "writing to TensorBoard"))
    return [*listeners, harmless(LiveReport(run), "writing the report")]
