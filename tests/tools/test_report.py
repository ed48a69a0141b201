"""The report's page."""

import json
import re
import shutil

import pytest

from acestep_lora.tools.report.history import History
from acestep_lora.tools.report.markup import document, player, table
from acestep_lora.tools.report.plots import Series, plot
from acestep_lora.tools.report.verdict import advice
from acestep_lora.tools.synthetic import write_songs
from helpers import ROOT, SONG_FRAMES, Page, edit_song, metrics
from loaders import write_random_adapter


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


def test_the_folder_to_load_is_on_the_disk(fit, tmp_path):
    run = tmp_path / "run"
    fit(max_steps=4, save_every_steps=1, ema_decay=0.5)

    def advised():
        return advice(History.read(run))

    assert advised() == "Load final/ (step 4)."
    shutil.rmtree(run / "final")
    assert advised() == "Load checkpoints/step_000004/ema/ (step 4)."
    (run / "checkpoints/step_000004/temporary").touch()
    assert advised() == "Load checkpoints/step_000003/ema/ (step 3)."
    for step in (1, 2, 3):
        shutil.rmtree(run / f"checkpoints/step_{step:06d}")
    assert advised() == "Load checkpoints/step_000004/ema/ (step 4)."
    shutil.rmtree(run / "checkpoints")
    assert advised() == "There is no saved adapter to load."


def test_a_run_with_hints_is_reported_in_both_modes(fit, cli, songs, tmp_path):
    run = tmp_path / "run"
    write_songs(songs, SONG_FRAMES, 64, hints=True)
    fit(val_split=0.2, max_steps=2)
    (line,) = metrics(run, "val_loss")
    gain = 1 - line["hinted_val_loss"] / line["hinted_base_val_loss"]
    noise = 2 * line["hinted_gain_error"] / line["hinted_base_val_loss"]
    text = Page(run).text
    assert f"plans the song, the loss is {gain:.2%} below the base model's (noise ±{noise:.2%})" in text
    assert "planning may be on or off" in text
    for path in (run, run / "final"):
        assert "planning may be on or off" in json.loads(cli("inspect", path, "--json").out)["planner"]


def test_harm_in_one_mode_reaches_inspect_and_the_card(fit, cli, songs, tmp_path):
    run = tmp_path / "run"
    write_songs(songs, SONG_FRAMES, 64, hints=True)
    fit(val_split=0.2, max_steps=2)
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    lines[-1]["hinted_val_loss"] = 2 * lines[-1]["hinted_base_val_loss"]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for path in (run / "best", run / "checkpoints/step_000002"):
        assert "with planning off" in json.loads(cli("inspect", path, "--json").out)["planner"]
    cli("convert", run, tmp_path / "shared")
    assert "harmful with hints, so play it with planning off" in (tmp_path / "shared/README.md").read_text()


def test_what_the_report_says_of_a_run_that_goes_on_from_an_adapter(fit, tmp_path):
    settings = {"val_split": 0.2, "max_steps": 1}
    fit("foreign", init_from=write_random_adapter(tmp_path / "theirs", "lora"), **settings)
    assert "cannot be trusted" in Page(tmp_path / "foreign").text

    fit("kept", init_from=fit("validated", **settings).adapter_path, **settings)
    assert "the held-out loss is" in Page(tmp_path / "kept").text and "trusted" not in Page(tmp_path / "kept").text

    fit("all_learned", init_from=fit("plain", max_steps=1).adapter_path, **settings)
    assert "needs songs that the adapter has not learned" in Page(tmp_path / "all_learned").text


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


def test_a_page_with_players_gets_the_script_that_stops_the_others():
    assert "other.pause()" in document("a", [table(["Sound"], [[player("a.wav")]])])
    assert "<script" not in document("a", [table(["Sound"], [["<audio>"]])])


def test_each_cell_knows_its_heading_for_a_narrow_window():
    assert '<td data-heading="&quot;&gt;Waltz">1</td>' in table(["", '">Waltz'], [["step", 1]])
