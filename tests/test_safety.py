"""Stopping, saving and divergence."""

import errno
import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from acestep_lora import InputError, RunError, files, run_folder, train
from acestep_lora.cli import Signals, resume_advice
from acestep_lora.objective import flow_loss
from helpers import (
    SCRIPT,
    checkpoint_steps,
    edit_song,
    metrics,
    posix_only,
    python,
    same_adapter,
    snapshot,
    stop_after,
    training_process,
)


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_command_that_resumes(cli, flags, tmp_path, number):
    run, long = tmp_path / "it's a $run", ["--epochs", 40, "--save-every", 1000]
    process = training_process([SCRIPT, *flags, *long, "--output-dir", run], run)
    process.send_signal(number)
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 128 + number and "Traceback" not in output
    assert checkpoint_steps(run) == [len(metrics(run))] and not (run / "final").exists()
    executable, script, *words = shlex.split(output.splitlines()[-1])
    assert (executable, script) == (sys.executable, str(SCRIPT))
    assert cli(*words).status == cli(*flags, *long).status == 0
    assert same_adapter(run, tmp_path / "run") and metrics(run) == metrics(tmp_path / "run")


@posix_only
def test_a_second_signal_exits_at_once(flags, tmp_path):
    stuck = f"""
import sys, time
sys.path.insert(0, {str(SCRIPT.parent)!r})
import acestep_lora
from acestep_lora.run import Run
Run.save_checkpoint = lambda self: time.sleep(1000)
acestep_lora.main()
"""
    process = training_process(["-c", stuck, *flags, "--epochs", 1000], tmp_path / "run")
    process.send_signal(signal.SIGINT)
    assert any("second signal" in line for line in process.stdout)
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=60) == 130


def test_a_running_folder_is_locked_and_a_killed_one_is_not(cli, flags, tmp_path):
    words = [*flags, "--save-every-steps", 1, "--resume-from", "latest"]
    process = training_process([SCRIPT, *words, "--epochs", 100000], tmp_path / "run")
    refused = cli(*words)
    process.kill()
    process.communicate()
    assert refused.status == 2 and "another run is using" in refused.err
    steps = max(checkpoint_steps(tmp_path / "run"), default=0) + 2
    assert cli(*words, "--max-steps", steps).status == 0
    assert [line["step"] for line in metrics(tmp_path / "run")] == list(range(1, steps + 1))


def test_train_installs_no_handler_and_the_command_removes_its_own(configure, cli, flags):
    before, during = signal.getsignal(signal.SIGINT), []
    train(configure("plain"), listeners=[lambda event: during.append(signal.getsignal(signal.SIGINT))])
    cli(*flags)
    assert set(during) == {before, signal.getsignal(signal.SIGINT)} == {before}
    with pytest.raises(SystemExit, match="130"):  # before training there is nothing to wait for
        Signals().handle(signal.SIGINT, None)


def test_a_run_is_not_written_over_and_overwrite_keeps_the_users_files(cli, flags, tmp_path):
    run = tmp_path / "run"
    cli(*flags, "--epochs", 2, "--save-every", 1, "--val-split", 0.2)
    theirs = ["notes.txt", "final/cover.png", "checkpoints/step_000002/notes.txt", "checkpoints/mine/state.json"]
    for name in theirs:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    before, refused = snapshot(run), cli(*flags)
    assert refused.status == 2 and "--overwrite" in refused.err and snapshot(run) == before
    assert cli(*flags, "--overwrite", "--target-modules", "typo").status == 2 and snapshot(run) == before
    assert cli(*flags, "--overwrite", "--adapter-type", "lokr", "--max-steps", 3).status == 0
    assert {name for name in snapshot(run).keys() & before.keys() if "/" in name} == set(theirs[1:])
    assert all((run / name).read_text() == "mine" for name in theirs)


def test_pruning(fit, tmp_path):
    fit(save_every_steps=1, keep_last=5)
    run = tmp_path / "run"
    assert checkpoint_steps(run) == [2, 3, 4, 5, 6] and len(list(run.glob("checkpoints/*/adapter_config.json"))) == 5
    assert sorted(path.parent.name[-1] for path in run.glob("checkpoints/*/state.safetensors")) == ["4", "5", "6"]


