import dataclasses
import json
import os
import random
import re
import shlex
import shutil
import signal
import sys

import pytest

from acestep_lora import InputError, TrainConfig, train
from acestep_lora.acestep_lora import resume_advice
from acestep_lora.runtime import Signals, format_command
from acestep_lora.settings import DEFAULT_LR, parse_flags
from acestep_lora.tools.commands import COMMANDS, parse_line
from helpers import ROOT, metrics, posix_only, same_adapter, snapshot, stop_after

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
    expected = {"output_dir": "lora_output", "rank": 64, "alpha": 128, "dropout": 0.1, "seed": 42}
    expected |= {"gradient_accumulation": 4, "warmup_steps": 100, "keep_states": 3}
    expected |= {"gradient_checkpointing": None, "compile": False, "lokr_factor": -1, "weight_decay": 0.01}
    assert {name: config[name] for name in expected} == expected


def test_aliases_repeats_and_the_other_adapters_flags():
    words = "--dataset-dir x --model-variant base --learning-rate 1 --lr 2 --lokr-factor 4 --no-gradient-checkpointing"
    expected = TrainConfig(tensor_dir="x", model="base", lr=2, lokr_factor=4, gradient_checkpointing=False)
    assert parse_line(words.split()) == expected
    assert parse_line(["--tensor-dir", "x", "--blocks-to-swap", "3"]).offload_layers == 3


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
        ("--optimizer-type prodigy --lr 1e-4", "leave --lr out"),
        ("--loss-fn huber", "--loss-fn huber would change the result"),
        ("--adapter-type lokr --lokr-use-scalar", "--lokr-use-scalar"),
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


def test_all_wrong_names_come_at_once_and_only_a_typo_gets_a_suggestion(cli, tmp_path):
    err = cli("--tensor-dir", "x", "--epocs", 3, "--colour=red").err
    assert "--epocs is not a flag (the nearest valid one is --epochs)\n--colour is not a flag\n" in err
    (tmp_path / "c.toml").write_text("colour = 1\nflavour = 2")
    err = cli("--config", tmp_path / "c.toml").err
    assert "colour is not a setting\n" in err and "flavour is not a setting\n" in err
    assert "nearest" not in cli("dance").err


@pytest.mark.parametrize("theirs", ["--bias all", "--preprocess", "--num-devices 2", "--max-latent-length 750"])
def test_what_would_change_the_result_is_refused_without_tools_too(theirs):
    with pytest.raises(InputError, match=theirs.split()[0][2:].replace("-", ".")):
        parse_flags(["--tensor-dir", "x", *theirs.split()])


BEYOND_PYTHON = {
    "deep_list.toml": "rank = " + "[" * 5000 + "]" * 5000,
    "deep_key.toml": "rank" + ".a" * 1200 + " = 1",
    "long.toml": "rank = " + "9" * 5000,
    "long_hex.toml": "rank = 0x" + "f" * 5000,
    "deep.json": '{"rank": ' + "[" * 100_000 + "]" * 100_000 + "}",
    "nearly_too_deep.json": '{"rank": ' + "[" * 900 + "]" * 900 + "}",
    "long.json": '{"rank": ' + "9" * 5000 + "}",
    "list.json": "[]",
}


@pytest.mark.parametrize("name", BEYOND_PYTHON)
def test_a_config_that_is_too_deep_or_too_long_is_wrong_input(cli, tmp_path, name):
    (tmp_path / name).write_text(BEYOND_PYTHON[name])
    status, _, err = cli("--config", tmp_path / name)
    assert status == 2 and f"{name} is not valid" in err


def test_a_flag_of_thousands_of_digits_is_wrong_input(cli):
    status, _, err = cli("--tensor-dir", "x", "--seed", "9" * 5000)
    assert status == 2 and "--seed cannot be" in err


def test_flags_without_meaning_get_a_note(cli, flags):
    status, out, _ = cli(*flags, "--num-workers", 4, "--offload-encoder", "--scheduler-type", "cosine")
    assert status == 0 and "no meaning here: --num-workers, --offload-encoder" in out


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


@pytest.mark.parametrize(
    ("words", "extra"),
    [
        ("--tensorboard", "tensorboard"),
        ("--optimizer-type adamw8bit", "8bit"),
        ("--sample-every 1", "audio"),
        ("--optimizer-type prodigy", "prodigy"),
    ]
    + [("prepare a --tensor-dir b", "audio"), ("sample --caption a --output b.wav", "audio")]
    + [("describe a", "describe")],
)
def test_a_missing_extra_says_how_to_install_it(cli, flags, monkeypatch, words, extra):
    monkeypatch.setattr("importlib.util.find_spec", lambda name, package=None: None)
    status, _, err = cli(*words.split(), *(flags if words.startswith("-") else []))
    assert status == 2 and f'pip install ".[{extra}]"' in err


