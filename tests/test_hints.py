"""Training and validating with hints."""

import json
import shutil

import pytest
import torch

import acestep_lora
from acestep_lora import InputError, Trainer, load_adapter, load_decoder, train
from acestep_lora.data import unpadded_tensors
from acestep_lora.tools.adapters.reading import read_adapter
from acestep_lora.tools.synthetic import write_songs
from helpers import ROOT, SONG_FRAMES, edit_song, first_update, metrics, plain_loss, same_adapter, stop_after

HINTED_KEYS = ["hinted_context_latents", "hinted_encoder_hidden_states", "hinted_encoder_attention_mask"]


@pytest.fixture
def hinted(tmp_path):
    return write_songs(tmp_path / "hinted", SONG_FRAMES, 64, hints=True)


def add_hints(path):
    song = torch.load(path)
    hints = [song["context_latents"] + 1, torch.randn(7, song["encoder_hidden_states"].shape[1]), torch.ones(7)]
    edit_song(path, **dict(zip(HINTED_KEYS, hints, strict=True)))


def test_with_ratio_0_the_run_is_that_without_hints(fit, hinted, tmp_path):
    settings = {"val_split": 0.2, "val_every": 2, "cfg_ratio": 0.3, "chunk_duration": 0.9, "batch_size": 2}
    fit(tensor_dir=hinted, hint_ratio=0, **settings)
    fit("without", **settings)
    assert metrics(tmp_path / "run") == metrics(tmp_path / "without")
    assert all(same_adapter(tmp_path / "run" / name, tmp_path / "without" / name) for name in ("final", "best"))


@pytest.mark.parametrize("ratio", [None, 0.2, 1])
def test_hints_come_at_their_rate_cropped_with_the_latents_and_change_no_other_draw(dataset, hinted, ratio):
    settings = {"tensor_dir": hinted, "chunk_duration": 0.8, "noise_draws": 80, "gradient_accumulation": 5}
    ours, plain = (first_update(dataset(hint_ratio=one, **settings)) for one in (ratio, 0))
    with_hints = {path.name: unpadded_tensors(torch.load(path), hinted=True) for path in hinted.glob("*.pt")}
    count = 0
    for example, without in zip(ours, plain, strict=True):
        assert torch.equal(example.noise, without.noise) and (example.t, example.seed) == (without.t, without.seed)
        if torch.equal(example.context, without.context):
            assert torch.equal(example.condition, without.condition)
            continue
        count += 1
        latents, context, condition = with_hints[example.song.name]
        start = int((latents == example.clean[0]).all(1).nonzero()[0])
        assert torch.equal(example.context, context[start : start + 20]) and torch.equal(example.condition, condition)
    assert count / len(ours) == pytest.approx(0.5 if ratio is None else ratio, abs=0.06)


def test_resuming_is_exact_and_keeps_the_ratio(configure, fit, hinted, tmp_path):
    settings = {"tensor_dir": hinted, "preserve_dir": hinted, "val_split": 0.2, "cfg_ratio": 0.3}
    train(configure(hint_ratio=0.7, **settings), listeners=[stop_after(1)])
    resumed = fit(resume_from="latest", **settings).adapter_path
    assert same_adapter(resumed, fit("unbroken", hint_ratio=0.7, **settings).adapter_path)
    assert metrics(tmp_path / "run", "step") == metrics(tmp_path / "unbroken", "step")
    assert read_adapter(resumed).about["settings"]["hint_ratio"] == 0.7
    assert not same_adapter(resumed, fit("without", hint_ratio=0, **settings).adapter_path)


def test_hints_that_changed_are_a_changed_song(configure, fit, hinted):
    train(configure(tensor_dir=hinted), listeners=[stop_after(1)])
    edit_song(hinted / "song_0002.pt", hinted_context_latents=lambda old: old + 1)
    with pytest.raises(InputError, match="songs changed: song_0002.pt"):
        fit(tensor_dir=hinted, resume_from="latest")


