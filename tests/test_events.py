"""The order of events and what is on the disk at each, as docs/vendoring.md states them and commit 9301b96 had them."""

import pytest

from acestep_lora import train
from acestep_lora.checkpoint import read_checkpoint
from acestep_lora.tools.adapters.reading import read_adapter
from helpers import checkpoint_steps, metrics

# Two updates an epoch, and a better validation at each.
SETTINGS = {"val_split": 0.2, "val_every": 2, "save_every": 2, "epochs": 3, "lr": 1e-3}


def name_of(event):
    return event.get("kind", event["event"]), event["step"]


def test_the_order(configure):
    events = []
    train(configure(**SETTINGS), listeners=[events.append])
    assert [name_of(event) for event in events] == [
        ("start", 0),
        *[("step", 1), ("step", 2), ("validation", 2), ("best", 2), ("epoch", 2)],
        *[("step", 3), ("step", 4), ("validation", 4), ("best", 4), ("checkpoint", 4), ("epoch", 4)],
        *[("step", 5), ("step", 6), ("validation", 6), ("best", 6), ("epoch", 6)],
        *[("checkpoint", 6), ("final", 6), ("end", 6)],
    ]


def test_what_is_on_the_disk_at_each_event(configure, tmp_path):
    run = tmp_path / "run"
    seen = {}

    def look(event):
        saved = {name: read_adapter(run / name).about["step"] for name in ("best", "final") if (run / name).exists()}
        checkpoints = [read_checkpoint(path).step for path in sorted(run.glob("checkpoints/step_*"))]
        seen[name_of(event)] = len(metrics(run, "step")), saved, checkpoints
        assert all((run / name).exists() for name in ("report.html", "run_config.json", "run_info.json"))

    train(configure(**SETTINGS), listeners=[look])
    assert seen["start", 0] == (0, {}, [])
    assert seen["step", 4] == (5, {"best": 2}, [])
    assert seen["validation", 4] == (6, {"best": 2}, [])
    assert seen["best", 4] == (6, {"best": 4}, [])
    assert seen["checkpoint", 4] == seen["epoch", 4] == (6, {"best": 4}, [4])
    assert seen["final", 6] == seen["end", 6] == (9, {"best": 6, "final": 6}, [4, 6])


@pytest.mark.parametrize("answered", ["step", "validation", "best", "checkpoint", "epoch"])
def test_a_stop_ends_the_run_at_the_step_of_the_event(configure, tmp_path, answered):
    result = train(configure(**SETTINGS), listeners=[lambda event: name_of(event) == (answered, 4)])
    assert (result.steps, result.finished) == (4, False) and checkpoint_steps(tmp_path / "run") == [4]
