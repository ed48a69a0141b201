"""Audio previews during training."""

import pytest

from acestep_lora import train
from acestep_lora.tools.report.page import previews
from helpers import Page, same_adapter, stop_after

pytestmark = pytest.mark.usefixtures("audio_install")


def test_previews_play_in_the_report_and_change_no_weight(configure, fit, tmp_path):
    settings = {"ema_decay": 0.9, "epochs": 4}
    train(configure(sample_every=2, **settings), listeners=[stop_after(7)])
    base = (tmp_path / "run/samples/base_song_0.wav").stat().st_mtime_ns
    result = fit(sample_every=2, resume_from="latest", **settings)
    assert same_adapter(result.adapter_path, fit("plain", **settings).adapter_path)
    names = [f"samples/{name}_song_{song}.wav" for name in ("base", "step_000012", "step_000006") for song in (0, 1)]
    assert (
        Page(tmp_path / "run").links == names and len({(tmp_path / "run" / name).read_bytes() for name in names}) == 6
    )
    assert (tmp_path / "run" / names[0]).stat().st_mtime_ns == base


def test_a_failed_preview_ends_no_run(fit, monkeypatch, capsys):
    monkeypatch.setattr(previews, "generate", lambda *arguments: 1 / 0)
    assert same_adapter(fit(sample_every=1, ema_decay=0.9).adapter_path, fit("plain", ema_decay=0.9).adapter_path)
    assert "a preview failed, and training goes on" in capsys.readouterr().err
