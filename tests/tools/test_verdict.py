"""Verdicts on the histories of real runs, on a small model that has learned music (see docs/recipes.md).

Each held out 4 songs and trained on windows of 5 s. `draws` has [song, time, loss] for each step.

low_rate    LoRA at 1e-6, on 20 songs
small_gain  LoRA at 1e-4, on 20 songs: the weakest of three seeds
levelled    LoKr at 1e-3, on 20 songs
overfit     LoRA with MLP targets at 5e-4, on 3 songs
memorised   LoRA with MLP targets at 1e-2, on 3 songs
"""

import json
import random
from pathlib import Path

import pytest

from acestep_lora.tools.report.history import History, Save, Validation
from acestep_lora.tools.report.page import gain_plot
from acestep_lora.tools.report.verdict import advice, verdict


def history_of(draws, validations, total_steps):
    steps = [{"step": step, "draws": own} for step, own in enumerate(draws, 1)]
    return History(Path("run"), {"total_steps": total_steps}, {}, steps, [Validation.of(line) for line in validations])


def recorded(name, until=None, as_last_release=False):
    stored = json.loads((Path(__file__).with_name("histories") / f"{name}.json").read_text())
    draws = stored["draws"][:until]
    validations = [line for line in stored["validations"] if line["step"] <= len(draws)]
    if as_last_release:
        for line in validations:
            del line["gain_error"]
    return history_of(draws, validations, len(stored["draws"]))


@pytest.mark.parametrize("as_last_release", [False, True])
@pytest.mark.parametrize(
    ("name", "until", "beginning", "remedy"),
    [
        ("low_rate", None, "Barely changing", "raise --lr"),
        ("small_gain", None, "Still improving: the held-out loss is 0.28% below", "More epochs"),
        ("levelled", None, "Levelled off since step 100", "0.28% below"),
        ("overfit", 20, "Still improving", "More epochs"),
        ("overfit", 80, "Overfitting since step 20:", "Add songs"),
        ("overfit", None, "Overfitting since step 20, and now harmful", "Add songs"),
        ("memorised", 40, "Harmful", "rate is likely too high"),
        ("memorised", None, "Harmful: the held-out loss is 12.02% above", "memorising its songs"),
    ],
)
def test_the_verdict_on_a_real_run(name, until, beginning, remedy, as_last_release):
    text = verdict(recorded(name, until, as_last_release))
    assert text.startswith(beginning) and remedy in text


def test_the_training_loss_tells_why_there_is_no_gain():
    fitting = recorded("overfit", 100)
    del fitting.validations[0]  # the only one with a clear gain
    assert verdict(fitting).startswith("Overfitting: the training loss fell")
    fitting.steps = recorded("small_gain", 100).steps
    assert verdict(fitting).startswith("No clear gain")
    fitting.info["total_steps"] = 1000
    assert verdict(fitting).startswith("Too early")


def test_a_gain_that_is_lost_while_the_training_loss_rises_is_no_overfitting():
    history = recorded("overfit")
    history.steps.reverse()
    assert verdict(history).startswith("Unstable since step 20")


@pytest.mark.parametrize(
    ("name", "saves", "expected"),
    [
        ("overfit", {20: "best", 240: "final"}, "Load best/ (step 20)."),
        ("overfit", {15: "early", 20: "best", 25: "late"}, "Load best/ (step 20)."),
        ("overfit", {45: "early", 240: "final"}, "clearly beats the base model on the held-out songs; the one to try"),
        ("small_gain", {100: "early", 200: "final"}, "Load final/ (step 200)."),
        ("memorised", {40: "best", 200: "final"}, "No saved adapter beats the base model"),
    ],
)
def test_the_folder_to_load(name, saves, expected):
    history = recorded(name)
    history.saves = lambda: [Save(step, history.folder / folder) for step, folder in saves.items()]
    assert expected in advice(history)


def test_a_real_gain_fills_its_plot():
    figure = gain_plot(recorded("small_gain"))
    assert ">0</text>" in figure and ">0.5</text>" in figure and ">0.6</text>" not in figure


def test_training_loss_alone_does_not_deny_a_real_gain():
    history = recorded("small_gain")
    history.validations.clear()
    assert verdict(history).startswith("Cannot tell") and "--val-split" in verdict(history)


@pytest.mark.parametrize(
    ("trend", "beginning"),
    [
        (lambda x: 0, "Cannot tell"),
        (lambda x: -0.1 * x, "Still improving"),
        (lambda x: -min(x, 0.2), "Levelled off"),
        (lambda x: 0.1 * x, "Unstable"),
    ],
)
def test_the_verdict_on_training_loss_sees_through_times_and_songs(trend, beginning):
    rng = random.Random(0)
    draws = []
    for step in range(800):
        song = rng.randrange(3)
        t = rng.choice([0.3, 0.5, 0.9])
        draws.append([[song, t, 3 * t + 0.2 * song + trend(step / 800) + rng.gauss(0, 0.03)]])
    assert verdict(history_of(draws, [], 800)).startswith(beginning)
    assert verdict(history_of(draws[:9], [], 800)).startswith("Too early")
