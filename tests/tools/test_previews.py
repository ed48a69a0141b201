"""Audio previews during training."""

import gc
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
import torch

from acestep_lora import InputError, train
from acestep_lora.acestep_lora import flow_loss
from acestep_lora.run_folder import saved_step
from acestep_lora.tools.encoders import vae
from acestep_lora.tools.encoders.encoder import ConditionEncoder
from acestep_lora.tools.encoders.parts import VAE_FOLDER, find_part
from acestep_lora.tools.sound import previews
from helpers import Page, distance, same_adapter, snapshot, stop_after

pytestmark = pytest.mark.usefixtures("audio_install")


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.txt"
    text = "caption: café #1\nseed: 7\nduration: 1\nlyrics: la\ncaption: drums\nduration: 1"
    path.write_text(text, encoding="utf-8")
    return path


def test_previews_play_in_the_report_and_change_no_weight(configure, fit, tmp_path):
    settings = {"ema_decay": 0.9, "epochs": 4}
    train(configure(sample_every=2, **settings), listeners=[stop_after(7)])
    base = (tmp_path / "run/samples/base_song_0.wav").stat().st_mtime_ns
    result = fit(sample_every=2, resume_from="latest", **settings)
    assert same_adapter(result.adapter_path, fit("plain", **settings).adapter_path)
    names = [f"samples/{name}_song_{song}.wav" for song in (0, 1) for name in ("base", "step_000012", "step_000006")]
    assert Page(tmp_path / "run").links == names
    assert len({(tmp_path / "run" / name).read_bytes() for name in names}) == 6
    assert (tmp_path / "run" / names[0]).stat().st_mtime_ns == base


def test_the_advised_save_has_a_preview_and_an_earlier_best_leaves_none(configure, cli, prompts, tmp_path):
    run = tmp_path / "run"
    caption = "a long caption whose first forty letters do not tell it from the next one"
    prompts.write_text(f"caption: {caption}\nduration: 1")
    steps = []

    def down_then_up(*arguments):
        return flow_loss(*arguments) * (-1 if len(steps) >= 2 else 1)

    config = configure(sample_prompts=prompts, max_steps=9, val_split=0.2, val_every=1)
    best = train(config, loss=down_then_up, listeners=[lambda event: steps.extend([1] * (event["event"] == "step"))])
    step = saved_step(run / "best")
    assert best.adapter_path == run / "best" and 1 < step < 9
    base, advised, final = Page(run).links
    assert f"step_{step:06d}" in advised and "step_000009" in final and len(snapshot(run / "samples")) == 3
    assert f'aria-label="{caption} (seed 42): best/ (step {step})"' in (run / "report.html").read_text("utf-8")

    words = ["--caption", caption, "--duration", 1, "--precision", "fp32", "--output", tmp_path / "a.wav"]
    cli("sample", "--adapter", run, *words)
    sampled, *others = (samples_of(path) for path in (tmp_path / "a.wav", run / advised, run / base, run / final))
    to_advised, to_base, to_final = (distance(other, sampled) for other in others)
    assert to_advised < min(to_base, to_final) / 5  # not 0, since a few 16-bit samples round the other way


def samples_of(path):
    return torch.frombuffer(bytearray(path.read_bytes()[44:]), dtype=torch.int16)


def test_a_failed_preview_ends_no_run(fit, monkeypatch, capsys):
    monkeypatch.setattr(previews, "generate", lambda *arguments: 1 / 0)
    assert same_adapter(fit(sample_every=1, ema_decay=0.9).adapter_path, fit("plain", ema_decay=0.9).adapter_path)
    assert "a preview failed" in capsys.readouterr().err


