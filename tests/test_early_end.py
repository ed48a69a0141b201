"""A run of the default length ends when it has learned."""

import json

import pytest

import acestep_lora
from acestep_lora import Trainer, settings, train
from acestep_lora.checkpoint import Progress
from acestep_lora.tools.synthetic import write_songs
from helpers import metrics, posix_only, printed_commands, resolved, same_adapter, stop_after


@pytest.mark.parametrize(("best", "end"), [(63, 420), (147, 441), (105, 420), (252, 756), (1260, None)])
def test_the_rule_ends_the_runs_of_the_small_music_model_where_the_manual_says(best, end):
    trainer = object.__new__(Trainer)
    trainer.config = resolved(stop_when_learned=True)

    def ends_at(step):
        trainer.progress = Progress(step, validated_step=step // 21 * 21, best_step=min(best, step // 21 * 21))
        return trainer.has_stopped_improving

    assert next(filter(ends_at, range(1, 2001)), None) == end


@pytest.fixture
def default_length(configure, tmp_path, monkeypatch):
    """A default run of 20 updates, whose best validation is at step 2. It may end from step 8 on."""
    monkeypatch.setattr(settings, "DEFAULT_STEPS", 20)
    monkeypatch.setattr(acestep_lora, "LEARNED_AFTER_STEPS", 7)
    line_of = acestep_lora.validation_line
    monkeypatch.setattr(
        acestep_lora, "validation_line", lambda step, *a, **k: line_of(step, *a, **k) | {"val_loss": step / 100}
    )
    songs = write_songs(tmp_path / "short", [8] * 5, 64)
    usual = {"tensor_dir": songs, "epochs": None, "val_split": 0.2, "val_every": 2}
    return lambda name="run", **changes: configure(name, **usual | changes)


@posix_only
def test_it_ends_on_the_schedule_of_the_whole_length_and_its_last_line_trains_on(default_length, cli, capsys, tmp_path):
    events = []
    result = train(default_length(), listeners=[events.append])
    assert (result.steps, result.finished, events[-1]["outcome"]) == (8, True, "stopped_early")
    assert same_adapter(tmp_path / "run/export/run", tmp_path / "run/best")
    train_on = printed_commands(capsys.readouterr().out)[-1]
    assert train(default_length(resume_from="latest")).steps == 8

    assert cli(*train_on).status == 0
    assert train(default_length("typed", epochs=10)).steps == 20
    assert metrics(tmp_path / "run", "step") == metrics(tmp_path / "typed", "step")


@pytest.mark.parametrize(
    "given", [{"max_steps": 20}, {"val_split": 0}, {"stop_when_learned": False}, {"early_stop_patience": 99}], ids=str
)
def test_it_never_cuts_short_what_the_user_asked_for_or_what_is_not_held_out(default_length, given):
    assert train(default_length(**given)).steps >= 20


def test_a_resumed_run_keeps_its_rule(default_length, cli, tmp_path):
    train(default_length(), listeners=[stop_after(3)])
    train(default_length("typed", epochs=10), listeners=[stop_after(3)])
    for name, steps in (("run", 8), ("typed", 20)):
        assert cli("--config", tmp_path / name / "run_config.json", "--resume-from", "latest").status == 0
        assert len(metrics(tmp_path / name)) == steps


def test_a_run_of_a_release_goes_to_its_end(default_length, cli, tmp_path):
    with Trainer(default_length()) as trainer:
        del trainer.record["settings"]["stop_when_learned"]
        trainer.step()
    config_file = tmp_path / "run/run_config.json"
    stored = json.loads(config_file.read_text())
    config_file.write_text(json.dumps(settings.without(stored, ["stop_when_learned"])))
    assert cli("--config", config_file, "--resume-from", "latest").status == 0
    assert len(metrics(tmp_path / "run")) == 20
