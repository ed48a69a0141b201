"""The listeners that a run gets when tools/ is there."""

import re
from types import SimpleNamespace

import pytest

from acestep_lora import train
from acestep_lora.tools import listeners
from helpers import Page, edit_song, metrics, stop_after


def test_the_report_is_refreshed_during_the_run(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(listeners, "REPORT_SECONDS", 0)
    monkeypatch.setattr(listeners, "REPORT_TIME_SHARE", 1e9)
    shown = set()
    train(configure(), listeners=[lambda event: shown.add(re.search(r"Step (\d) of", Page(tmp_path / "run").text)[1])])
    assert sorted(shown) == list("0123456")


def test_the_report_says_whether_the_run_goes_on(configure, cli, tmp_path):
    run = tmp_path / "run"
    texts = {}

    def look(event):
        texts[event["event"]] = Page(run).text

    train(configure(), listeners=[look, stop_after(2)])
    assert re.search(r"(?s)About 0:\d\d:\d\d left\..* Written \d{4}-", texts["step"])
    cli("report", run)
    for text in (texts["end"], Page(run).text):
        assert "was stopped" in text and "reload()" in text  # so that an open tab follows a resume

    train(configure(resume_from="latest"), listeners=[look])
    assert "The run has ended." in texts["end"]


def test_the_time_left_counts_all_that_a_run_does_between_its_steps(configure, tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(listeners, "time", SimpleNamespace(monotonic=lambda: now[0]))
    texts = []

    def an_hour_passes(event):
        if event["event"] == "step":
            texts.append(Page(tmp_path / "run").text)
            now[0] += 3600

    train(configure(), listeners=[an_hour_passes, stop_after(2)])
    assert re.search(r"Step 2 of 6\. About 2:00:\d\d left", texts[1])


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


def test_the_closing_lines_give_the_verdict_both_files_and_every_trigger_word(fit, songs, capsys, tmp_path):
    for number, song in enumerate(sorted(songs.glob("*.pt"))):
        edit_song(song, metadata={"caption": "calm", "custom_tag": "aa" if number % 2 else "bb"})
    fit(val_split=0.2, adapter_type="dora")
    out, err = capsys.readouterr()
    assert out.partition("Done after")[2].splitlines()[2].startswith("Better than the base model") and err == ""
    export = tmp_path / "run/export"
    for text in (
        f"folder {export / 'run'}\n",
        f"put {export / 'run.safetensors'} into",
        'words "aa, bb"',
        "strength at 1",
        f"The report is {tmp_path / 'run/report.html'}\n",
    ):
        assert text in out