def test_a_stored_run_resumes_as_it_was_after_its_folder_gained_hints(cli, tmp_path, monkeypatch):
    for name in ("before", "after"):
        monkeypatch.chdir(shutil.copytree(ROOT / "tests/format_1", tmp_path / name))
        if name == "after":
            for path in list((tmp_path / name).rglob("*.pt")):
                if "silence" not in path.name:
                    add_hints(path)
        assert cli("--config", "run/run_config.json", "--resume-from", "latest").status == 0
    assert same_adapter(tmp_path / "before/run/final", tmp_path / "after/run/final")
    assert json.loads((tmp_path / "after/run/run_config.json").read_text())["hint_ratio"] == 0


def test_a_ratio_without_hints_is_refused_and_songs_that_lack_them_are_named(cli, flags, songs):
    status, _, err = cli(*flags, "--hint-ratio", 0.5)
    assert status == 2 and f"prepare {songs} --tensor-dir {songs} --hints --model" in err
    for path in sorted(songs.glob("*.pt"))[1:]:
        add_hints(path)
    status, out, err = cli(*flags)
    assert status == 0 and "hints in 50% of the passes" in out and "planning may be on or off" in out
    assert "warning: song_0000" in err and "lack hints" in err and "song_0001" not in err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hinted_context_latents": lambda old: old * torch.nan}, "hinted_context_latents holds NaN"),
        ({"hinted_context_latents": lambda old: old[1:]}, "hinted_context_latents has 29 rows"),
        ({"hinted_encoder_hidden_states": lambda old: old[:, 1:]}, "hinted_encoder_hidden_states is 63 wide"),
        ({"hinted_encoder_attention_mask": ...}, "it has no tensor hinted_encoder_attention_mask"),
    ],
)
def test_bad_hints_are_bad_input(fit, hinted, change, message):
    edit_song(hinted / "song_0000.pt", **change)
    with pytest.raises(InputError, match=f"song_0000.pt: {message}"):
        fit(tensor_dir=hinted)


def test_validation_scores_both_modes_on_the_same_draws(fit, dataset, hinted, model, tmp_path):
    settings = {"tensor_dir": hinted, "val_split": 0.4}
    fit(**settings)
    adapted = load_adapter(load_decoder(model), tmp_path / "run/final")
    line = metrics(tmp_path / "run", "val_loss")[-1]
    data = dataset(**settings)
    plain, with_hints = (sum(data.validation_examples(mode), []) for mode in (False, True))
    for one, other in zip(plain, with_hints, strict=True):
        assert torch.equal(one.noise, other.noise) and one.t == other.t and not torch.equal(one.context, other.context)
    for key, decoder in (("val_loss", adapted), ("base_val_loss", load_decoder(model))):
        for prefix, examples in (("", plain), ("hinted_", with_hints)):
            expected = torch.stack([plain_loss(decoder, example) for example in examples]).mean()
            assert line[prefix + key] == pytest.approx(expected.item(), rel=1e-5)


@pytest.fixture
def harm_with_hints(monkeypatch):
    """From step 3 on, the loss without hints still falls, and that with hints is far above the base model's."""
    line_of = acestep_lora.validation_line

    def measured(step, *rest, **more):
        losses = {"val_loss": 1 / step, "hinted_val_loss": 9 if step >= 3 else 1}
        return line_of(step, *rest, **more) | losses

    monkeypatch.setattr(acestep_lora, "validation_line", measured)


@pytest.mark.parametrize(("hint_ratio", "step"), [(None, 2), (1, 1), (0, 4)])
def test_the_best_save_is_the_best_in_the_modes_that_are_trained(fit, hinted, harm_with_hints, hint_ratio, step):
    result = fit(tensor_dir=hinted, hint_ratio=hint_ratio, val_split=0.2, val_every=1)
    assert read_adapter(result.adapter_path).about["step"] == step


def test_a_stored_run_keeps_choosing_without_hints(configure, fit, hinted, harm_with_hints):
    settings = {"tensor_dir": hinted, "val_split": 0.2, "val_every": 1}
    with Trainer(configure(**settings)) as trainer:
        trainer.record["ranks_with_hints"] = False
        trainer.step()
        del trainer.record["ranks_with_hints"]
    assert read_adapter(fit(resume_from="latest", **settings).adapter_path).about["step"] == 4