def test_a_kill_at_any_write_leaves_a_run_that_resumes_exactly(fit, tmp_path, monkeypatch):
    """Copies the folder before every rename and removal, which is what a kill at that moment would leave."""
    settings = {"max_steps": 3, "save_every_steps": 1, "keep_last": 1, "val_split": 0.2, "val_every": 2, "layers": "0"}
    moments = []

    def copying_first(function):
        def call(*arguments, **options):
            if not moments or snapshot(tmp_path / "run") != snapshot(moments[-1]):
                moments.append(
                    shutil.copytree(
                        tmp_path / "run", tmp_path / f"moment_{len(moments)}", ignore=shutil.ignore_patterns(".lock")
                    )
                )
            return function(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        fit(**settings)
    assert len(moments) > 20
    assert sorted(max(checkpoint_steps(one), default=0) for one in moments) == [
        max(checkpoint_steps(one), default=0) for one in moments
    ]
    for moment in moments:
        fit(moment.name, resume_from="latest", **settings)
        assert metrics(moment, "step") == metrics(tmp_path / "run", "step")
        assert all(snapshot(moment / name) == snapshot(tmp_path / "run" / name) for name in ("final", "best"))
        assert not list(moment.rglob("*__writing__"))


def test_a_full_disk_leaves_the_last_checkpoint(configure, fit, tmp_path, monkeypatch):
    def write_half(path, *arguments):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(event):
        if event["step"] == 3:
            patch.setattr(run_folder, "write_tensors", write_half)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space.*step_000002"):
        train(configure(save_every_steps=1, keep_last=1), listeners=[fill_disk])
    assert os.listdir(tmp_path / "run/checkpoints") == ["step_000002"]
    assert same_adapter(fit(resume_from="latest").adapter_path, fit("unbroken").adapter_path)


def test_an_unusable_output_folder_is_reported_before_training(fit, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write to"):
        fit("file/run")
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=600_000))
    with pytest.raises(InputError, match="--keep-last"):
        fit(epochs=10, save_every_steps=1)
    fit(epochs=10, save_every_steps=1, keep_last=2)
    assert sum(file.stat().st_size for file in (tmp_path / "run").rglob("*") if file.is_file()) < 600_000


