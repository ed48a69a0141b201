"""A run on disk: no kill, interrupt, full disk or command loses work."""

import cProfile
import errno
import io
import json
import os
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

import acestep_lora
from acestep_lora import InputError, RunError, checkpoint, run_folder, train
from acestep_lora.acestep_lora import Trainer, flow_loss
from acestep_lora.checkpoint import read_checkpoint
from acestep_lora.run_folder import RunFolder
from acestep_lora.tools.adapters.reading import read_adapter
from acestep_lora.tools.trainer_hooks import HOOKS
from helpers import SCRIPT, Command, checkpoint_steps, metrics, posix_only, same_adapter, snapshot, stop_after


@pytest.mark.operating_system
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
    after, exported = snapshot(run), {"export/run.safetensors", "export/run/README.md"}
    assert {name for name in after.keys() & before.keys() if "/" in name} == {*theirs[1:], *exported}
    assert all(after[name] != before[name] for name in exported)
    assert all((run / name).read_text() == "mine" for name in theirs)


def test_pruning(fit, tmp_path):
    fit(save_every_steps=1, keep_last=5)
    run = tmp_path / "run"
    assert checkpoint_steps(run) == [2, 3, 4, 5, 6] and len(list(run.glob("checkpoints/*/adapter_config.json"))) == 5
    assert sorted(path.parent.name[-1] for path in run.glob("checkpoints/*/state.safetensors")) == ["4", "5", "6"]


def test_a_kill_at_any_write_leaves_a_run_that_resumes_exactly(configure, fit, tmp_path, monkeypatch):
    """Copies the folder before every rename and removal, which is what a kill at that moment would leave."""
    settings = {"max_steps": 3, "save_every_steps": 1, "keep_last": 1, "val_split": 0.2, "val_every": 2}
    settings |= {"layers": "1", "target_modules": ["q_proj"], "gradient_accumulation": 1}
    moments = []
    monkeypatch.setitem(HOOKS, "listeners_for", lambda data, evaluating: [])  # whose files are no part of the run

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
        train(configure(**settings))
    assert len(moments) > 20
    assert sorted(max(checkpoint_steps(one), default=0) for one in moments) == [
        max(checkpoint_steps(one), default=0) for one in moments
    ]
    for moment in moments:
        fit(moment.name, resume_from="latest", **settings)
        assert metrics(moment, "step") == metrics(tmp_path / "run", "step")
        assert all(snapshot(moment / name) == snapshot(tmp_path / "run" / name) for name in ("final", "best"))
        assert not list(moment.rglob("*__writing__"))


@pytest.mark.operating_system
def test_a_full_disk_leaves_the_last_checkpoint(configure, fit, tmp_path, monkeypatch):
    def write_half(path, *arguments):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(event):
        if (event["event"], event["step"]) == ("save", 2):
            for module in (checkpoint, run_folder):
                patch.setattr(module, "write_tensors", write_half)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space.*\n.*step_000002"):
        train(configure(save_every_steps=1, keep_last=1), listeners=[fill_disk])
    assert os.listdir(tmp_path / "run/checkpoints") == ["step_000002"]
    assert same_adapter(fit(resume_from="latest").adapter_path, fit("unbroken").adapter_path)


def test_an_unusable_output_folder_is_reported_before_training(fit, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write to"):
        fit("file/run")
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=1_200_000))
    with pytest.raises(InputError, match="--keep-last"):
        fit(epochs=10, save_every_steps=1)
    fit(epochs=10, save_every_steps=1, keep_last=2)
    assert sum(file.stat().st_size for file in (tmp_path / "run").rglob("*") if file.is_file()) < 1_200_000


@pytest.mark.parametrize("file", ["state.json", "state.safetensors", "adapter_model.safetensors"])
def test_latest_passes_over_a_damaged_checkpoint(fit, tmp_path, capsys, file):
    run = tmp_path / "run"
    unbroken = shutil.copytree(fit(save_every_steps=2).adapter_path, tmp_path / "unbroken")
    history, damaged = metrics(run), run / "checkpoints/step_000006" / file
    damaged.write_bytes(damaged.read_bytes()[:-20] + b"7" * 20)
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 7, "lo')
    shutil.rmtree(run / "final")
    capsys.readouterr()
    assert same_adapter(fit(resume_from="latest", save_every_steps=2).adapter_path, unbroken)
    out, err = capsys.readouterr()
    assert "step_000006 is damaged" in err and "after step 4" in out and metrics(run) == history