def test_own_prompts_sound_as_in_sample_and_follow_their_file(fit, cli, model, prompts, tmp_path):
    samples = tmp_path / "run/samples"
    fit(sample_prompts=prompts, save_every=1, epochs=1)
    first = snapshot(samples)
    (tmp_path / "lyrics.txt").write_text("la")
    words = ["--caption", "café #1", "--seed", 7, "--duration", 1, "--lyrics-file", tmp_path / "lyrics.txt"]
    cli("sample", *words, "--model", model, "--precision", "fp32", "--output", tmp_path / "a.wav")
    [base] = samples.glob("base_prompt_1_*.wav")
    assert len(set(first.values())) == 4 and base.read_bytes() == (tmp_path / "a.wav").read_bytes()

    prompts.write_bytes(prompts.read_bytes().replace(b"seed: 7", b"seed: 8"))
    fit(sample_prompts=prompts, save_every=1, epochs=2, resume_from="latest")
    added = {name: digest for name, digest in snapshot(samples).items() if name not in first}
    assert sorted(name.partition("_prompt_")[0] for name in added) == ["base", "step_000006", "step_000006"]
    assert not set(added.values()) & set(first.values())
    page = Page(tmp_path / "run")
    assert {tmp_path / "run" / unquote(link) for link in page.links} == set(samples.iterdir())
    assert "café #1 (seed 8)" in page.text and "drums (seed 42)" in page.text

    fit(max_steps=1, overwrite=True)
    assert not samples.exists()


def test_encoding_prompts_leaves_no_encoder_and_draws_no_random_number(configure, prompts):
    from transformers import Qwen3Model

    state = torch.get_rng_state()
    made = previews.Previews(SimpleNamespace(config=configure(sample_prompts=prompts)), torch.device("cpu"), print)
    assert len(made.inputs) == 2 and torch.equal(state, torch.get_rng_state())
    assert not any(type(thing) in (Qwen3Model, ConditionEncoder) for thing in gc.get_objects())


def test_a_bad_prompts_file_is_told_before_the_run_begins(fit, tmp_path):
    with pytest.raises(InputError, match="absent.txt cannot be read"):
        fit(sample_prompts=tmp_path / "absent.txt")
    assert not snapshot(tmp_path / "run")


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_offloading_changes_no_preview(fit, prompts, quantize, tmp_path):
    prompts.write_text("caption: a\nduration: 1")
    for layers in (0, 2):
        fit(str(layers), sample_prompts=prompts, sample_every=1, epochs=1, quantize=quantize, offload_layers=layers)
    kept = snapshot(tmp_path / "0/samples")
    assert len(set(kept.values())) == 2 and kept == snapshot(tmp_path / "2/samples")


def test_a_preview_that_a_kill_prevented_is_made_on_resuming(configure, fit, tmp_path):
    settings = {"sample_every": 1, "save_every": 1}
    train(configure(**settings), listeners=[stop_after(3)])
    for path in tmp_path.glob("run/samples/step_000003_*"):
        path.unlink()
    fit(resume_from="latest", **settings)
    fit("unbroken", **settings)
    assert snapshot(tmp_path / "run/samples") == snapshot(tmp_path / "unbroken/samples")
    assert len(snapshot(tmp_path / "run/samples")) == 6


def test_shorter_stretches_give_the_same_audio(audio_install):
    decoder = vae.load_half(find_part(VAE_FOLDER, str(audio_install), None), "decoder", torch.device("cpu"))
    latents = torch.randn(70, 64)
    expected = vae.decode(decoder, latents)

    def within_memory(module, inputs):
        if inputs[0].shape[-1] > 44:
            raise torch.OutOfMemoryError("CUDA out of memory")

    decoder.register_forward_pre_hook(within_memory)
    torch.testing.assert_close(vae.decode(decoder, latents), expected, atol=1e-4, rtol=1e-4)


def test_the_page_is_there_during_previews_and_has_no_dead_player(configure, fit, prompts, tmp_path, monkeypatch):
    run = tmp_path / "run"
    fit(max_steps=1, adapter_type="lokr")
    during = []
    generate = previews.generate
    monkeypatch.setattr(previews, "generate", lambda *arguments: during.append(Page(run).text) or generate(*arguments))
    players = []

    def look(event):
        players.extend((run / unquote(link)).exists() for link in Page(run).links)

    train(configure(sample_prompts=prompts, max_steps=3, val_split=0.2, val_every=1, overwrite=True), listeners=[look])
    assert during and all("It is making previews" in text and "A LoRA for" in text for text in during)
    assert players and all(players)