# A run's own config file


def stored_run(folder, info, **changes):
    """The files of a run of the first release, with other values. `info` is added to its run_info.json."""
    folder.mkdir(parents=True)
    settings = json.loads((ROOT / "tests/format_1/run/run_config.json").read_text())
    settings |= {"output_dir": str(folder), "model": "turbo", "lr": 1e-4, "val_split": 0.2, "val_every": 7}
    (folder / "run_config.json").write_text(json.dumps(settings | changes))
    if info is not None:
        (folder / "run_info.json").write_text(json.dumps({"format_version": 1} | info))
    return ["--config", str(folder / "run_config.json")]


@pytest.mark.operating_system
def test_a_copied_run_resumes_in_the_copy(cli, configure, tmp_path):
    train(configure(epochs=1), listeners=[stop_after(1)])
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    before = snapshot(tmp_path / "run")
    status, out, _ = cli("--config", copy / "run_config.json", "--resume-from", "latest")
    assert status == 0 and f"using {copy}" in out and "after step 1" in out
    assert (copy / "final").is_dir() and snapshot(tmp_path / "run") == before


def test_a_runs_config_serves_another_model_and_adapter(configure, xl_model, tmp_path):
    train(configure(lr=None, max_steps=1, val_split=0.2))
    words = ["--config", tmp_path / "run/run_config.json", "--model", xl_model, "--adapter-type", "lokr"]
    config = parse_flags([*map(str, words), "--val-split", "0"])
    assert (config.lr, config.timestep_mode, config.cfg_ratio, config.val_every) == (None, None, None, None)


def test_only_a_file_that_lies_in_a_run_means_its_folder(tmp_path):
    words = stored_run(tmp_path / "copy", {}, output_dir="original")
    assert parse_flags([*words, "--overwrite"]).output_dir == str(tmp_path / "copy")
    assert parse_flags([*words, "--output-dir", "other"]).output_dir == "other"
    assert parse_flags(stored_run(tmp_path / "notes", None, output_dir="original")).output_dir == "original"


@pytest.mark.parametrize("old", ["/gone/work/", "Q:\\gone\\work\\"])
@pytest.mark.operating_system
def test_inputs_that_moved_with_the_run_are_found(tmp_path, capsys, old):
    moved = {"tensor_dir": "tensors", "preserve_dir": "others", "model": "weights"}
    for name in [*moved.values(), "checkpoints"]:
        (tmp_path / name).mkdir()
    paths = {name: old + place for name, place in moved.items()}
    words = stored_run(tmp_path / "renamed", {}, output_dir=old + "run", checkpoint_dir=old + "lost", **paths)
    config = parse_flags(words)
    assert all(getattr(config, name) == str(tmp_path / place) for name, place in moved.items())
    assert config.checkpoint_dir == old + "lost" and capsys.readouterr().out.count("moved with the run") == 3
    assert parse_flags([*words, "--tensor-dir", "mine"]).tensor_dir == "mine"


def test_an_input_that_is_still_there_is_kept(tmp_path):
    for name in ("old/tensors", "new/tensors"):
        (tmp_path / name).mkdir(parents=True)
    paths = {"output_dir": str(tmp_path / "old/run"), "tensor_dir": str(tmp_path / "old/tensors")}
    assert parse_flags(stored_run(tmp_path / "new/run", {}, **paths)).tensor_dir == paths["tensor_dir"]


def test_what_a_run_records_as_derived_is_derived_again(tmp_path):
    stored_run(tmp_path / "run", {}, lr=3e-4)
    stored = json.loads((tmp_path / "run/run_config.json").read_text())
    info = {"derived": {name: stored[name] for name in ("lr", "timestep_mode", "val_every", "precision")}}
    words = stored_run(tmp_path / "derived", info, lr=3e-4)
    config = parse_flags(words)
    assert (config.lr, config.timestep_mode, config.val_every, config.precision) == (None, None, None, "auto")
    assert config.cfg_ratio == 0
    assert parse_flags([*words, "--lr", "0.5"]).lr == 0.5
    assert parse_flags(stored_run(tmp_path / "edited", info, lr=5e-4)).lr == 5e-4
    assert parse_flags(stored_run(tmp_path / "also_edited", info, precision="fp16")).precision == "fp16"


def test_a_real_runs_config_serves_another_model_and_adapter_type(cli, flags, xl_model, tmp_path):
    cli(*flags, "--val-split", 0.2, "--max-steps", 1)
    changes = ["--model", xl_model, "--adapter-type", "lokr", "--val-split", 0, "--output-dir", tmp_path / "other"]
    assert cli("--config", tmp_path / "run/run_config.json", *changes).status == 0
    used = json.loads((tmp_path / "other/run_config.json").read_text())
    assert (used["timestep_mode"], used["cfg_ratio"], used["lr"]) == ("continuous", 0.15, DEFAULT_LR["lokr"])