def test_one_command_is_safe_to_repeat(cli, flags, tmp_path):
    first = cli(*flags, "--resume-from", "latest")
    before = snapshot(tmp_path / "run/final")
    second = cli(*flags, "--resume-from", "latest")
    assert (first.status, second.status) == (0, 0) and "starting afresh" in first.out and "afresh" not in second.out
    assert snapshot(tmp_path / "run/final") == before and len(metrics(tmp_path / "run")) == 2


@pytest.mark.parametrize("path", ["nowhere", "empty", "run/final", "run/checkpoints/step_000002", "latest"])
def test_a_wrong_or_damaged_resume_path_overwrites_nothing(cli, flags, tmp_path, path):
    cli(*flags)
    (tmp_path / "empty").mkdir()
    (tmp_path / "run/checkpoints/step_000002/state.safetensors").write_bytes(b"")
    before = snapshot(tmp_path / "run")
    assert cli(*flags, "--resume-from", path if path == "latest" else tmp_path / path).status == 2
    assert snapshot(tmp_path / "run") == before


@pytest.mark.operating_system
def test_resuming_an_earlier_checkpoint_loses_no_later_one(fit, tmp_path):
    unbroken = shutil.copytree(fit(save_every_steps=2).adapter_path, tmp_path / "unbroken")
    early = tmp_path / "run/checkpoints/step_000002"
    assert same_adapter(fit("elsewhere", resume_from=early).adapter_path, unbroken)
    assert metrics(tmp_path / "elsewhere") == metrics(tmp_path / "run")
    fit(resume_from=early, lr=1e-3)
    assert same_adapter(tmp_path / "run/superseded/1/checkpoints/step_000006", unbroken)


def test_a_newer_format_is_refused(fit, tmp_path):
    fit()
    record = tmp_path / "run/checkpoints/step_000006/state.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format 99.*upgrade"):
        fit(resume_from="latest")


def test_init_from_is_not_deleted_by_overwrite(fit, tmp_path):
    first = fit().adapter_path
    with pytest.raises(InputError, match="would replace .* which --init-from names"):
        fit(init_from=first, overwrite=True)
    assert (first / "adapter_config.json").exists()


def test_best_stays_true_across_resumes(fit, tmp_path):
    settings, run = {"val_split": 0.2, "val_every": 3, "save_every": 1, "keep_states": 9}, tmp_path / "run"
    fit(**settings)
    best = snapshot(run / "best")
    assert read_adapter(run / "best").about["step"] == 4
    fit(resume_from="latest", epochs=4, lr=1e-30, **settings)  # no better one follows
    assert snapshot(run / "best") == best
    fit("elsewhere", resume_from=run, epochs=5, **settings)
    assert read_adapter(tmp_path / "elsewhere/best").about["step"] > 8
    fit(resume_from=run / "checkpoints/step_000002", lr=30, **settings)
    assert snapshot(run / "superseded/1/best") == best != snapshot(run / "best")


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_command_that_resumes(cli, flags, tmp_path, number):
    run = tmp_path / "it's a $run"
    long = ["--epochs", 20, "--save-every", 1000]
    command = Command([*flags, *long, "--output-dir", run], tmp_path / "log").wait_for("step 1/")
    command.send(number)
    assert command.status() == 128 + number and "Traceback" not in command.output
    assert checkpoint_steps(run) == [len(metrics(run))] and not (run / "final").exists()
    executable, script, *words = shlex.split(command.output.splitlines()[-1])
    assert (executable, script) == (sys.executable, str(SCRIPT))
    assert cli(*words).status == cli(*flags, *long).status == 0
    assert same_adapter(run, tmp_path / "run") and metrics(run) == metrics(tmp_path / "run")


