"""One command from bare audio files to export/."""

import json
import shlex
import shutil
import signal
from collections import Counter
from types import SimpleNamespace

import pytest

import acestep_lora
import planner
from acestep_lora.checkpoint import SafetensorsFile
from acestep_lora.tools.describe import captions as captioning
from acestep_lora.tools.describe import lyrics
from acestep_lora.tools.songs import encoding
from helpers import ROOT, metrics, posix_only, snapshot, tone, write_audio
from preparing import captions, stored

NAMES = ["one.flac", "three.wav", "two.mp3"]
WORDS = "The river runs"
CAPTION = "indie folk, warm vocals"


@pytest.fixture(scope="module")
def checkpoints(audio_install, tmp_path_factory):
    folder = shutil.copytree(audio_install, tmp_path_factory.mktemp("install") / "checkpoints")
    planner.write_planner(folder / planner.FOLDER)
    return folder


def write_album(folder):
    for number, name in enumerate(NAMES, 1):
        write_audio(folder / "songs" / name, tone(0.3, level=0.1 * number))


@pytest.fixture
def line(checkpoints, tmp_path, monkeypatch):
    """The README's first command, made short. Whisper is a stand-in that hears one line in every song."""
    write_album(tmp_path)
    monkeypatch.chdir(tmp_path)
    whisper = SimpleNamespace(hear=lambda *arguments: lyrics.Heard("en", [lyrics.Segment(0, 1, WORDS)]))
    monkeypatch.setattr(lyrics, "Whisper", lambda *arguments: whisper)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    first = next(text for text in readme.splitlines() if text.startswith("acestep-lora "))
    return [*shlex.split(first, comments=True)[1:], "-c", checkpoints, "--device", "cpu", "--rank", 2, "--epochs", 4]


def without_caption(line):
    return [word for word in line if word not in ("--caption", CAPTION)]


def test_the_readmes_line_needs_no_planner(cli, line, audio_install, tmp_path):
    status, _, err = cli(*line, "--checkpoint-dir", audio_install)  # this install has none, and the Hub is off
    assert status == 0, err
    tensors = tmp_path / "preprocessed_tensors/songs"
    assert captions(tensors) == dict.fromkeys(NAMES, f"mystyle, {CAPTION}")
    assert {song["metadata"]["lyrics"] for song in stored(tensors).values()} == {WORDS}
    for file in ("my_style/adapter_model.safetensors", "my_style.safetensors"):
        assert SafetensorsFile(tmp_path / "my_style/export" / file).metadata["modelspec.trigger_phrase"] == "mystyle"


def test_from_bare_audio_files_to_the_export(cli, line, tmp_path):
    status, out, err = cli(*without_caption(line))
    assert status == 0, err
    tensors = tmp_path / "preprocessed_tensors/songs"
    assert captions(tensors) == dict.fromkeys(NAMES, f"mystyle, {planner.CAPTION}")
    assert {song["metadata"]["lyrics"] for song in stored(tensors).values()} == {WORDS}
    assert out.index(f"mystyle, {planner.CAPTION}"[:20]) < out.index("step 1/4")
    assert (tmp_path / "my_style/export/my_style/adapter_config.json").is_file()
    assert (tmp_path / "my_style/export/my_style.safetensors").is_file()
    assert json.loads((tmp_path / "my_style/run_config.json").read_text())["hint_ratio"] == 0.5


@posix_only  # the printed command is read as a POSIX shell would
def test_a_stop_in_each_stage_prints_the_command_that_goes_on_and_repeats_no_work(cli, line, tmp_path, monkeypatch):
    done = Counter()

    def stop_before_the_second(owner, name):
        work = getattr(owner, name)

        def counted(*arguments):
            if done[name] == 1 and not done[f"stop in {name}"]:
                done[f"stop in {name}"] = 1
                signal.raise_signal(signal.SIGINT)
            result = work(*arguments)
            done[name] += 1
            return result

        monkeypatch.setattr(owner, name, counted)

    stop_before_the_second(captioning.Captioner, "caption")
    stop_before_the_second(lyrics.Whisper(), "hear")
    stop_before_the_second(encoding, "encode")
    stop_before_the_second(acestep_lora.Trainer, "train_step")
    words = line = without_caption(line)
    for _ in range(4):
        status, out, err = cli(*words)
        assert status == 130, err
        words = shlex.split(out.splitlines()[-1])[2:]
    assert cli(*words).status == 0
    assert [done[name] for name in ("caption", "hear", "encode", "train_step")] == [3, 3, 3, 4]

    write_album(tmp_path / "unbroken")
    monkeypatch.chdir(tmp_path / "unbroken")
    assert cli(*line).status == 0
    assert snapshot(tmp_path / "my_style/export") == snapshot(tmp_path / "unbroken/my_style/export")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--rank 0", "--rank cannot be"),
        ("--target-modules q_prj", "no linear layer is named q_prj"),
        ("--split never", "--split"),
        ("--caption-model 7B", "--caption-model"),
        ("--init-from nowhere", "nowhere is not an adapter"),
        ("--resume-from nowhere", "is not a folder"),
        ("--preserve-dir songs", "3 audio files and no tensors"),
        ("--sample-prompts nowhere.txt", "nowhere.txt"),
        ("--model turbbo", "nearest valid one is turbo"),
        ("--device cuda:9", "cuda:9"),
        ("--output-dir taken", "already holds a run"),
        ("--output-dir taken/metrics.jsonl/run", "cannot write to"),
    ],
)
def test_every_flag_is_checked_before_any_work(cli, line, tmp_path, words, message):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/metrics.jsonl").touch()
    before = snapshot(tmp_path)
    status, _, err = cli(*without_caption(line), *words.split())
    assert status == 2 and message in err and snapshot(tmp_path) == before


def test_songs_without_lyrics_stop_it_and_a_bad_song_is_skipped_only_when_asked(cli, line, tmp_path):
    line.remove("--describe")
    status, _, err = cli(*line)
    assert status == 2 and "--instrumental" in err and "--describe" in err
    (tmp_path / "songs/cut.flac").write_bytes(b"fLaC")
    status, _, err = cli(*line, "--instrumental")
    assert status == 1 and "cut.flac" in err and "--skip-invalid" in err and not (tmp_path / "my_style").exists()
    assert cli(*line, "--instrumental", "--skip-invalid").status == 0
    assert len(metrics(tmp_path / "my_style")[0]["draws"]) == 3


def test_the_songs_are_prepared_for_the_model_of_the_first_adapter(cli, line, fit, xl_model, tmp_path):
    line.remove("--describe")
    first = fit("first", model=xl_model, max_steps=1).adapter_path
    assert cli(*line, "--instrumental", "--init-from", first, "--resume-from", "latest").status == 0
    assert {song["metadata"]["model"] for song in stored(tmp_path / "preprocessed_tensors/songs").values()} == {
        xl_model.name
    }


def test_two_albums_in_folders_of_one_name_do_not_share_their_tensors(cli, line, tmp_path):
    line[line.index("--describe")] = "--instrumental"
    write_audio(tmp_path / "other/songs/only.wav", tone(0.3, level=0.7))
    for songs, output in (("songs", "first"), ("other/songs", "second"), ("songs", "third")):
        assert cli(*line, "--audio-dir", songs, "--output-dir", output, "--epochs", 1).status == 0
    assert [len(metrics(tmp_path / name)[0]["draws"]) for name in ("first", "second", "third")] == [3, 1, 3]
    assert len(list(tmp_path.glob("preprocessed_tensors/*"))) == 2
