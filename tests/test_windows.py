"""What is different on Windows: files that other programs hold, short paths, code pages and quotes.

`make test-windows` runs these under Wine. A held file is held by a real handle. No test waits for a clock: a handle
that is held for a moment is closed when the trainer first pauses.
"""

import contextlib
import errno
import json
import os
import re
import signal
import stat
import sys
import time
from pathlib import Path

import pytest

from acestep_lora import InputError, RunError, load_adapter, load_decoder, train
from acestep_lora.checkpoint import UNFINISHED, write_tensors
from acestep_lora.run_folder import LONGEST_INNER_PATH
from helpers import SCRIPT, checkpoint_steps, metrics, python, snapshot, stop_after, tone, write_audio

pytestmark = pytest.mark.operating_system
windows_only = pytest.mark.skipif(os.name != "nt", reason="only on Windows does an open file shut other programs out")

# What a program that holds a file still lets others do.
NOTHING, READ, READ_AND_WRITE, READ_AND_DELETE = 0, 1, 3, 5
REMEDY = "open in another program"
VALIDATED = {"val_split": 0.2, "val_every": 2, "save_every_steps": 2}

before_file_access = []


def audit(event, arguments):
    if event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"):
        for action in before_file_access:
            action(arguments[0])


@pytest.fixture(scope="session")
def audited():
    sys.addaudithook(audit)


@pytest.fixture
def watch(audited):
    """Takes a function, which is then called with each path that Python is about to open, make, rename or remove."""
    yield before_file_access.append
    before_file_access.clear()


class OtherProgram:
    def __init__(self):
        self.lasting = contextlib.ExitStack()
        self.brief = contextlib.ExitStack()
        self.times_waited_for = 0
        self.holds_briefly = False

    def hold(self, path, allowed=READ, briefly=False):
        import _winapi

        generic_read, open_existing, folders_too = 0x80000000, 3, 0x02000000
        handle = _winapi.CreateFile(str(path), generic_read, allowed, 0, open_existing, folders_too, 0)
        (self.brief if briefly else self.lasting).callback(_winapi.CloseHandle, handle)
        self.holds_briefly |= briefly

    def pause(self, seconds):
        self.times_waited_for += self.holds_briefly
        self.holds_briefly = False
        self.brief.close()

    def close(self):
        self.brief.close()
        self.lasting.close()


@pytest.fixture
def other(monkeypatch):
    program = OtherProgram()
    monkeypatch.setattr(time, "sleep", program.pause)
    with contextlib.closing(program):
        yield program


@pytest.fixture
def scan(other, watch):
    """Starts the quickest possible scanner on a folder: it opens every new file before the trainer's next access."""

    def start(folder, allowed):
        seen = set()

        def hold_new_files(accessed):
            if str(accessed).startswith(str(folder)):
                present = {os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names}
                seen.intersection_update(present)
                for file in present - seen:
                    with contextlib.suppress(OSError):  # it is still being written
                        other.hold(file, allowed, briefly=True)
                        seen.add(file)

        watch(hold_new_files)

    return start


def at_step(step, action):
    return lambda event: (event["event"], event["step"]) == ("step", step) and action()


def saved(run):
    """All that an undisturbed run must have alike."""
    return {name: snapshot(run / name) for name in ("best", "final", "checkpoints")}, metrics(run, "step")


def assert_names(message, file):
    """The message names the file, and its last advice is to close the other program."""
    assert file in str(message), message
    assert re.search(rf"{REMEDY}.*; close that program, or check the permissions[^;]*(\n|$)", str(message)), message


# A file that is held for a moment


@windows_only
@pytest.mark.parametrize("allowed", [NOTHING, READ_AND_DELETE])
def test_a_scanner_that_holds_every_new_file_changes_nothing(configure, fit, other, scan, tmp_path, capsys, allowed):
    settings = VALIDATED | {"keep_last": 1, "ema_decay": 0.9}
    fit("undisturbed", **settings)
    scan(tmp_path / "run", allowed)
    train(configure(**settings), listeners=[stop_after(1)])
    fit(resume_from="latest", **settings)
    before_file_access.clear()
    other.close()
    assert other.times_waited_for > 10 and capsys.readouterr().err == ""
    assert saved(tmp_path / "run") == saved(tmp_path / "undisturbed")
    assert not list(tmp_path.rglob(f"*{UNFINISHED}"))


