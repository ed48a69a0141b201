"""The report's page."""

import json
import math
import os
import re
import shutil

import pytest

import acestep_lora
from acestep_lora.tools.report.plots import Series, plot
from acestep_lora.tools.synthetic import write_songs
from helpers import ROOT, SONG_FRAMES, Page, edit_song, metrics


def test_the_report_has_every_plot_and_keeps_text_as_text(fit, cli, songs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    caption = '<script src="x"></script> & "é"'
    edit_song(songs / "song_0000.pt", metadata={"caption": caption})
    (songs / "song_0001.pt").rename(songs / "a &amp; b.pt")
    fit(val_split=0.2, val_every=1)
    page = Page(tmp_path / "run")
    assert page.tags.count("svg") == 6 and page.tags.count("script") == 1 and not page.links
    assert caption in page.text and "a &amp; b.pt" in page.text and "val_split" in page.text
    assert str(tmp_path.parent) not in page.text and os.path.join("..", "songs") in page.text
    (tmp_path / "run/report.html").unlink()
    assert cli("report", tmp_path / "run").status == 0
    assert Page(tmp_path / "run").text.partition("✓")[2] == page.text.partition("✓")[2] != ""
    assert cli("report", songs).status == 2


def test_songs_go_by_the_users_names_and_older_runs_still_get_a_report(fit, cli, songs, tmp_path):
    for number, song in enumerate(sorted(songs.glob("*.pt"))):
        edit_song(song, metadata={"caption": "a", "filename": f"Waltz {number}.mp3"})
    fit(val_split=0.2, max_steps=2)
    text = Page(tmp_path / "run").text
    assert all(f"Waltz {number}" in text for number in range(5)) and "song_000" not in text

    old = shutil.copytree(ROOT / "tests/format_1/run_without_dropout", tmp_path / "old")
    assert cli("report", old).status == 0
    page = Page(old)
    assert page.tags.count("svg") == 6 and "polygon" in page.tags and "song_0001.pt" in page.text


def test_a_run_with_hints_is_reported_in_both_modes(fit, cli, songs, tmp_path):
    run = tmp_path / "run"
    write_songs(songs, SONG_FRAMES, 64, hints=True)
    fit(val_split=0.2, max_steps=2)
    (line,) = metrics(run, "val_loss")
    gain = 1 - line["hinted_val_loss"] / line["hinted_base_val_loss"]
    noise = 2 * line["hinted_gain_error"] / line["hinted_base_val_loss"]
    text = Page(run).text
    assert f"With hints it is {gain:.2%} below the base model's (noise ±{noise:.2%})" in text
    assert "planning may be on or off" in text
    for path in (run, run / "final"):
        assert "planning may be on or off" in json.loads(cli("inspect", path, "--json").out)["planner"]


def test_harm_in_one_mode_reaches_inspect_and_the_card(fit, cli, songs, tmp_path, monkeypatch):
    run = tmp_path / "run"
    write_songs(songs, SONG_FRAMES, 64, hints=True)
    line_of = acestep_lora.validation_line
    monkeypatch.setattr(acestep_lora, "validation_line", lambda *a, **k: line_of(*a, **k) | {"hinted_val_loss": 99})
    fit(val_split=0.2, max_steps=2)
    shared = shutil.copytree(run / "export/run", tmp_path / "elsewhere")
    for path in (run / "best", run / "checkpoints/step_000002", shared):
        assert "Turn planning off" in json.loads(cli("inspect", path, "--json").out)["planner"]
    cli("convert", run, tmp_path / "shared")
    assert "It does harm with hints. Turn planning off" in (tmp_path / "shared/README.md").read_text()


def test_a_loss_of_infinity_costs_no_report(fit, cli, tmp_path):
    run = tmp_path / "run"
    fit(val_split=0.2, val_every=1)
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    lines[0] |= {"loss": math.inf, "grad_norm": math.inf, "draws": [["song_0000.pt", 1.0, math.inf]]}
    lines[1] |= {"val_loss": math.inf}
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert cli("report", run).status == 0 and Page(run).tags.count("svg") == 6


def test_the_odd_song_is_ranked_first(fit, songs, tmp_path):
    edit_song(songs / "song_0003.pt", target_latents=lambda old: -3 * old)
    fit(epochs=4)
    assert re.search(r"song_\d+", Page(tmp_path / "run").text)[0] == "song_0003"


@pytest.mark.parametrize(
    "points", [[(1, 0.0)], [(0, 1e-9), (1, 1e-9)], [(i, 1e9 * (i == 777)) for i in range(50_000)]], ids=len
)
def test_a_plot_stays_small_and_inside_its_frame(points):
    svg = plot("a", "b", [Series("", "main", points)])
    drawn = [tuple(map(float, pair.split(","))) for pair in re.search(r'points="(.*?)"', svg)[1].split()]
    assert len(svg) < 15_000 and all(0 <= x <= 520 and 0 <= y <= 250 for x, y in drawn)
    assert len({y for _, y in drawn}) == len({y for _, y in points})
