"""The listeners that a run gets when tools/ is there."""

import re
import threading

import pytest

from acestep_lora import train
from acestep_lora.tools import listeners
from acestep_lora.tools.report.page import write_report
from helpers import Page, metrics, stop_after


@pytest.fixture
def report(configure, monkeypatch):
    """The run's report, written in the background whatever other listeners there are."""
    live = listeners.LiveReport(configure(), in_background=True)
    monkeypatch.setattr(listeners, "LiveReport", lambda config, in_background: live)
    return live


def test_the_report_is_refreshed_during_the_run(configure, report, tmp_path, monkeypatch):
    monkeypatch.setattr(listeners, "REPORT_SECONDS", 0)
    monkeypatch.setattr(listeners, "REPORT_TIME_SHARE", 1e9)
    shown = set()

    def look(event):
        if report.writing:
            report.writing.result()
        shown.add(re.search(r"Step (\d) of", Page(tmp_path / "run").text)[1])

    train(configure(), listeners=[look])
    assert sorted(shown) == list("0123456")


def test_a_slow_report_holds_up_no_step(configure, report, tmp_path, monkeypatch):
    monkeypatch.setattr(listeners, "REPORT_SECONDS", 0)
    last_step_done = threading.Event()
    waits = []

    def write_late(history, adapter):
        waits.append(last_step_done.wait(60))  # in the loop's own thread, this would wait in vain
        write_report(history, adapter)

    def count(event):
        if (event["event"], event["step"]) == ("step", 6):
            last_step_done.set()

    monkeypatch.setattr(listeners, "write_report", write_late)
    train(configure(), listeners=[count])
    assert all(waits) and len(waits) > 1
    assert "Step 6 of 6" in Page(tmp_path / "run").text
    assert not any(thread.name.startswith("report") for thread in threading.enumerate())


def test_the_report_is_there_at_the_start_and_says_whether_the_run_goes_on(configure, cli, tmp_path):
    run = tmp_path / "run"
    texts = {}

    def look(event):
        texts[event["event"]] = Page(run).text

    train(configure(), listeners=[look, stop_after(2)])
    assert "While it trains" in texts["start"]
    assert "was stopped" in texts["end"] and "While it trains" not in texts["end"]
    cli("report", run)
    assert "has not finished" in Page(run).text

    train(configure(resume_from="latest"), listeners=[look])
    assert "The run has ended." in texts["end"] and "reload" not in texts["end"]
    train(configure(resume_from="latest", epochs=3), listeners=[look])
    assert "While it trains" in texts["start"]


def test_a_failing_report_ends_no_run(fit, monkeypatch, capsys):
    monkeypatch.setattr(listeners, "write_report", lambda *arguments: 1 / 0)
    assert fit().finished and capsys.readouterr().err.count("writing the report failed") == 1


def test_tensorboard_gets_the_same_figures(configure, fit, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(configure(tensorboard=True, val_split=0.2), listeners=[stop_after(2)])
    fit(tensorboard=True, val_split=0.2, resume_from="latest")
    written = events.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    for key in ("loss", "val_loss"):
        expected = {line["step"]: line[key] for line in metrics(tmp_path / "run", key)}
        assert {one.step: one.value for one in written.Scalars(key)} == pytest.approx(expected)


def test_the_end_of_a_validated_run_gives_the_verdict(configure, capsys):
    def uphill(prediction, target, t):
        return -(prediction - target).square().mean((1, 2))

    train(configure(val_split=0.2), loss=uphill)
    assert capsys.readouterr().out.splitlines()[-1].startswith("Harmful")
