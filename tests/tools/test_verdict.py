"""The verdict, on runs of the tiny model and on histories of a small model that has learned music.

Each of those held out 4 songs and trained on windows of 5 s. `draws` has [song, time, loss] for each step.

low_rate    LoRA at 1e-6, on 20 songs
small_gain  LoRA at 1e-4, on 20 songs: the weakest of three seeds
levelled    LoKr at 1e-3, on 20 songs
overfit     LoRA with MLP targets at 5e-4, on 3 songs
memorised   LoRA with MLP targets at 1e-2, on 3 songs
"""

import json
import math
from pathlib import Path

import pytest

from acestep_lora import RunError, train
from acestep_lora.acestep_lora import flow_loss
from acestep_lora.tools.synthetic import write_songs
from helpers import (
    FOREIGN,
    Foreign,
    Page,
    metrics,
    one_line,
    posix_only,
    printed_commands,
    same_adapter,
    stop_after,
    turning_bad,
)
from loaders import write_random_adapter

BY_EAR = "The last save has learned the songs more closely, which some prefer, so choose by ear."


@pytest.fixture
def told(cli, tmp_path):
    """What `inspect --json` says of a run, once the page, `report` and `inspect` are known to say the same."""

    def of(name="run"):
        facts = json.loads(cli("inspect", tmp_path / name, "--json").out)
        assert facts["next_steps"]
        parts = [*facts["verdict"].split(". ", 1), facts["advice"]]
        parts += [f"{step['purpose']} {step['command']}" for step in facts["next_steps"]]
        for text in (
            cli("report", tmp_path / name).out,
            cli("inspect", tmp_path / name).out,
            Page(tmp_path / name).text,
        ):
            assert not [part for part in parts if one_line(part) not in one_line(text)]
        return facts

    return of


@pytest.fixture
def recorded(told, tmp_path):
    """Lays a history out as a finished run's folder."""

    def run(name, info=None, settings=None, change=lambda line: line):
        stored = json.loads((Path(__file__).with_name("histories") / f"{name}.json").read_text())
        steps = [
            {"step": step, "epoch": 1, "loss": 0, "seconds": 1, "draws": own}
            for step, own in enumerate(stored["draws"], 1)
        ]
        best = min(stored["validations"], key=lambda line: line["val_loss"])
        folder = tmp_path / "run"
        for save, step in (("best", best["step"]), ("final", len(steps))):  # as a release wrote them
            write_random_adapter(folder / save, "lora", about={"step": step, "settings": settings or {}})
        lines = [*steps, *map(change, stored["validations"])]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        (folder / "run_config.json").write_text(json.dumps(settings or {}))
        usual_info = {"base_model": {"name": "small"}, "total_steps": len(steps), "songs": []}
        (folder / "run_info.json").write_text(json.dumps(usual_info | (info or {})))
        return told()

    return run


def as_first_release(line):
    return {name: value for name, value in line.items() if name != "gain_error"}


@pytest.mark.parametrize("change", [dict, as_first_release])
@pytest.mark.parametrize(
    ("name", "beginning", "advice"),
    [
        ("low_rate", "No clear gain", "The recommended save, of step 80, is not exported yet."),
        (
            "small_gain",
            "Better than the base model. At step 200 the held-out loss is 0.28% below",
            "The recommended save, of step 200, is not exported yet.",
        ),
        ("levelled", "Better than the base model.", "The recommended save, of step 200, is not exported yet."),
        (
            "overfit",
            "Better than the base model. At step 20 ",
            f"The recommended save, of step 20, is not exported yet. {BY_EAR}",
        ),
        ("memorised", "Worse than the base model", "No save is recommended."),
    ],
)
def test_the_verdict_on_a_real_run(recorded, name, beginning, advice, change):
    facts = recorded(name, change=change)
    assert facts["verdict"].startswith(beginning)
    assert facts["advice"] == advice


def test_a_gain_within_its_noise_is_not_clear(recorded):
    facts = recorded("small_gain", change=lambda line: line | {"gain_error": 0.002 * line["base_val_loss"]})
    assert facts["verdict"].startswith("No clear gain") and "(noise ±0.40%)" in facts["verdict"]


