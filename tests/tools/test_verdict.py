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
import re
from dataclasses import replace
from pathlib import Path

import pytest

from acestep_lora.tools.report.banner import headline, verdict_box
from acestep_lora.tools.report.curves import gain_plot, training_loss_plot
from acestep_lora.tools.report.history import History, Save, Validation
from acestep_lora.tools.report.verdict import advice, planning, verdict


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
        ("overfit", 20, "A clear gain", "A trend takes two validations"),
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


def with_saves(history, **steps):
    history.saves = lambda: [Save(step, history.folder / folder) for folder, step in steps.items()]
    return history


def with_hinted_gain(history, gain):
    """A gain under hints at every validation, with a noise of 0.1%."""
    for place, plain in enumerate(history.validations):
        hinted = Validation(plain.step, 1 - gain, 1.0, {}, {}, 0.0005)
        history.validations[place] = replace(plain, hinted=hinted)
    return history


def test_two_validations_side_by_side_show_no_trend():
    history = recorded("small_gain")
    last = history.validations[-1]
    history.validations = [replace(last, step=last.step - 1), last]
    assert verdict(history).startswith("A clear gain")


@pytest.mark.parametrize(
    ("info", "settings", "is_trusted"),
    [
        ({}, {}, True),
        ({}, {"init_from": "earlier/final"}, False),  # as the first releases stored it
        ({"split_is_trusted": True}, {"init_from": "earlier/final"}, True),
        ({"split_is_trusted": False}, {}, False),
    ],
)
def test_a_gain_on_songs_that_may_have_been_learned_is_not_trusted(info, settings, is_trusted):
    history = with_saves(recorded("small_gain"), final=200)
    history.info |= info
    history.settings |= settings
    assert ("Still improving" in verdict(history)) == is_trusted
    assert ("cannot be trusted" in verdict(history)) != is_trusted
    assert advice(history).startswith("Load" if is_trusted else "Choose a save by ear")
    assert headline(history).tone == ("good" if is_trusted else "mixed")
    assert ("not to be trusted" in gain_plot(history)) != is_trusted


def test_harm_is_told_also_where_the_split_is_not_trusted():
    history = recorded("memorised")
    history.info["split_is_trusted"] = False
    assert verdict(history).startswith("Harmful") and "cannot be trusted" in verdict(history)
    assert headline(history).tone == "harmful"


@pytest.mark.parametrize(
    ("name", "until", "text"),
    [
        ("small_gain", None, "✓ Better than the base model"),
        ("low_rate", None, "? No clear gain"),
        ("overfit", 80, "! Past its best"),
        ("overfit", None, "✕ Step 240 is worse than the base model"),
        ("memorised", None, "✕ Step 200 is worse than the base model"),
    ],
)
def test_the_headline_tells_runs_apart_without_colour(name, until, text):
    assert f"<h2>{text}</h2>" in verdict_box(recorded(name, until))


@pytest.mark.parametrize(
    ("name", "hinted_gain", "ending", "planner"),
    [
        ("small_gain", 0.01, "1.00% below the base model's (noise ±0.10%): a clear gain.", "may be on or off"),
        ("small_gain", 0.0007, "0.07% below the base model's (noise ±0.10%): no clear gain.", "may be on or off"),
        ("small_gain", -0.01, "1.00% above the base model's (noise ±0.10%): harmful.", "with planning off"),
        ("memorised", 0.01, "a clear gain.", "with planning on"),
    ],
)
def test_the_verdict_speaks_of_both_modes(name, hinted_gain, ending, planner):
    history = with_hinted_gain(with_saves(recorded(name), final=200), hinted_gain)
    history.settings["hint_ratio"] = 0.5
    assert "the held-out loss without hints is" in verdict(history) and verdict(history).endswith(ending)
    assert planner in planning(history) and verdict_box(history).count(planner) == 1
    assert (headline(history).tone == "good") == (planner == "may be on or off")
    assert re.findall(r'<polyline class="(\w+)"', gain_plot(history)) == ["main", "other"]


def test_the_gain_plot_marks_harm_and_the_advised_save():
    figure = gain_plot(with_saves(recorded("overfit"), best=20, final=240))
    assert "worse than the base model" in figure and ">best/</text>" in figure and "final/" not in figure


def test_the_plot_shows_the_fall_that_the_verdict_judged():
    """The later steps draw harder times, so that the raw loss rises while the adapter learns."""
    rng = random.Random(0)
    draws = []
    for step in range(400):
        t = 0.9 if rng.random() < 0.2 + 0.6 * step / 400 else 0.3
        draws.append([["song", t, 3 * t - 0.2 * step / 400 + rng.gauss(0, 0.01)]])
    history = history_of(draws, [], 400)
    assert sum(own[0][2] for own in draws[-100:]) > sum(own[0][2] for own in draws[:100])
    assert verdict(history).startswith("Still improving")
    lines = re.findall(r'<polyline class="\w+" points="(.*?)"', training_loss_plot(history))
    curve, first, last = ([float(point.split(",")[1]) for point in line.split()] for line in lines)
    assert last[0] - first[0] > 50  # pixels downwards
    assert sum(curve[:100]) / 100 == pytest.approx(first[0], abs=3)
    assert sum(curve[-100:]) / 100 == pytest.approx(last[0], abs=3)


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


def test_without_validation_a_rising_loss_is_no_save_to_load_unheard():
    history = with_saves(recorded("overfit"), final=240)
    history.validations.clear()
    assert (headline(history).text, advice(history)) == ("? Not validated", "Load final/ (step 240).")
    history.steps = [line | {"step": step} for step, line in enumerate(reversed(history.steps), 1)]
    assert (headline(history).tone, advice(history)) == ("harmful", "Listen before you use final/ (step 240).")
