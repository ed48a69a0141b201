"""What a run takes from a checkpoint or from the adapter of --init-from, and what it says of them."""

import json

import pytest
import torch

from acestep_lora import InputError, train
from acestep_lora.acestep_lora import Engine
from acestep_lora.checkpoint import encode_with_digests, read_record
from acestep_lora.speed.trainer_hooks import HOOKS
from acestep_lora.tools.adapters.reading import read_adapter
from acestep_lora.tools.synthetic import write_model, write_songs
from helpers import TINY, Command, edit_song, same_adapter, stop_after
from test_copied_files import copy_of_the_trainer


@pytest.mark.parametrize(
    ("targets", "recorded"),
    [
        ({"target_modules": ["q_proj"]}, ["self_attn.q_proj", "cross_attn.q_proj"]),
        ({"target_modules": ["up_proj"], "layers": "1"}, ["layers.1.mlp.up_proj"]),
    ],
)
def test_a_run_from_a_small_adapter_resumes_and_records_what_it_holds(cli, configure, fit, flags, targets, recorded):
    first = fit("first", **targets).adapter_path
    run = train(configure(init_from=first), listeners=[stop_after(1)]).adapter_path.parents[1]
    assert cli(*flags, "--epochs", 2, "--resume-from", "latest").status == 0
    assert same_adapter(run / "final", fit("unbroken", init_from=first).adapter_path)
    settings = read_adapter(run / "final").about["settings"]
    assert (settings["target_modules"], settings["target_mlp"]) == (recorded, False)


def test_such_a_run_resumes_although_a_release_recorded_all_targets(configure, fit):
    first = fit("first", target_modules=["q_proj"]).adapter_path
    saved = train(configure(init_from=first), listeners=[stop_after(1)]).adapter_path
    record = read_record(saved)
    record["settings"] |= {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"], "target_mlp": True}
    (saved / "state.json").write_bytes(encode_with_digests(record, saved))
    assert same_adapter(fit(resume_from="latest").adapter_path, fit("unbroken", init_from=first).adapter_path)


def test_an_adapter_of_another_base_model_is_said_to_be(fit, tmp_path, capsys):
    first = fit("first", max_steps=1).adapter_path
    fit("same", init_from=first, max_steps=1)
    assert capsys.readouterr().err == ""
    fit(init_from=first, max_steps=1, model=write_model(tmp_path / "other", TINY, seed=3))
    assert "was trained on acestep-v15-turbo, whose weights differ" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"optimizer_type": "prodigy"}, "--optimizer-type was adamw and is now prodigy"),
        ({"early_stop_patience": 2}, "it holds no song out, which --early-stop-patience needs"),
    ],
)
def test_a_resume_that_cannot_work_names_the_difference_that_matters(configure, change, difference):
    pytest.importorskip("prodigyopt")
    train(configure(lr=None), listeners=[stop_after(1)])
    with pytest.raises(InputError, match=f"belongs to a different run: {difference}"):
        train(configure(lr=None, resume_from="latest", **change))


def test_a_resume_in_the_other_engine_says_that_dropout_will_differ(configure, fit, monkeypatch, capsys):
    train(configure(), listeners=[stop_after(1)])
    monkeypatch.setitem(HOOKS, "Engine", Engine)
    fit(resume_from="latest")
    assert "began in the fast engine and goes on in the plain one" in capsys.readouterr().out


def test_a_setting_that_someone_adds_is_kept_on_resuming(flags, tmp_path):
    copy = copy_of_the_trainer(tmp_path / "copy")
    source = (copy / "settings.py").read_text(encoding="utf-8")
    (copy / "settings.py").write_text(
        source.replace("    seed: int =", "    b_ratio: float = 1.0\n    seed: int ="), "utf-8"
    )
    for more in (["--b-ratio", 4], ["--epochs", 2, "--resume-from", "latest"]):
        command = Command([*flags, *more], tmp_path / "log", script=copy / "acestep_lora.py")
        assert command.status() == 0, command.output
    assert json.loads((tmp_path / "run/run_config.json").read_text())["b_ratio"] == 4


def test_preserved_songs_of_the_other_family_are_refused(fit, tmp_path):
    other = write_songs(tmp_path / "other", [20], 64)
    edit_song(other / "song_0000.pt", metadata=lambda old: old | {"model_family": "XL"})
    with pytest.raises(InputError, match="came from the XL model"):
        fit(preserve_dir=other)


def test_an_adapter_names_only_the_trigger_words_that_it_learned(fit, dataset, songs):
    (held_out,) = dataset(val_split=0.2).held_out
    for file in songs.glob("*.pt"):
        word = "unheard" if file.name == held_out.name else "learned"
        edit_song(file, metadata=torch.load(file)["metadata"] | {"custom_tag": word})
    assert read_adapter(fit(val_split=0.2).adapter_path).trigger_phrase == "learned"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"metadata": {"caption": torch.ones(3)}}, "an array as caption"),
        ({"encoder_hidden_states": lambda old: old[:, :1].expand(-1, 10**9)}, "1,000,000,000 wide, over the limit"),
    ],
)
def test_a_song_with_absurd_values_is_named_as_bad(fit, songs, change, cause):
    edit_song(songs / "song_0001.pt", **change)
    with pytest.raises(InputError, match=f"song_0001.pt: .*{cause}"):
        fit()


def test_the_marks_of_killed_runs_are_gone_after_the_next_run(fit, songs):
    (songs / ".reading-0123abcd").touch()
    fit(max_steps=1)
    assert list(songs.glob(".reading-*")) == []
