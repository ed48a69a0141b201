"""`--adapter A [B ...] --strength S [S ...]`, and the save that a run's folder stands for."""

import shutil

import pytest

from acestep_lora import InputError, train
from acestep_lora.tools.adapters.choice import add_adapter_flags, chosen_adapters, note_on_choice, shared_base_model
from acestep_lora.tools.adapters.reading import read_adapter
from acestep_lora.tools.arguments import command_parser
from helpers import Page, stop_after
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
    return -(prediction - target).square().mean((1, 2))


def test_every_command_tells_the_verdicts_story_and_takes_final(configure, cli, capsys, tmp_path):
    run = tmp_path / "run"
    train(configure(val_split=0.2, val_every=1), loss=uphill)
    closing = capsys.readouterr().out
    advice = "the least harmful is best/ (step 1)."
    assert advice in closing and "Load this folder" not in closing and advice in Page(run).text
    commands = [
        ["inspect", run],
        ["convert", run, tmp_path / "converted"],
        ["convert", run, tmp_path / "one.safetensors", "--for", "comfyui"],
        ["merge", "--adapter", run, "--output-dir", tmp_path / "merged"],
        ["mix", "--adapter", run, "--output-dir", tmp_path / "mixed"],
    ]
    for words in commands:
        status, out, _ = cli(*words)
        assert status == 0 and "Taking final/ (step 4)" in out and advice in out and f"name {run / 'best'}" in out
    assert read_adapter(tmp_path / "converted").about["step"] == 4
    assert "Taking" not in cli("convert", run / "best", tmp_path / "chosen").out


def test_where_final_is_advised_the_other_save_is_still_named(fit, tmp_path):
    fit(val_split=0.2, val_every=2)
    note = note_on_choice(tmp_path / "run")
    assert note.startswith("Taking final/ (step 4)") and note.endswith(
        "Load final/ (step 4). It also has best/ (step 4)."
    )
    (tmp_path / "run/run_config.json").write_text("damaged")
    assert note_on_choice(tmp_path / "run").endswith("run. It also has best/ (step 4).")


def test_another_trainers_run_names_both_saves(tmp_path):
    shutil.copytree(write_random_adapter(tmp_path / "final/adapter", "lora"), tmp_path / "best")
    assert note_on_choice(tmp_path) == f"Taking final/ of {tmp_path}. It also has best/."


def test_an_unfinished_run_is_refused_with_a_save_to_name(configure, cli, tmp_path):
    checkpoint = train(configure(), listeners=[stop_after(1)]).adapter_path
    status, _, err = cli("convert", tmp_path / "run", tmp_path / "out")
    assert status == 2 and "has not finished" in err and str(checkpoint) in err