# Stopping and resuming


@pytest.mark.operating_system
def test_train_installs_no_handler_and_the_command_removes_its_own(configure, cli, flags):
    before, during = signal.getsignal(signal.SIGINT), []
    train(configure("plain"), listeners=[lambda event: during.append(signal.getsignal(signal.SIGINT))])
    cli(*flags)
    assert set(during) == {before, signal.getsignal(signal.SIGINT)} == {before}
    with pytest.raises(SystemExit, match="130"):  # before training there is nothing to wait for
        Signals().handle(signal.SIGINT, None)


@posix_only
def test_one_request_that_arrives_twice_is_no_second_signal(monkeypatch):
    exits, signals = [], Signals()
    monkeypatch.setattr(os, "_exit", exits.append)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    signals.handle(signal.SIGTERM, None)
    signals.handle(signal.SIGTERM, None)
    signals.asked_at -= 60
    signals.handle(signal.SIGHUP, None)
    assert not exits
    signals.handle(signal.SIGTERM, None)
    assert exits == [143]


def test_a_printed_command_keeps_text_as_text(monkeypatch):
    words = ["C:\\Program Files\\python.exe", "--config", "D:\\Bob's $5 & ’t\\%TEMP%\\run_config.json"]
    monkeypatch.setattr(sys, "platform", "linux")
    assert shlex.split(format_command(words)) == words
    monkeypatch.setattr(sys, "platform", "win32")
    assert format_command(["C:\\python.exe", "--config", "D:\\run"]) == "C:\\python.exe --config D:\\run"
    assert format_command(words).splitlines() == [
        "In PowerShell:",
        r"& 'C:\Program Files\python.exe' '--config' 'D:\Bob''s $5 & ’’t\%TEMP%\run_config.json'",
    ]


def test_the_printed_command_keeps_the_processes(monkeypatch):
    assert "torch.distributed.run" not in resume_advice("run")
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert "--nproc-per-node" in resume_advice("run")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert "the same command on each machine, with --resume-from latest" in resume_advice("run")


def test_the_version_is_that_of_the_package(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("--version")
    version = re.search(r"(?m)^version = (.*)", (ROOT / "setup.cfg").read_text())[1]
    assert capsys.readouterr().out == f"acestep-lora {version}\n"


def test_a_second_tensor_folder_is_mentioned(cli, flags):
    status, _, err = cli("--dataset-dir=other", *flags)
    assert status == 0 and "only the last --tensor-dir is used" in err


def test_a_stored_config_keeps_the_rate_that_was_the_default_when_it_began(tmp_path):
    words = stored_run(tmp_path / "run", {"derived": {"lr": 1e-4}})
    assert parse_flags([*words, "--rank", "8"]).lr == 1e-4
    assert parse_flags([*words, "--adapter-type", "lokr"]).lr is None
    assert parse_flags([*words, "--optimizer-type", "prodigy"]).lr is None


@pytest.mark.parametrize("by_config", [True, False])
def test_the_length_that_is_typed_on_resuming_wins(cli, fit, tmp_path, by_config):
    fit(max_steps=2, epochs=None)
    if by_config:
        assert cli("--config", tmp_path / "run/run_config.json", "--resume-from", "latest", "--epochs", 3).status == 0
    else:
        assert fit(resume_from="latest", epochs=None).steps == 2
        fit(resume_from="latest", epochs=3)
    assert len(metrics(tmp_path / "run")) == 9


@pytest.mark.parametrize("spelling", ["-e", "--epochs"])
def test_a_line_means_the_same_however_its_flags_are_spelled(cli, flags, tmp_path, spelling):
    assert cli(*flags, "--shift", 1, "--num-inference-steps", 8, spelling, 1).status == 0
    assert json.loads((tmp_path / "run/run_config.json").read_text())["shift"] == 1


@pytest.mark.parametrize("way", ["latest", "run", "run/checkpoints/step_000002"])
def test_flags_that_are_left_out_on_resuming_keep_the_runs_values(cli, flags, tmp_path, way):
    recipe = {"ema_decay": 0.9, "dropout": 0, "scheduler_type": "constant", "chunk_duration": 0.4, "lr": 1e-3}
    cli(*flags, *(f"--{name.replace('_', '-')}={value}" for name, value in recipe.items()))
    assert cli(*flags, "--epochs", 2, "--resume-from", way if way == "latest" else tmp_path / way).status == 0
    assert vars(parse_flags(["--config", str(tmp_path / "run/run_config.json")])).items() >= recipe.items()


@pytest.mark.parametrize("name", ["--tensor-dir", "--model", "--config", "--init-from", "--checkpoint-dir"])
def test_a_path_that_starts_like_an_unknown_home_is_wrong_input(cli, flags, name):
    assert cli(*flags, "--model", "turbo", name, "~nobody-of-this-name").status == 2