@posix_only
def test_a_second_signal_exits_at_once(flags, tmp_path):
    stuck_disk = "import os, time; os.fsync = lambda file: os.path.isdir(CHECKPOINTS) and time.sleep(1000)"
    stuck_disk += f"; CHECKPOINTS = {str(tmp_path / 'run/checkpoints')!r}"
    command = Command([*flags, "--epochs", 1000], tmp_path / "log", setup=stuck_disk).wait_for("step 1/")
    command.send(signal.SIGINT)
    command.wait_for("second signal").send(signal.SIGINT)
    assert command.status() == 130


def test_a_failed_write_of_the_final_adapter_fails_the_run_and_announces_nothing(configure, tmp_path, monkeypatch):
    write_adapter = checkpoint.write_adapter

    def fail_on_final(folder, adapter):
        if "final" in folder.name:
            raise OSError(errno.EIO, "Input/output error")
        write_adapter(folder, adapter)

    monkeypatch.setattr(run_folder, "write_adapter", fail_on_final)
    events = []
    with pytest.raises(RunError, match="(?s)Input/output error.*last checkpoint is .*step_000006"):
        train(configure(), listeners=[events.append])
    assert [event["kind"] for event in events if "kind" in event] == ["checkpoint"]
    assert events[-1]["outcome"] == "failed"


def test_adapters_that_a_changed_run_would_replace_are_set_aside_once(configure, fit, tmp_path):
    run = tmp_path / "run"
    fit(val_split=0.2, save_every=1)
    before = {name: snapshot(run / name) for name in ("best", "final")}
    shutil.rmtree(run / "checkpoints/step_000004")
    changed = {"val_split": 0.2, "resume_from": "latest", "chunk_duration": 0.5}
    train(configure(**changed), listeners=[stop_after(3)])
    fit(**changed)
    assert os.listdir(run / "superseded") == ["1"]
    assert {name: snapshot(run / "superseded/1" / name) for name in before} == before


@pytest.mark.parametrize("limit", ["keep_states", "keep_last"])
@pytest.mark.operating_system
def test_a_pruned_state_is_emptied_first_unless_it_has_another_name(configure, fit, tmp_path, monkeypatch, limit):
    train(configure(save_every_steps=1), listeners=[stop_after(2)])
    linked = tmp_path / "backup.safetensors"
    linked.hardlink_to(tmp_path / "run/checkpoints/step_000001/state.safetensors")
    size = linked.stat().st_size
    deleted_sizes = []
    unlink = Path.unlink

    def noting_size(path, missing_ok=False):
        if path.name == "state.safetensors" and path.exists():
            deleted_sizes.append(path.stat().st_size)
        unlink(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", noting_size)
    fit(resume_from="latest", **{limit: 1})
    assert sorted(deleted_sizes) == [0, size] and linked.stat().st_size == size


@posix_only
@pytest.mark.parametrize("limit", ["keep_states", "keep_last"])
def test_pruning_leaves_another_runs_checkpoints_that_are_linked_in(configure, fit, tmp_path, limit):
    train(configure("original", save_every_steps=1), listeners=[stop_after(2)])
    before = snapshot(tmp_path / "original")
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    for path in tmp_path.glob("original/checkpoints/*"):
        (tmp_path / "run/checkpoints" / path.name).symlink_to(path)
    fit(resume_from="latest", **{limit: 1})
    assert snapshot(tmp_path / "original") == before


def assert_same_run(first, second):
    assert metrics(first, "step") == metrics(second, "step") and not (first / "superseded").exists()
    assert all(snapshot(first / name) == snapshot(second / name) for name in ("best", "final"))


def test_after_a_failed_write_of_best_the_resumed_run_ends_as_the_unbroken_one(fit, tmp_path, monkeypatch):
    settings = {"val_split": 0.2, "val_every": 1}
    fit("unbroken", **settings)
    best_step = read_adapter(tmp_path / "unbroken/best").about["step"]
    write_adapter = checkpoint.write_adapter

    def fail_on_the_best(folder, adapter):
        if "best" in str(folder.relative_to(tmp_path)) and adapter.about["step"] == best_step:
            raise OSError(errno.EIO, "Input/output error")
        write_adapter(folder, adapter)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="Input/output error"):
        patch.setattr(run_folder, "write_adapter", fail_on_the_best)
        fit(**settings)
    fit(resume_from="latest", **settings)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_run_interrupted_before_its_last_validation_can_be_finished_and_then_lengthened(configure, fit, tmp_path):
    def interrupt(event):
        if (event["event"], event["step"]) == ("step", 4):
            raise KeyboardInterrupt

    settings = {"val_split": 0.2, "val_every": 3}
    with pytest.raises(KeyboardInterrupt):
        train(configure(**settings), listeners=[interrupt])
    for name in ("run", "unbroken"):
        fit(name, resume_from="latest", **settings)
        fit(name, resume_from="latest", epochs=3, lr=1e-30, **settings)  # no better one follows
    assert read_adapter(tmp_path / "run/best").about["step"] == 4
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_best_starts_again_when_the_validation_draws_change(configure, fit, tmp_path, capsys):
    settings = {"val_split": 0.2, "val_every": 1}
    train(configure(**settings), listeners=[stop_after(2)])
    before = snapshot(tmp_path / "run/best")
    train(configure(resume_from="latest", timestep_mode="continuous", **settings), listeners=[stop_after(3)])
    assert "best/ starts again" in capsys.readouterr().out
    assert snapshot(tmp_path / "run/superseded/1/best") == before
    assert read_adapter(tmp_path / "run/best").about["step"] == 3