@windows_only
def test_tensors_are_written_while_a_scanner_has_their_file_open(other, tmp_path):
    """safetensors' own writer fails here, since it renames a file that it has just written."""
    path = tmp_path / "a.safetensors"
    path.touch()
    other.hold(path, READ_AND_WRITE)
    write_tensors(path, {}, {"note": "whole"})
    assert b"whole" in path.read_bytes() and os.listdir(tmp_path) == [path.name]


@windows_only
def test_a_song_that_is_held_for_a_moment_is_waited_for(configure, other, songs):
    def hold_the_songs():
        for path in songs.glob("*.pt"):
            other.hold(path, NOTHING, briefly=True)

    hold_the_songs()
    assert train(configure(epochs=4), listeners=[at_step(1, hold_the_songs)]).finished
    assert other.times_waited_for == 2


# What is only a log


@windows_only
@pytest.mark.parametrize("until_step", [3, None])
def test_a_reader_of_the_history_costs_no_checkpoint(configure, other, tmp_path, capsys, until_step):
    run = tmp_path / "run"
    listeners = [at_step(1, lambda: other.hold(run / "metrics.jsonl")), at_step(until_step, other.close)]
    assert train(configure(save_every_steps=2), listeners=listeners).finished
    assert checkpoint_steps(run) == [2, 4, 6]
    assert_names(capsys.readouterr().err, "metrics.jsonl")
    assert [line["step"] for line in metrics(run)] == ([1, 2, 3, 4, 5, 6] if until_step else [1])


@windows_only
def test_a_held_report_is_mentioned_blocks_no_resume_and_is_written_next_time(configure, fit, other, tmp_path, capsys):
    report = tmp_path / "run/report.html"
    train(configure(), listeners=[stop_after(2)])
    stale = report.read_bytes()
    other.hold(report)
    assert fit(resume_from="latest").finished and report.read_bytes() == stale
    assert_names(capsys.readouterr().err, "report.html")
    other.close()
    fit(resume_from="latest")
    assert report.read_bytes() != stale


@windows_only
@pytest.mark.parametrize("held", ["state.json", "adapter_model.safetensors", "."])
def test_what_could_not_be_pruned_blocks_no_resume_and_goes_later(configure, fit, other, tmp_path, capsys, held):
    run, settings = tmp_path / "run", {"save_every_steps": 1, "keep_last": 1}
    hold = at_step(2, lambda: other.hold(run / "checkpoints/step_000001" / held))
    train(configure(**settings), listeners=[hold, stop_after(2)])
    assert checkpoint_steps(run) == [1, 2]
    if held != ".":  # an empty folder is not worth a word
        assert_names(capsys.readouterr().err, held)
    assert train(configure(resume_from="latest", **settings), listeners=[at_step(5, other.close)]).finished
    assert checkpoint_steps(run) == [6]


@windows_only
def test_what_a_kill_left_blocks_no_resume_while_it_is_held(configure, fit, other, tmp_path):
    train(configure(), listeners=[stop_after(2)])
    leftover = tmp_path / f"run/checkpoints/.step_000003{UNFINISHED}/state.safetensors"
    leftover.parent.mkdir()
    leftover.touch()
    other.hold(leftover)
    assert fit(resume_from="latest").finished


def test_an_emptied_folder_does_not_count_as_a_checkpoint(configure, tmp_path, monkeypatch):
    """--overwrite leaves one where the user keeps a file in it, or another program holds it."""
    (tmp_path / "run/checkpoints/step_000900").mkdir(parents=True)
    (tmp_path / "run/checkpoints/step_000900/notes.txt").touch()
    monkeypatch.setattr("acestep_lora.SAFETY_SECONDS", 0)
    found = []
    look = at_step(4, lambda: found.extend(checkpoint_steps(tmp_path / "run")))
    train(configure(save_every_steps=2, keep_last=1), listeners=[look])
    assert found == [2, 3, 900] and checkpoint_steps(tmp_path / "run") == [6, 900]


