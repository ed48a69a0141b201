"""The report, TensorBoard, `inspect` and the demo."""

import json
import random
import re
from html.parser import HTMLParser

import pytest
import torch

from acestep_lora import load_decoder, train
from acestep_lora.adapter_files import AdapterWeights, read_adapter
from acestep_lora.tools import listeners
from acestep_lora.tools.adapter_facts import base_size, change_by_layer
from acestep_lora.tools.history import Draw, History, held_out_verdict, training_verdict
from acestep_lora.tools.plots import Series, plot
from helpers import edit_song, metrics, stop_after


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed((run / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href") and value != "data:,"]

    def handle_data(self, data):
        self.text += data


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


def test_the_report_is_refreshed_during_the_run(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(listeners, "REPORT_SECONDS", 0)
    monkeypatch.setattr(listeners, "REPORT_TIME_SHARE", 1e9)
    shown = []
    train(
        configure(), listeners=[lambda event: shown.append(re.search(r"Step (\d) of", Page(tmp_path / "run").text)[1])]
    )
    assert sorted(set(shown)) == list("0123456")


def test_a_failing_report_ends_no_run(fit, monkeypatch, capsys):
    monkeypatch.setattr(listeners, "write_report", lambda *arguments: 1 / 0)
    assert fit().finished and capsys.readouterr().err.count("writing the report failed") == 1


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


@pytest.mark.parametrize("kind", ["lora", "lokr"])
def test_the_size_of_change_is_that_of_the_weights(fit, model, kind):
    adapter, decoder = read_adapter(fit(adapter_type=kind).adapter_path), load_decoder(model)
    names = [name for name in adapter.modules if name.startswith("layers.1.")]
    changes = torch.cat([adapter.change(name, decoder.get_submodule(name).weight).flatten() for name in names])
    assert change_by_layer(adapter)[1] == pytest.approx(changes.square().mean().sqrt().item(), rel=1e-4)


@pytest.mark.parametrize(("shape", "size"), [((2048, 2048), "2B"), ((4096, 2560), "XL"), ((8, 8), "neither 2B nor XL")])
def test_the_base_size_follows_from_the_shapes(shape, size):
    factors = {"lora_A": torch.ones(1, shape[1]), "lora_B": torch.ones(shape[0], 1)}
    assert base_size(AdapterWeights({}, {"layers.3.self_attn.q_proj": factors})) == size


def test_tensorboard_gets_the_same_figures(configure, fit, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(configure(tensorboard=True, val_split=0.2), listeners=[stop_after(2)])
    fit(tensorboard=True, val_split=0.2, resume_from="latest")
    written = events.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    for key in ("loss", "val_loss"):
        expected = {line["step"]: line[key] for line in metrics(tmp_path / "run", key)}
        assert {one.step: one.value for one in written.Scalars(key)} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("words", "extra"),
    [("--tensorboard", "tensorboard"), ("--optimizer-type adamw8bit", "8bit"), ("--sample-every 1", "audio")]
    + [("prepare a --tensor-dir b", "audio"), ("sample --caption a --output b.wav", "audio")],
)
def test_a_missing_extra_says_how_to_install_it(cli, flags, monkeypatch, words, extra):
    monkeypatch.setattr("importlib.util.find_spec", lambda name, package=None: None)
    status, _, err = cli(*words.split(), *(flags if words.startswith("-") else []))
    assert status == 2 and f'pip install ".[{extra}]"' in err


def test_inspect_tensors(cli, songs):
    (songs / "bad.pt").write_text("no")
    edit_song(songs / "song_0001.pt", metadata={"caption": "", "preprocess_mode": "lokr"})
    facts = json.loads(cli("inspect", songs, "--json").out)
    first = facts["songs"][0]
    assert (first["seconds"], first["condition_rows"], first["padded_rows"]) == (1.2, 12, 757)
    assert facts["song_count"] == 5 and facts["problems"][0].startswith("bad.pt") and len(facts["warnings"]) == 2
    assert "song_0000.pt: demo style, warm piano" in cli("inspect", songs).out
    assert cli("inspect", songs / "nothing").status == 2


def test_inspect_a_run_and_its_adapter(configure, fit, cli, tmp_path):
    train(configure(adapter_type="lokr", val_split=0.2), listeners=[stop_after(3)])
    facts = json.loads(cli("inspect", tmp_path / "run", "--json").out)
    assert (facts["finished"], facts["step"], facts["total_steps"], facts["resumable"]) == (False, 3, 4, [3])
    fit(adapter_type="lokr", val_split=0.2, resume_from="latest")
    assert "finished: yes" in cli("inspect", tmp_path / "run").out
    facts = json.loads(cli("inspect", tmp_path / "run/final", "--json").out)
    assert (facts["adapter_type"], facts["modules"], facts["training"]["step"]) == ("lokr", 16, 4)
    assert facts["training"]["base_model"]["name"] == "acestep-v15-turbo"
    assert "as trained" in facts["loaders"]["official"] and "cannot" in facts["loaders"]["diffusers"]
    assert "lokr linear dim: 2" in cli("inspect", tmp_path / "run/checkpoints/step_000003").out


def test_the_demo_learns_and_replaces_no_real_run(cli, fit, tmp_path):
    status, out, _ = cli("demo", "--output-dir", tmp_path / "demo")
    ours, base = map(float, re.findall(r"\d\.\d+", out.splitlines()[-1]))
    assert status == 0 and ours < 0.7 * base and Page(tmp_path / "demo").tags.count("svg") == 6
    fit(max_steps=1)
    assert cli("demo", "--output-dir", tmp_path / "run").status == 2