@pytest.mark.parametrize(
    ("info", "settings", "is_trusted"),
    [
        ({}, {}, True),
        ({}, {"init_from": "earlier/final"}, False),  # as the first releases stored it
        ({"split_is_trusted": True}, {"init_from": "earlier/final"}, True),
        ({"split_is_trusted": False}, {}, False),
    ],
)
def test_a_split_that_is_not_known_to_be_clean_is_said(recorded, info, settings, is_trusted):
    verdict = recorded("small_gain", info, settings)["verdict"]
    assert verdict.startswith(
        "Better than the base model." if is_trusted else "Better than the base model on songs that it may"
    )
    assert ("not known to be clean" in verdict) != is_trusted


def test_going_on_from_an_adapter_keeps_the_split_clean_only_if_its_songs_are_known(fit, told, tmp_path):
    settings = {"val_split": 0.2, "max_steps": 2}
    fit("foreign", init_from=write_random_adapter(tmp_path / "theirs", "lora"), **settings)
    assert "not known to be clean" in told("foreign")["verdict"]
    fit("first", **settings)
    fit("second", init_from=tmp_path / "first/export/first", **settings)
    assert told("second")["verdict"].startswith("Better than the base model. ")


@pytest.mark.parametrize(
    ("name", "hinted_gain", "headline", "planner"),
    [
        ("small_gain", 0.01, "Better", "may be on or off"),
        ("small_gain", -0.01, "Better", "It does harm with hints. Turn planning off"),
        ("memorised", 0.01, "Better", "It does harm without hints. Leave planning on"),
        ("memorised", -0.01, "Worse", None),
    ],
)
def test_harm_in_one_mode_is_advice_to_play_in_the_other(recorded, name, hinted_gain, headline, planner):
    hinted = {"hinted_val_loss": 1 - hinted_gain, "hinted_base_val_loss": 1, "hinted_gain_error": 0.0005}
    facts = recorded(name, settings={"hint_ratio": 0.5}, change=lambda line: line | hinted)
    assert facts["verdict"].startswith(headline) and "With hints it is 1.00%" in facts["verdict"]
    assert planner in facts["planner"] if planner else facts["planner"] is facts["advised_save"] is None


def test_a_measurement_on_learned_songs_is_called_that(fit, told, tmp_path):
    fit(val_split=0, val_every=3)
    verdict = told()["verdict"]
    assert verdict.startswith("Better than the base model on songs that it learned. At step 6 the loss on learned")
    assert "and not overfitting" in verdict and "Gain on learned songs" in Page(tmp_path / "run").text


def test_a_run_without_validation_claims_nothing(configure, fit, told):
    train(configure(), listeners=[stop_after(1)])
    assert told()["advised_save"] is None
    fit(resume_from="latest")
    facts = told()
    assert facts["verdict"].startswith("Not measured") and "recommended save, of step 6." in facts["advice"]


@pytest.mark.parametrize(("song_count", "loss"), [(10, "the held-out loss"), (3, "the loss on learned songs")])
def test_a_long_run_that_blows_up_early_hands_over_nothing(configure, told, capsys, tmp_path, song_count, loss):
    songs = write_songs(tmp_path / "short", [8] * song_count, 64)
    settings = {"max_steps": 1000, "epochs": None, "gradient_accumulation": 1, "lr": 100}
    assert train(configure(tensor_dir=songs, **FOREIGN, **settings), Foreign()).adapter_path is None
    losses = [line["loss"] for line in metrics(tmp_path / "run")]
    assert sum(losses[-250:]) < sum(losses[:250])  # by its training loss it is "still improving"
    assert "\n\nWorse than the base model" in capsys.readouterr().out
    assert len(losses) == 1000 and not (tmp_path / "run/export").exists()
    facts = told()
    assert facts["verdict"].startswith("Worse than the base model") and loss in facts["verdict"]
    assert facts["advised_save"] is None and "✕ Worse" in Page(tmp_path / "run").text