# A file that stays held


@windows_only
def test_a_held_final_adapter_is_named_and_the_run_can_be_finished(fit, other, tmp_path):
    final = fit(epochs=1).adapter_path
    before = snapshot(final)
    other.hold(final / "adapter_model.safetensors")
    with pytest.raises(RunError, match="last checkpoint is .*step_000006") as caught:
        fit(resume_from="latest")
    assert_names(caught.value, "adapter_model.safetensors")
    other.close()
    assert fit(resume_from="latest").finished
    assert snapshot(final) != before and snapshot(final).keys() == before.keys()


@windows_only
@pytest.mark.parametrize(
    ("held", "allowed", "change"),
    [
        ("metrics.jsonl", READ, {"resume_from": "latest"}),
        ("best/adapter_model.safetensors", NOTHING, {"resume_from": "latest"}),
        ("checkpoints/step_000004/state.json", NOTHING, {"resume_from": "latest"}),
        ("checkpoints/step_000004/state.safetensors", NOTHING, {"resume_from": "latest"}),
        ("final/adapter_model.safetensors", READ, {"resume_from": "run/checkpoints/step_000002"}),
        ("final/adapter_model.safetensors", READ, {"overwrite": True}),
        ("checkpoints/step_000004/state.safetensors", READ_AND_DELETE, {"overwrite": True}),
    ],
    ids=str,
)
def test_a_start_that_meets_a_held_file_names_it_and_changes_nothing(
    fit, other, tmp_path, monkeypatch, held, allowed, change
):
    monkeypatch.chdir(tmp_path)
    fit(**VALIDATED)
    before = snapshot(tmp_path / "run")
    other.hold(tmp_path / "run" / held, allowed)
    with pytest.raises(InputError) as caught:
        fit(**VALIDATED | change)
    assert_names(caught.value, Path(held).name)
    other.close()
    assert snapshot(tmp_path / "run") == before


@windows_only
def test_a_song_that_stays_held_is_named_and_never_skipped(configure, fit, other, songs, tmp_path):
    hold = at_step(1, lambda: other.hold(songs / "song_0002.pt", NOTHING))
    with pytest.raises(RunError, match="last checkpoint is") as caught:
        train(configure(epochs=9), listeners=[hold])
    assert_names(caught.value, "song_0002.pt")
    with pytest.raises(InputError) as caught:
        fit("other", skip_invalid=True)
    assert_names(caught.value, "song_0002.pt")


@windows_only
def test_a_held_adapter_is_not_called_damaged(fit, other, model):
    final = fit(max_steps=1).adapter_path
    other.hold(final / "adapter_model.safetensors", NOTHING)
    with pytest.raises(PermissionError) as caught:
        load_adapter(load_decoder(model), final)
    assert_names(caught.value, "adapter_model.safetensors")


# prepare


@pytest.fixture
def audio(audio_install, tmp_path):
    for number, name in enumerate(["Иван", "two"], 1):
        write_audio(tmp_path / f"audio/{name}.wav", tone(0.2, level=0.1 * number))
        (tmp_path / f"audio/{name}.lyrics.txt").write_text("la la la", encoding="utf-8")
        (tmp_path / f"audio/{name}.caption.txt").write_text("calm piano", encoding="utf-8")
    return tmp_path / "audio"


@windows_only
def test_prepare_waits_for_a_scanner_and_names_a_song_that_stays_held(audio, prepared, other, scan, fit, tmp_path):
    tensors = tmp_path / "tensors"
    scan(tensors, NOTHING)
    status, _, err = prepared()
    assert status == 0 and other.times_waited_for > 2, err
    before_file_access.clear()
    other.close()

    song = tensors / json.loads((tensors / "manifest.json").read_bytes())["samples"][0]
    before = song.read_bytes()
    for allowed in (READ, NOTHING):
        other.hold(song, allowed)
        status, _, err = prepared("--trigger", "zz")
        other.close()
        assert status != 0 and song.read_bytes() == before
        assert_names(err, song.name)
    assert prepared("--trigger", "zz").status == 0 and song.read_bytes() != before
    assert fit(tensor_dir=tensors, max_steps=1).finished


