"""Driving a run a step at a time, with songs from memory and an optimizer of one's own."""

import json
import threading

import pytest
import torch

from acestep_lora import InputError, RunError, Trainer, load_decoder, train
from acestep_lora.acestep_lora import Engine
from acestep_lora.speed.trainer_hooks import HOOKS
from helpers import checkpoint_steps, metrics, same_adapter, snapshot

VALIDATED = {"val_split": 0.2, "val_every": 2, "save_every_steps": 3, "ema_decay": 0.9, "max_steps": 5}


def written(run):
    return [snapshot(run / name) for name in ("checkpoints", "best", "final")], metrics(run, "step")


@pytest.fixture
def in_memory(songs):
    return {file.name: torch.load(file) for file in sorted(songs.glob("*.pt"), reverse=True)}


@pytest.mark.parametrize("is_plain", [False, True], ids=["fast", "plain"])
def test_a_loop_of_ones_own_writes_what_train_writes(configure, fit, tmp_path, monkeypatch, is_plain):
    if is_plain:
        monkeypatch.setitem(HOOKS, "Engine", Engine)
    fit("whole", **VALIDATED)
    results = []
    with torch.inference_mode(), Trainer(configure(**VALIDATED)) as trainer:
        while not trainer.done:
            results.append(trainer.step())
            assert not torch.is_grad_enabled()
            torch.rand(3)  # the caller's own draws change nothing
        assert trainer.finish().finished
    assert written(tmp_path / "run") == written(tmp_path / "whole")
    assert [result.loss for result in results] == [line["loss"] for line in metrics(tmp_path / "run")]
    assert [result.step for result in results if result.validation] == [2, 4, 5]
    assert [result.step for result in results if result.ends_epoch] == [2, 4]


def test_a_step_after_the_end_is_refused(configure):
    with Trainer(configure(max_steps=1)) as trainer:
        trainer.step()
        with pytest.raises(RunError, match="the run is done"):
            trainer.step()
        assert trainer.finish() is trainer.finish()


@pytest.mark.parametrize("error", [None, KeyError, ConnectionError, KeyboardInterrupt])
def test_leaving_the_block_saves_unlocks_and_restores_the_decoder(configure, model, tmp_path, error):
    decoder = load_decoder(model)
    names = list(decoder.state_dict())
    with pytest.raises(error) if error else torch.no_grad(), Trainer(configure(), decoder) as trainer:
        trainer.step()
        trainer.step()
        if error:
            raise error
    assert trainer.done
    assert checkpoint_steps(tmp_path / "run") == [2]
    assert list(decoder.state_dict()) == names
    resumed = train(configure(resume_from="latest"), decoder)
    assert same_adapter(resumed.adapter_path, train(configure("unbroken"), decoder).adapter_path)


def test_closing_a_complete_run_finishes_it(configure, tmp_path):
    trainer = Trainer(configure(max_steps=1))
    trainer.step()
    trainer.close()
    trainer.close()
    assert (tmp_path / "run/final").is_dir()


def test_songs_from_memory_train_as_their_folder_does(configure, fit, in_memory, tmp_path):
    fit("folder", **VALIDATED)
    before = {name: song["target_latents"].clone() for name, song in in_memory.items()}
    train(configure(tensor_dir=None, **VALIDATED), songs=in_memory)
    assert written(tmp_path / "run") == written(tmp_path / "folder")
    torch.testing.assert_close({name: song["target_latents"] for name, song in in_memory.items()}, before)


def test_songs_from_memory_get_the_same_checks(configure, in_memory):
    in_memory["song_0002.pt"]["target_latents"][0, 0] = torch.nan
    with pytest.raises(InputError, match="1 of 5 given songs.*\n.*song_0002.pt: target_latents holds NaN"):
        train(configure(), songs=in_memory)
    for wrong in ({}, list(in_memory.values()), dict(enumerate(in_memory.values()))):
        with pytest.raises(InputError, match="`songs` must map"):
            train(configure(), songs=wrong)
    with pytest.raises(InputError, match="set tensor_dir, or pass songs="):
        train(configure(tensor_dir=None))


def test_a_song_that_changes_in_memory_stops_the_run(configure, in_memory):
    with Trainer(configure(), songs=in_memory) as trainer:
        in_memory["song_0001.pt"]["target_latents"] += 1
        with pytest.raises(RunError, match="songs..song_0001.pt.. changed during the run"):
            trainer.fit()


def test_all_parts_share_the_resolved_settings_and_the_start_event_has_them(configure, tmp_path):
    events = []
    given = configure(lr=None, epochs=None)
    with Trainer(given, listeners=[events.append]) as trainer:
        assert trainer.config is trainer.data.config is trainer.folder.config is trainer.engine.config
    assert (given.lr, given.epochs) == (None, None)
    assert (events[0]["settings"]["lr"], events[0]["settings"]["epochs"]) == (3e-4, 667)
    assert events[0]["settings"] == json.loads((tmp_path / "run/run_config.json").read_text())


def test_a_listeners_own_error_comes_back_as_it_is_after_the_save(configure, tmp_path):
    def upload(event):
        if event["step"] == 2:
            raise ConnectionError("the server is away")

    with pytest.raises(ConnectionError, match="^the server is away\nThe last checkpoint is"):
        train(configure(), listeners=[upload])
    assert checkpoint_steps(tmp_path / "run") == [2]


def test_a_stop_between_two_steps_costs_no_further_one(configure):
    stop = threading.Event()
    with Trainer(configure(), stop=stop) as trainer:
        trainer.step()
        stop.set()
        assert trainer.done


def test_an_error_at_the_end_loses_neither_the_result_nor_later_listeners(configure):
    events = []
    listeners = [lambda event: event["event"] == "end" and 1 / 0, events.append]
    with Trainer(configure(max_steps=1), listeners=listeners) as trainer:
        with pytest.raises(ZeroDivisionError):
            trainer.fit()
        assert trainer.finish().finished
    assert events[-1]["outcome"] == "finished"


def test_numbered_names_are_not_taken_for_formats_of_one_song(configure, in_memory):
    numbered = {f"take.{number}": song | {"metadata": {}} for number, song in enumerate(in_memory.values())}
    with Trainer(configure(val_split=0.2), songs=numbered) as trainer:
        assert len(trainer.data.held_out) == 1