def test_a_failed_run_prunes_nothing(configure, tmp_path):
    def fail(event):
        if (event["event"], event["step"]) == ("step", 4):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(configure(save_every=1, keep_last=1), listeners=[fail])
    assert [read_checkpoint(path).step for path in run_folder.checkpoints_in(tmp_path / "run")] == [3, 4]


@posix_only
def test_every_saved_file_is_on_the_disk_before_it_gets_its_name(fit, tmp_path, monkeypatch):
    synced = set()
    named = []
    replace = os.replace

    def check_and_replace(old, new):
        named.extend((file.name, file.stat().st_ino in synced) for file in [old, *old.rglob("*")] if file.is_file())
        if "step_" in new.name:
            named.append(("history", (tmp_path / "run/metrics.jsonl").stat().st_ino in synced))
        synced.difference_update(file.stat().st_ino for file in [old, *old.rglob("*"), new.parent])
        replace(old, new)

    monkeypatch.setitem(HOOKS, "listeners_for", lambda data, evaluating: [])  # whose files are no part of the run
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", check_and_replace)
    fit(max_steps=1)
    assert {"state.safetensors", "adapter_model.safetensors", "history"} <= dict(named).keys()
    assert all(was_synced for _, was_synced in named)
    assert (tmp_path / "run").stat().st_ino in synced  # the folder, which holds the name final/


def test_a_best_that_stays_held_ends_no_run(configure, tmp_path, monkeypatch, capsys):
    def refuse(*arguments):
        raise PermissionError(errno.EPERM, "Not permitted")

    replace = os.replace
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(os, "replace", lambda old, new: (refuse if new.parent.name == "best" else replace)(old, new))
    events = []
    result = train(configure(val_split=0.2, val_every=1, lr=1e-3), listeners=[events.append])
    assert result.adapter_path.name == "final" and "best/ could not be replaced" in capsys.readouterr().err
    assert events[-1]["best_step"] == read_adapter(tmp_path / "run/best").about["step"] == 1


def test_a_recent_state_is_always_there_and_never_piles_up(configure, fit, tmp_path, monkeypatch):
    settings = {"epochs": 3, "save_every_steps": 4, "keep_states": 2, "ema_decay": 0.9}
    run = tmp_path / "run"
    found = []
    events = []

    def look(event):
        if event["event"] == "step":
            found.append(checkpoint_steps(run))
        if (event["event"], event["step"]) == ("step", 8):
            shutil.copytree(run / "checkpoints", tmp_path / "killed/checkpoints")

    with monkeypatch.context() as patch:
        patch.setattr(acestep_lora, "SAFETY_SECONDS", 0)
        result = train(configure(**settings), listeners=[look, events.append])
    assert found == [[], [1], [2], [3], [4], [4, 5], [4, 6], [4, 7], [4, 8]]
    assert [event["step"] for event in events if event.get("kind") == "checkpoint"] == [4, 8, 9]
    assert snapshot(run / "checkpoints") == snapshot(fit("plain", **settings).adapter_path.parent / "checkpoints")
    assert same_adapter(fit("killed", resume_from="latest", **settings).adapter_path, result.adapter_path)
    assert checkpoint_steps(tmp_path / "killed") == [4, 8, 9]