# Folders and paths


def test_a_folder_that_denies_writes_is_refused_at_once(cli, flags, watch, tmp_path):
    """The denial is staged, because root may write anywhere."""
    attempts = []

    def deny(path):
        if str(path).startswith(str(tmp_path / "run") + os.sep):
            attempts.append(path)
            assert len(attempts) < 10
            raise PermissionError(errno.EACCES, "Access is denied", path)

    (tmp_path / "run").mkdir()
    watch(deny)
    status, _, err = cli(*flags)
    assert status == 2 and f"cannot write to {tmp_path / 'run'}" in err


def test_a_read_only_folder_gets_ordinary_files(tmp_path, monkeypatch):
    """Music and Documents have that attribute, which forbids nothing. Wine cannot set it on a folder."""
    real_stat = Path.stat

    def with_read_only_folders(path, **options):
        mode, *rest = real_stat(path, **options)
        return os.stat_result([mode & ~0o222 if stat.S_ISDIR(mode) else mode, *rest])

    monkeypatch.setattr(Path, "stat", with_read_only_folders)
    write_tensors(tmp_path / "a.safetensors", {}, {})
    (tmp_path / "ordinary").touch()
    assert (tmp_path / "a.safetensors").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_a_path_is_refused_at_the_start_or_is_short_enough_for_the_whole_run(fit, watch, tmp_path):
    """The limit is staged, because Wine has none."""
    limit = len(str(tmp_path / "run")) + 1 + LONGEST_INNER_PATH

    def refuse_long_paths(path):
        if str(path).startswith(str(tmp_path)) and len(str(path)) > limit:
            raise FileNotFoundError(errno.ENOENT, "The system cannot find the path specified", path)

    watch(refuse_long_paths)
    with pytest.raises(InputError, match="cannot write to .* with a short path"):
        fit("run2")
    fit(ema_decay=0.9, **VALIDATED)
    assert fit(ema_decay=0.9, resume_from=tmp_path / "run/checkpoints/step_000002", **VALIDATED).finished
    assert (tmp_path / "run/superseded/1/checkpoints/step_000004/ema/adapter_model.safetensors").is_file()


# The command line


@pytest.mark.parametrize(
    "words",
    [
        ["--output-dir", 'D:\\my runs" --tensor-dir tensors'],
        ["--tensor-dir", 'D:\\my tensors" --epochs 3'],
        ["prepare", 'D:\\my songs" --tensor-dir tensors'],
        ["sample", "--adapter", 'D:\\my run" --caption calm', "piano --output a.wav"],
    ],
    ids=str,
)
def test_a_path_whose_last_quote_swallowed_the_flags_is_explained(cli, words):
    status, _, err = cli(*words)
    assert status == 2 and "leave out its last backslash" in err


@pytest.mark.parametrize("caption", ['"Blue" -like piano', 'a 12" - mix'])
def test_quotes_in_a_caption_are_no_such_path(cli, caption):
    assert "backslash" not in cli("sample", "--caption", caption).err


STOPPED_AT_STEP_2 = """
import runpy, signal, sys, tqdm
number = getattr(signal, "SIGBREAK", signal.SIGTERM)
tqdm.tqdm.update = lambda bar, n=1, calls=[]: calls.append(n) or len(calls) == 2 and signal.raise_signal(number)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_a_signal_saves_and_redirected_output_has_a_command_that_can_be_pasted(cli, flags, tmp_path):
    run = tmp_path / "Иван"
    words = [*flags, "--epochs", 2, "--output-dir", run]
    status, out, err = python("-c", STOPPED_AT_STEP_2, SCRIPT, *words, env={"PYTHONIOENCODING": "cp1252"})
    assert status == 128 + getattr(signal, "SIGBREAK", signal.SIGTERM) and checkpoint_steps(run) == [2], err
    assert str(run / "run_config.json") in out.splitlines()[-1]
    assert cli("--config", run / "run_config.json", "--resume-from", "latest").status == 0
    assert checkpoint_steps(run) == [2, 4]
