"""What a run tells the user and its listeners."""

import json
import threading
from collections import Counter

import numpy as np
import pytest
import torch

from acestep_lora import train
from acestep_lora.runtime import ProcessInfo, listing, process_info
from acestep_lora.tools.adapters.reading import read_adapter
from helpers import edit_song, stop_after


def test_the_start_and_the_end_say_what_matters(cli, flags, tmp_path):
    status, out, _ = cli(*flags, "--epochs", 3, "--log-every", 2)
    assert status == 0
    for text in (
        "in fp32 (as asked)",
        "learns 5 songs",
        "6 updates",
        "for 3 epochs",
        "demo style, warm piano",
        "step 4/6: loss",
    ):
        assert text in out
    assert "step 3/6" not in out and "epoch 3: mean loss" in out
    assert f"load the folder {tmp_path / 'run/export/run'}\n" in out and "INT8" in out
    assert 'untick "MLX DiT"' in out


def test_listeners_get_plain_data_and_may_stop(configure):
    events = []
    result = train(configure(val_split=0.2, val_every=1, save_every=1), listeners=[events.append, stop_after(3)])
    assert (result.steps, result.finished, result.adapter_path.name) == (3, False, "step_000003")
    assert json.loads(json.dumps(events)) == events
    counts = Counter(event["event"] for event in events)
    assert [counts[kind] for kind in ("start", "step", "validation", "epoch", "end")] == [1, 3, 3, 1, 1]
    assert [event["step"] for event in events if event.get("kind") == "checkpoint"] == [2, 3]


def test_an_event_stops_the_run_after_saving(configure):
    stop = threading.Event()
    result = train(configure(), listeners=[lambda event: event["step"] == 2 and stop.set()], stop=stop)
    assert result.steps == 2 and (result.adapter_path / "state.json").exists()


@pytest.mark.parametrize(("answer", "steps"), [(np.True_, 1), (torch.tensor(True), 1), (np.False_, 2), (17, 2)])
def test_any_truth_value_stops_a_run_and_nothing_else_does(configure, answer, steps):
    assert train(configure(max_steps=2), listeners=[lambda event: answer]).steps == steps


def test_the_end_says_how_to_play_the_adapter_which_records_its_trigger(cli, flags, songs, tmp_path):
    for path in songs.glob("*.pt"):
        edit_song(path, metadata={"caption": "calm", "custom_tag": "zz", "filename": "Fog\nDone.wav"})
    out = cli(*flags).out
    for text in ('trigger word "zz"', "Think", "generate_audio_codes", "Fog Done.wav: zz, calm", "Measured peak"):
        assert text in out
    assert read_adapter(tmp_path / "run").about["trigger"] == "zz"


def test_a_name_stays_on_its_line():
    assert listing(["a\nerror: b"]) == "a\\nerror: b"


def test_a_world_size_without_a_rank_is_one_process(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert process_info() == ProcessInfo()
    monkeypatch.setenv("RANK", "3")
    assert process_info() == ProcessInfo(rank=3, world_size=4)


def test_a_good_run_warns_of_nothing(fit, capsys):
    fit()
    assert capsys.readouterr().err == ""