def test_starting_afresh_sets_a_best_adapter_aside_unless_the_run_starts_from_it(fit, tmp_path):
    run = tmp_path / "run"
    fit(val_split=0.2)
    best = snapshot(run / "best")
    for name in ("checkpoints", "final"):
        shutil.rmtree(run / name)
    with pytest.raises(InputError, match="choose another folder"):
        fit(resume_from="latest", init_from=run / "best")
    fit(val_split=0.2, resume_from="latest", seed=1)
    assert snapshot(run / "superseded/1/best") == best != snapshot(run / "best")


def test_the_disk_check_is_an_upper_limit_of_what_is_still_to_be_written(configure, fit, tmp_path, monkeypatch, capsys):
    settings = {"max_steps": 20, "save_every_steps": 1, "rank": 16}
    fit("whole", **settings)
    written = sum(file.stat().st_size for file in tmp_path.glob("whole/**/*.safetensors"))
    announced = float(re.search(r"Disk: up to (\S+) MiB", capsys.readouterr().out)[1]) * 2**20
    assert written < announced < 1.3 * written
    train(configure(**settings), listeners=[stop_after(18)])
    usage = shutil.disk_usage(tmp_path)._replace(free=written / 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert fit(resume_from="latest", **settings).finished


def test_a_history_that_cannot_be_written_for_a_while_costs_neither_a_save_nor_a_line(configure, fit, tmp_path):
    log = tmp_path / "run/metrics.jsonl"

    def block(event):
        if (event["event"], event["step"]) == ("step", 2):
            log.rename(tmp_path / "aside")
            log.mkdir()
        if (event["event"], event["step"]) == ("step", 4):
            log.rmdir()
            (tmp_path / "aside").rename(log)

    train(configure(save_every=1), listeners=[block])
    fit("unbroken", save_every=1)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert checkpoint_steps(tmp_path / "run") == [3, 6]


def test_a_run_resumed_into_a_new_folder_can_go_on_from_there_at_once(configure, tmp_path):
    source = train(configure("source"), listeners=[stop_after(2)]).adapter_path
    found = []
    train(configure(resume_from=source), listeners=[lambda event: found.append(checkpoint_steps(tmp_path / "run"))])
    assert found[1] == [2]  # at the first step


@posix_only  # Windows refuses to rename a folder that is in use
@pytest.mark.parametrize("moment", [("step", 3), ("epoch", 2), ("step", 4)], ids=str)
def test_a_run_whose_folder_is_renamed_stops_with_the_reason_and_resumes_there(configure, fit, tmp_path, moment):
    settings = {"val_split": 0.2, "val_every": 2, "save_every": 1}

    def rename(event):
        if (event["event"], event["step"]) == moment:
            (tmp_path / "run").rename(tmp_path / "renamed")

    with pytest.raises(RunError, match="run was renamed, moved or deleted during the run"):
        train(configure(**settings), listeners=[rename])
    assert not (tmp_path / "run").exists()
    fit("renamed", resume_from="latest", **settings)
    fit("unbroken", **settings)
    assert_same_run(tmp_path / "renamed", tmp_path / "unbroken")


@posix_only
@pytest.mark.parametrize("output", ["run", "elsewhere"])
@pytest.mark.parametrize("way", ["../step_000004", "link"])
def test_the_whole_history_is_kept_however_the_checkpoint_is_named(fit, tmp_path, monkeypatch, way, output):
    fit(save_every_steps=2)
    history = metrics(tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run/checkpoints/step_000002")
    Path("link").symlink_to(tmp_path / "run/checkpoints/step_000004")
    fit(output, resume_from=way, save_every_steps=2)
    assert metrics(tmp_path / output) == history


@posix_only
def test_an_earlier_step_resumes_when_the_checkpoints_are_on_another_disk(fit, tmp_path, monkeypatch):
    def rename_on_one_disk_only(old, new, rename=os.rename):
        if "superseded" in str(new) and "other_disk" in os.path.realpath(old):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(old, new)

    for name in ("run", "other_disk"):
        (tmp_path / name).mkdir()
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "other_disk")
    last = snapshot(fit(save_every_steps=2).adapter_path.with_name("checkpoints") / "step_000006")
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, rename_on_one_disk_only)
    assert fit(resume_from=tmp_path / "run/checkpoints/step_000002", lr=1e-3).finished
    assert snapshot(tmp_path / "run/superseded/1/checkpoints/step_000006") == last
    assert len(metrics(tmp_path / "run")) == 6


