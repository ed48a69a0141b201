import dataclasses
import json
import random

import pytest

from acestep_lora import InputError, TrainConfig
from acestep_lora.cli import COMMANDS, parse_flags, shell_line
from helpers import same_adapter

VALUES = {
    "rank": [1, 32],
    "lr": [1e-5, 0.5, 1],
    "adapter_type": ["lora", "lokr"],
    "target_modules": [["q_proj"], ["k_proj", "o_proj"]],
    "gradient_checkpointing": [True, False],
    "layers": ["0-11,20", "3"],
    "output_dir": ["D:\\new\\мои песни", "a b", "#1 = x"],
    "ema_decay": [0, 0.99],
}


def test_the_defaults():
    config = dataclasses.asdict(parse_flags(["--tensor-dir", "x"]))
    expected = {"model": "turbo", "output_dir": "lora_output", "rank": 64, "alpha": 128, "dropout": 0.1, "seed": 42}
    expected |= {"gradient_accumulation": 4, "epochs": 100, "warmup_steps": 100, "save_every": 10, "keep_states": 3}
    expected |= {"gradient_checkpointing": None, "compile": False, "lokr_factor": -1, "weight_decay": 0.01}
    assert {name: config[name] for name in expected} == expected


def test_aliases_repeats_and_the_other_adapters_flags():
    words = "--dataset-dir x --model-variant base --learning-rate 1 --lr 2 --lokr-factor 4 --no-gradient-checkpointing"
    expected = TrainConfig(tensor_dir="x", model="base", lr=2, lokr_factor=4, gradient_checkpointing=False)
    assert parse_flags(words.split()) == expected


@pytest.mark.parametrize("seed", range(40))
def test_any_way_of_saving_a_config_equals_the_settings(tmp_path, seed):
    rng = random.Random(seed)
    settings = {"tensor_dir": "x"} | {name: rng.choice(VALUES[name]) for name in rng.sample(sorted(VALUES), 5)}
    path = tmp_path / rng.choice(["a.toml", "a.json", "a.JSON", "a.toml.txt"])
    text = "\n\n".join(f"{name} = {json.dumps(one, ensure_ascii=False)} # a note" for name, one in settings.items())
    text = text if "toml" in path.name else json.dumps(settings, indent=2, ensure_ascii=False)
    path.write_text(text, encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16"]), newline=rng.choice(["\n", "\r\n"]))
    assert parse_flags(["--config", str(path)]) == TrainConfig(**settings)
    assert parse_flags(["--rank", "7", "--config", str(path)]) == TrainConfig(**settings | {"rank": 7})

    name = rng.choice(sorted(VALUES))
    path.write_text(json.dumps(settings | {name: rng.choice([{"a": 1}, [[1]], ""])}))
    with pytest.raises(InputError, match=f"{path.name}: --{name.replace('_', '-')}"):
        parse_flags(["--config", str(path)])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--rnak 4", "nearest valid one is --rank"),
        ("--rank 0", "at least 1"),
        ("--rank 1.5", "a whole number"),
        ("--lr nan", "a number"),
        ("--dropout 1", "below 1"),
        ("--precision bf61", "nearest valid one is bf16"),
        ("--layers first", "like 0-11,20"),
        ("--device cuda:99", "cuda:99"),
        ("--early-stop-patience 2", "--val-split"),
        ("--loss-fn huber", "--loss-fn huber would change the result"),
        ("--lokr-use-scalar", "--lokr-use-scalar"),
    ],
)
def test_a_wrong_flag_is_named(cli, flags, words, message):
    status, _, err = cli(*flags, *words.split())
    assert status == 2 and message in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epocs = 3", "nearest valid one is epochs"),
        ('tensor_dir = "D:\\tensors"', "backslash"),
        ("rank: 4", "not valid TOML"),
    ],
)
def test_a_wrong_config_is_named(cli, tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    status, _, err = cli("--config", tmp_path / "c.toml")
    assert status == 2 and "c.toml" in err and message in err


def test_flags_without_meaning_get_a_note(cli, flags):
    status, out, _ = cli(*flags, "--num-workers", 4, "--offload-encoder", "--scheduler-type", "cosine")
    assert status == 0 and "--num-workers has no meaning" in out and "--offload-encoder has no meaning" in out


def test_a_runs_config_repeats_the_run(cli, flags, tmp_path):
    cli(*flags, "--seed", 3, "--overwrite")
    assert cli("--config", tmp_path / "run/run_config.json").status == 2
    assert cli("--config", tmp_path / "run/run_config.json", "--output-dir", tmp_path / "again").status == 0
    assert same_adapter(tmp_path / "run", tmp_path / "again")


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help(cli, capsys, command):
    with pytest.raises(SystemExit, match="0"):
        cli(*command, "--help")
    assert capsys.readouterr().out.startswith(" ".join(["usage: acestep-lora", *command]))


def test_a_wrong_command(cli):
    assert "nearest valid one is prepare" in cli("prepair").err
    assert "--tensor-dir is required" in cli().err


def test_a_printed_command_keeps_text_as_text():
    assert shell_line(["run", "a b;c"]) in ("run 'a b;c'", 'run "a b;c"')


@pytest.mark.parametrize(
    ("words", "extra"),
    [("--tensorboard", "tensorboard"), ("--optimizer-type adamw8bit", "8bit"), ("--sample-every 1", "audio")]
    + [("prepare a --tensor-dir b", "audio"), ("sample --caption a --output b.wav", "audio")],
)
def test_a_missing_extra_says_how_to_install_it(cli, flags, monkeypatch, words, extra):
    monkeypatch.setattr("importlib.util.find_spec", lambda name, package=None: None)
    status, _, err = cli(*words.split(), *(flags if words.startswith("-") else []))
    assert status == 2 and f'pip install ".[{extra}]"' in err