def test_a_rename_waits_for_a_file_that_windows_holds(tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 2, os.replace

    def held(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", held)
    files.write_text(tmp_path / "a.txt", "é")
    assert (tmp_path / "a.txt").read_bytes() == "é".encode() and not refusals


def spoiled(frames, how):
    """A loss that goes wrong for the songs of these lengths."""

    def loss(prediction, target, t):
        if prediction.shape[1] in frames and how == "gradient":
            prediction.register_hook(lambda gradient: gradient * torch.inf)
        return flow_loss(prediction, target, t) * (torch.nan if prediction.shape[1] in frames and how == "loss" else 1)

    return loss


@pytest.mark.parametrize("how", ["loss", "gradient"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_bad_update_is_skipped_and_uses_its_songs_but_no_step(configure, tmp_path, capsys, how, precision):
    settings, loss = {"gradient_accumulation": 1, "precision": precision}, spoiled([41], how)
    result = train(configure("unbroken", **settings), loss=loss)
    err = capsys.readouterr().err
    assert result.steps == 8 and [line["step"] for line in metrics(tmp_path / "unbroken")] == list(range(1, 9))
    assert err.count(f"the {how} is not finite for song_0001.pt") == 2 and "layers.0.self_attn.q_proj.lora_A" in err
    train(configure(**settings), loss=loss, listeners=[stop_after(5)])
    assert same_adapter(train(configure(resume_from="latest", **settings), loss=loss).adapter_path, result.adapter_path)


@pytest.mark.parametrize(("precision", "how"), [("fp32", "loss"), ("fp16", "loss"), ("fp16", "gradient")])
def test_a_streak_stops_the_run_and_no_file_holds_nan(configure, tmp_path, precision, how):
    frames = []
    config = configure(precision=precision, epochs=100, save_every=1)
    with pytest.raises(RunError, match="--precision bf16" if precision == "fp16" else "lower --lr"):
        train(
            config, loss=spoiled(frames, how), listeners=[lambda event: event["step"] == 2 and frames.extend(range(99))]
        )
    assert checkpoint_steps(tmp_path / "run") == [2] and not (tmp_path / "run/final").exists()
    assert all(one.isfinite().all() for file in tmp_path.rglob("*.safetensors") for one in load_file(file).values())


def test_gradscalers_calibration_is_no_streak(configure, tmp_path):
    result = train(configure(precision="fp16", max_steps=2), loss=lambda *arguments: 1e5 * flow_loss(*arguments))
    record = json.loads((tmp_path / "run/checkpoints/step_000002/state.json").read_text())
    assert result.steps == 2 and record["progress"]["skipped"] > 5


def test_divergence_exits_with_1(flags, songs):
    for path in songs.glob("*.pt"):
        edit_song(path, target_latents=lambda old: old * 1e6)
    status, _, err = python(SCRIPT, *flags, "--precision", "fp16", "--epochs", 10)
    assert status == 1 and "--precision bf16" in err and "Traceback" not in err


def test_layers_that_do_not_learn_are_reported(fit, capsys):
    fit("well")
    assert capsys.readouterr().err == ""
    fit("slow", lr=1e-60, weight_decay=0)
    assert "have not moved" in capsys.readouterr().err


def test_layers_without_gradient_are_reported(configure, capsys):
    train(configure(), loss=lambda *arguments: 0 * flow_loss(*arguments))
    assert "no gradient reached layers.0.self_attn.q_proj" in capsys.readouterr().err


def test_a_song_that_changes_under_the_run_stops_it_after_saving(configure, songs, tmp_path):
    def edit(event):
        if event["event"] == "epoch":
            edit_song(shutil.copy(songs / "song_0000.pt", tmp_path / "new.pt"), target_latents=lambda old: old + 1)
            (tmp_path / "new.pt").replace(songs / "song_0000.pt")

    with pytest.raises(RunError, match="song_0000.pt changed during the run"):
        train(configure(epochs=4), listeners=[edit])
    assert checkpoint_steps(tmp_path / "run") == [len(metrics(tmp_path / "run"))]


def test_a_drive_without_permissions_and_a_best_that_is_held_open_end_no_run(fit, monkeypatch, capsys):
    def refuse(*arguments):
        raise PermissionError(errno.EPERM, "Not permitted")

    rename = files.rename
    monkeypatch.setattr(Path, "chmod", refuse)
    monkeypatch.setattr(files, "rename", lambda old, new: (refuse if new.parent.name == "best" else rename)(old, new))
    assert fit(val_split=0.2, val_every=1).finished and "best/ could not be replaced" in capsys.readouterr().err


@posix_only
def test_one_request_that_arrives_twice_is_no_second_signal(monkeypatch):
    exits, signals = [], Signals()
    monkeypatch.setattr(os, "_exit", exits.append)
    monkeypatch.setenv("WORLD_SIZE", "2")
    signals.handle(signal.SIGTERM, None)
    signals.handle(signal.SIGTERM, None)
    signals.asked -= 60
    signals.handle(signal.SIGHUP, None)
    assert not exits
    signals.handle(signal.SIGTERM, None)
    assert exits == [143]


@pytest.mark.parametrize(
    ("layout", "launch"),
    [
        ({"WORLD_SIZE": 1}, None),
        ({"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GROUP_WORLD_SIZE": 1}, "--nproc-per-node 2"),
        ({"WORLD_SIZE": 2}, "--nproc-per-node 1 --nnodes 2"),
        ({"WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 2, "GROUP_WORLD_SIZE": 2}, "--nproc-per-node 2 --nnodes 2"),
        ({"WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 1, "GROUP_WORLD_SIZE": 2}, "--nproc-per-node 1 --nnodes 2"),
    ],
)
def test_the_printed_command_keeps_the_machines_and_their_processes(monkeypatch, layout, launch):
    for key, value in (layout | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}).items():
        monkeypatch.setenv(key, str(value))
    advice, command = resume_advice("run").rsplit("\n", 1)
    assert f"torch.distributed.run {launch} " in command if launch else "torch.distributed.run" not in command
    assert ("Each machine" in advice) == ("--node-rank" in command) == ("--nnodes" in (launch or ""))