def test_the_previews_of_an_abandoned_run_are_set_aside_with_its_saves(fit, tmp_path):
    run = tmp_path / "run"
    fit(save_every_steps=2)
    (run / "samples").mkdir()
    for name in ("base_song_0.wav", "step_000002_song_0.wav", "step_000006_song_0.wav"):
        (run / "samples" / name).touch()
    fit(resume_from=run / "checkpoints/step_000002")
    assert os.listdir(run / "superseded/1/samples") == ["step_000006_song_0.wav"]
    assert len(os.listdir(run / "samples")) == 2


def test_the_work_of_pruning_is_in_proportion_to_the_checkpoints(configure, tmp_path):
    def calls_with(count):
        for step in range(count):
            (tmp_path / f"{count}/checkpoints/step_{step:06d}").mkdir(parents=True)
            (tmp_path / f"{count}/checkpoints/step_{step:06d}/adapter_config.json").touch()
        profile = cProfile.Profile()
        profile.runcall(RunFolder(configure(str(count)), updates_export=False).prune)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls_with(300) < 12 * calls_with(30)


def test_a_run_resumed_into_a_new_folder_takes_its_best_along(configure, fit, tmp_path):
    settings = {"val_split": 0.2, "val_every": 1}
    train(configure("source", **settings), listeners=[stop_after(2)])
    best = snapshot(tmp_path / "source/best")
    result = train(configure(resume_from=tmp_path / "source", **settings), loss=lambda *both: -flow_loss(*both))
    assert snapshot(tmp_path / "run/best") == best and result.adapter_path == tmp_path / "run/best"


def test_a_best_that_could_not_be_written_does_not_keep_a_later_one_out(configure, tmp_path, monkeypatch):
    losses = iter([1.0, 0.5, 0.7, 0.9])
    validation_metrics, save_adapter = acestep_lora.validation_metrics, Trainer.save_adapter

    def held_at_step_2(run, name):
        if run.progress.step == 2:
            raise RunError from PermissionError()
        save_adapter(run, name)

    monkeypatch.setattr(
        acestep_lora, "validation_metrics", lambda *both: validation_metrics(*both) | {"val_loss": next(losses)}
    )
    monkeypatch.setattr(Trainer, "save_adapter", held_at_step_2)
    assert read_adapter(train(configure(val_every=1, max_steps=4)).adapter_path).about["step"] == 3


def test_an_export_that_is_all_that_is_left_of_a_run_outlives_the_next_one(fit, tmp_path):
    run = tmp_path / "run"
    fit()
    exported = snapshot(run / "export")
    for path in run.glob("[!.]*"):
        if path.name != "export":
            checkpoint.remove(path)
    fit(seed=1)
    assert snapshot(run / "export").items() > exported.items()


def test_a_failed_runs_folder_stands_for_no_save(configure, fit, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(configure(val_every=1), listeners=[lambda event: event["step"] == 3 and 1 / 0])
    with pytest.raises(InputError, match="failed, so no save is recommended.*best"):
        fit("next", init_from=tmp_path / "run")


def test_a_line_that_is_written_again_is_not_glued_to_its_first_half(configure, fit, tmp_path, monkeypatch):
    class FullDisk(io.FileIO):
        def write(self, content):
            super().write(content[:20])
            raise OSError(errno.ENOSPC, "No space left on device")

    path_open = Path.open
    failures = [2]

    def opened(path, mode="r", *rest, **more):
        if mode == "ab" and path.stat().st_size and failures[0]:
            failures[0] -= 1
            return FullDisk(path, "ab")
        return path_open(path, mode, *rest, **more)

    fit("undisturbed")
    monkeypatch.setattr(Path, "open", opened)
    fit()
    assert failures == [0] and metrics(tmp_path / "run") == metrics(tmp_path / "undisturbed")
