"""The report, TensorBoard, `inspect` and the demo."""

import random
import re

import pytest

from acestep_lora.tools.report.history import Draw, History, held_out_verdict, training_verdict
from acestep_lora.tools.report.plots import Series, plot
from helpers import Page, edit_song


def test_the_report_has_every_plot_and_keeps_text_as_text(fit, cli, songs, tmp_path):
    caption = '<script src="x"></script> & "é"'
    edit_song(songs / "song_0000.pt", metadata={"caption": caption})
    (songs / "song_0001.pt").rename(songs / "a &amp; b.pt")
    fit(val_split=0.2, val_every=1)
    page = Page(tmp_path / "run")
    assert page.tags.count("svg") == 6 and "script" not in page.tags and not page.links
    assert caption in page.text and "a &amp; b.pt" in page.text and "val_split" in page.text
    written = (tmp_path / "run/report.html").read_bytes()
    (tmp_path / "run/report.html").unlink()
    assert cli("report", tmp_path / "run").status == 0 and (tmp_path / "run/report.html").read_bytes() == written
    assert cli("report", songs).status == 2


@pytest.mark.parametrize(
    ("losses", "verdict"),
    [
        ([0.9, 0.8, 0.7, 0.6, 0.5, 0.4], "Still improving"),
        ([0.9], "Still improving"),
        ([0.9, 0.7, 0.6, 0.65, 0.7, 1.2], "Overfitting since step 30"),
        ([0.9, 0.601, 0.6, 0.602, 0.599, 0.6], "Levelled off since step 20"),
        ([1.0, 0.9999, 1.01, 1.0], "Not learning"),
    ],
)
def test_the_verdict_on_held_out_loss(losses, verdict):
    lines = [{"step": 10 * i, "val_loss": loss, "base_val_loss": 1.0} for i, loss in enumerate(losses, 1)]
    assert held_out_verdict(lines).startswith(verdict)


@pytest.mark.parametrize(
    ("trend", "verdict"),
    [(lambda x: 0, "Not learning"), (lambda x: -0.1 * x, "Still improving"), (lambda x: -min(x, 0.2), "Levelled off")],
)
def test_the_verdict_on_training_loss_sees_through_the_times(trend, verdict):
    rng = random.Random(0)
    times = [rng.choice([0.3, 0.5, 0.9]) for _ in range(800)]
    draws = [Draw("a", t, 3 * t + trend(i / 800) + rng.gauss(0, 0.03)) for i, t in enumerate(times)]
    assert training_verdict(draws).startswith(verdict) and training_verdict(draws[:9]).startswith("Too early")


def test_the_odd_song_is_ranked_first(fit, songs, tmp_path):
    edit_song(songs / "song_0003.pt", target_latents=lambda old: -3 * old)
    fit(epochs=4)
    assert History.read(tmp_path / "run").songs_by_loss()[0][0] == "song_0003.pt"
    assert re.search(r"song_\d+", Page(tmp_path / "run").text)[0] == "song_0003"


@pytest.mark.parametrize(
    "points", [[(1, 0.0)], [(0, 1e-9), (1, 1e-9)], [(i, 1e9 * (i == 777)) for i in range(50_000)]], ids=len
)
def test_a_plot_stays_small_and_inside_its_frame(points):
    svg = plot("a", "b", [Series("", "main", points)])
    drawn = [tuple(map(float, pair.split(","))) for pair in re.search(r'points="(.*?)"', svg)[1].split()]
    assert len(svg) < 15_000 and all(0 <= x <= 520 and 0 <= y <= 250 for x, y in drawn)
    assert len({y for _, y in drawn}) == len({y for _, y in points})