def test_a_ruined_final_is_no_rival_of_an_early_best(configure, told):
    steps = []

    def down_then_up(*arguments):
        loss = flow_loss(*arguments)
        return 2 * loss.detach() - loss if len(steps) >= 12 else loss  # the same value, with the gradient reversed

    config = configure(val_split=0.2, val_every=12, max_steps=48)
    train(config, loss=down_then_up, listeners=[lambda event: steps.extend([1] * (event["event"] == "step"))])
    facts = told()
    assert facts["advice"].startswith("The export holds the recommended save, of step 12. Official app")
    assert facts["verdict"].startswith("Better") and facts["verdict"].endswith("after step 12 did damage.")
    assert "--lr 0.0003" in facts["next_steps"][-1]["command"]


def test_damage_is_called_damage_although_an_early_save_did_none(recorded):
    def ruined(line):
        gain = 0.0001 if line["step"] == 20 else -0.21
        return line | {"val_loss": (1 - gain) * line["base_val_loss"]}

    facts = recorded("overfit", settings={"lr": 0.01, "tensor_dir": "tensors"}, change=ruined)
    assert facts["verdict"].startswith("Worse than the base model") and "did damage" in facts["verdict"]
    assert facts["advice"] == "No save is worth using."
    (step,) = facts["next_steps"]
    assert step["command"].endswith("--lr 0.0003")


@posix_only
def test_the_next_steps_of_a_tensor_run_work_when_pasted(configure, cli, told, tmp_path):
    def paste_the_last_step():
        (words,) = printed_commands(told()["next_steps"][-1]["command"])
        assert cli(*words).status == 0

    train(configure(val_split=0.2), listeners=[stop_after(2)])
    paste_the_last_step()
    assert told()["step"] == 4
    paste_the_last_step()
    assert told()["step"] == 8

    train(configure(val_split=0.2, overwrite=True), **turning_bad(0))
    paste_the_last_step()
    assert json.loads((tmp_path / "run_2/run_config.json").read_text())["lr"] == 3e-4


def test_a_lost_line_cannot_make_a_harmful_save_pass(configure, told, tmp_path):
    train(configure(val_split=0.2, val_every=2), **turning_bad(0))
    log = tmp_path / "run/metrics.jsonl"
    log.write_text("".join(line for line in log.read_text().splitlines(True) if "val_loss" not in line))
    facts = told()
    assert facts["verdict"].startswith("Worse than the base model") and facts["advised_save"] is None


def test_a_finished_run_that_drops_its_average_measures_the_other_weights(fit, told, cli, tmp_path):
    settings = {"val_split": 0.2, "val_every": 2}
    fit(ema_decay=0.99, **settings)
    averaged = told()["verdict"]
    fit(resume_from="latest", **settings)
    fit("never_averaged", **settings)
    assert told()["verdict"] == told("never_averaged")["verdict"] != averaged
    assert same_adapter(tmp_path / "run/export/run", tmp_path / "never_averaged/final")


def test_a_failed_run_shows_the_failure_first_and_gives_no_advice(configure, fit, told, cli, tmp_path):
    run = tmp_path / "run"
    settings = {"val_split": 0.2, "val_every": 1, "epochs": 6}

    def diverging(*arguments):
        return flow_loss(*arguments) * (math.nan if (run / "best").exists() else 1)

    with pytest.raises(RunError):
        train(configure(**settings), loss=diverging)
    assert "✕ The run failed" in Page(run).text and not (run / "export").exists()
    assert one_line(cli("inspect", run).out).startswith("The run failed. After step 1: training diverged")
    facts = told()
    assert (facts["advice"], facts["advised_save"], facts["planner"]) == ("No save is recommended.", None, None)
    status, _, err = cli("convert", run, tmp_path / "out")
    assert status == 2 and "failed" in err and str(run / "best") in err

    fit(resume_from="latest", **settings)
    assert told()["verdict"].startswith("Better")


def test_an_adapter_whose_every_validation_overflows_is_not_handed_over(configure, tmp_path):
    with pytest.raises(RunError, match="no validation of the adapter was finite"):
        train(configure(lr=1e30, max_steps=1, val_every=1))
    assert not (tmp_path / "run/final").exists() and not (tmp_path / "run/export").exists()
