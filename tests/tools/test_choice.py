"""`--adapter A [B ...] --strength S [S ...]`, and the save that a run's folder stands for."""

import json

import pytest

from acestep_lora import InputError, train
from acestep_lora.acestep_lora import flow_loss
from acestep_lora.tools.adapters.choice import add_adapter_flags, chosen_adapters, shared_base_model
from acestep_lora.tools.arguments import command_parser
from helpers import Page, same_adapter, snapshot, stop_after
from loaders import write_random_adapter


@pytest.fixture
def choose(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_random_adapter(tmp_path / "a", "lora")
    write_random_adapter(tmp_path / "b", "lokr", about={"base_model": {"name": "acestep-v15-xl-base"}})
    write_random_adapter(tmp_path / "c", "dora", about={"base_model": {"name": "acestep-v15-turbo"}})
    parser = command_parser("test", None)
    add_adapter_flags(parser, required=False)
    return lambda line: chosen_adapters(parser.parse_args(line.split()))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--adapter a b", {"a": 1, "b": 1}),
        ("--adapter a b --strength 0.5", {"a": 0.5, "b": 0.5}),
        ("--adapter a b --strength 0 -0.5", {"a": 0, "b": -0.5}),
        ("--adapter a --strength 2 --adapter b --strength 3", {"b": 3}),
    ],
)
def test_each_adapter_gets_its_strength(choose, capsys, line, expected):
    assert {adapter.path.name: adapter.strength for adapter in choose(line)} == expected
    assert ("takes its last value" in capsys.readouterr().err) == (line.count("--adapter") > 1)


@pytest.mark.parametrize("line", ["--strength 0", "--adapter a --strength 1 2", "--adapter a b c --strength 1 2"])
def test_strengths_that_do_not_match_are_refused(choose, line):
    with pytest.raises(InputError, match="--strength"):
        choose(line)


def test_the_base_is_the_one_that_the_adapters_agree_on(choose, install, xl_model):
    assert shared_base_model(choose("--adapter a b"), None, str(install)).path == xl_model
    assert shared_base_model(choose("--adapter b c"), "xl-base", str(install)).path == xl_model
    with pytest.raises(InputError, match="different models"):
        shared_base_model(choose("--adapter b c"), None, str(install))


def uphill(prediction, target, t):
    return -flow_loss(prediction, target, t)


@pytest.fixture
def commands(audio_install, songs, tmp_path):
    """Each command that takes an adapter, with a folder of its own for what it writes."""

    def given(adapter, into):
        out = tmp_path / into
        prompt = ["--caption", "a", "--duration", 1, "--steps", 1, "--precision", "fp32"]
        return [
            ["convert", adapter, out / "converted"],
            ["convert", adapter, out / "one.safetensors", "--for", "comfyui"],
            ["merge", "--adapter", adapter, "--output-dir", out / "merged"],
            ["mix", "--adapter", adapter, "--output-dir", out / "mixed"],
            ["sample", "--adapter", adapter, "--output", out / "a.wav", *prompt],
            ["score", "--adapter", adapter, "--tensor-dir", songs, "--precision", "fp32"],
        ]

    return given


def test_every_command_takes_the_advised_save(configure, cli, commands, tmp_path):
    run = tmp_path / "run"
    steps = []

    def down_then_up(*arguments):
        return (uphill if len(steps) >= 2 else flow_loss)(*arguments)

    def count(event):
        steps.extend([event] if event["event"] == "step" else [])

    config = configure(val_split=0.2, val_every=2, max_steps=12)
    assert train(config, loss=down_then_up, listeners=[count]).adapter_path == run / "best"
    for words in commands(run, "of_run"):
        status, out, _ = cli(*words)
        assert status == 0 and "Taking best/ of" in out and "Better than the base model" in out
    for words in commands(run / "best", "of_best"):
        assert cli(*words).status == 0
    assert snapshot(tmp_path / "of_run") == snapshot(tmp_path / "of_best")
    assert json.loads(cli("inspect", run, "--json").out)["advised_save"] == str(run / "best")
    assert "recommended save, of step 2." in Page(run).text and same_adapter(run / "export/run", run / "best")


def test_a_run_of_harmful_saves_is_refused_but_a_named_save_is_taken(configure, cli, commands, tmp_path):
    run = tmp_path / "run"
    assert train(configure(val_split=0.2, val_every=2), loss=uphill).adapter_path is None
    for words in commands(run, "out"):
        status, _, err = cli(*words)
        assert status == 2 and "worse than the base model" in err
    assert not (tmp_path / "out").exists()
    assert cli("convert", run / "final", tmp_path / "out").status == 0


def test_a_damaged_history_does_not_cost_the_adapter(fit, cli, tmp_path):
    fit(max_steps=1)
    (tmp_path / "run/run_config.json").write_text("damaged")
    assert cli("convert", tmp_path / "run", tmp_path / "out").status == 0


def test_the_save_that_another_trainers_run_stands_for_is_named(cli, tmp_path):
    write_random_adapter(tmp_path / "theirs/final/adapter", "lora")
    assert "Taking final/adapter/ of" in cli("convert", tmp_path / "theirs", tmp_path / "out").out


def test_an_unfinished_run_is_refused_with_a_save_to_name(configure, cli, tmp_path):
    checkpoint = train(configure(), listeners=[stop_after(1)]).adapter_path
    status, _, err = cli("convert", tmp_path / "run", tmp_path / "out")
    assert status == 2 and "has not finished" in err and str(checkpoint) in err
