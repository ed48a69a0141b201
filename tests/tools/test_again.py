"""The same --audio-dir line again."""

import re
import shutil
from pathlib import Path

import pytest

from acestep_lora import settings
from acestep_lora.tools import again
from acestep_lora.tools.adapters.reading import read_adapter
from acestep_lora.tools.songs import encoding
from doc_commands import work_in
from helpers import ctrl_c_after, metrics, posix_only, printed_commands, same_adapter, snapshot, tone, write_audio

pytestmark = posix_only  # printed commands are read as a POSIX shell would
LINE = ["--audio-dir", "songs", "--trigger", "zz", "--caption", "calm folk", "--output-dir", "run", "--rank", "2"]
SHORT = [*LINE, "--epochs", "3"]


def write_song(number):
    write_audio(Path(f"songs/{number}.wav"), tone(0.2, hertz=(200 + 50 * number, 330)))
    Path(f"songs/{number}.lyrics.txt").write_text(f"The river runs\nfor {number} days")


@pytest.fixture(autouse=True)
def project(audio_install, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    work_in(tmp_path / "project", audio_install, monkeypatch)
    write_song(0)
    write_song(1)
    return tmp_path / "project"


@pytest.fixture
def encoded(monkeypatch):
    """The names of the songs that any model has worked on."""
    names = []
    run_pass = encoding.Encoder.run_pass

    def counted(encoder, title, jobs, *rest):
        names.extend(job.song.name for job in jobs)
        run_pass(encoder, title, jobs, *rest)

    monkeypatch.setattr(encoding.Encoder, "run_pass", counted)
    return names


def test_it_goes_on_trains_longer_and_then_only_says_where_the_adapter_is(cli, project, encoded, monkeypatch):
    ctrl_c_after(monkeypatch, 2)
    status, out, _ = cli(*SHORT)
    assert status == 130 and printed_commands(out) == [SHORT]
    encoded.clear()
    assert cli(*SHORT).status == 0
    assert cli(*SHORT, "--output-dir", "unbroken").status == 0
    assert same_adapter("run/export/run", "unbroken/final")

    before = snapshot(project)
    status, out, _ = cli(*SHORT)
    assert status == 0 and "load the folder run/export/run\n" in out and snapshot(project) == before
    assert cli(*printed_commands(out)[-1]).status == 0
    assert len(metrics("run")) == 6 and same_adapter("run/export/run", "run/final") and not encoded

    shutil.rmtree("run/export")
    assert cli(*LINE, "--max-steps", 6).status == 0 and same_adapter("run/export/run", "run/final")


def test_a_trial_goes_on_to_the_default_length_when_its_own_is_left_out(cli, monkeypatch):
    monkeypatch.setattr(settings, "DEFAULT_STEPS", 10)
    for words, steps in ((SHORT, 3), (LINE, 10), ([*LINE, "--epochs", 11], 11), (LINE, 11)):
        assert cli(*words).status == 0
        assert len(metrics("run")) == steps


def test_the_line_after_a_stop_does_not_overwrite_again(cli, monkeypatch):
    cli(*LINE, "--epochs", 1, "--seed", 1)
    ctrl_c_after(monkeypatch, 2)
    assert printed_commands(cli(*SHORT, "--overwrite").out) == [SHORT]


def add_a_song():
    write_song(2)


def remove_a_song():
    Path("songs/1.wav").unlink()


def correct_the_lyrics():
    Path("songs/1.lyrics.txt").write_text("The river ran")


def master_anew():
    write_audio(Path("songs/1.wav"), tone(0.2, level=0.8))


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (add_a_song, "songs added: 2.wav"),
        (remove_a_song, "songs missing: 1.wav"),
        (correct_the_lyrics, "the lyrics changed in 1.wav"),
        (master_anew, "the audio changed in 1.wav"),
        (["--trigger", "yy"], "the trigger word was zz and is now yy"),
        (["--caption", "loud"], "the caption changed"),
        (["--normalize", "peak"], "--normalize changed"),
        (["--lr", "0.01"], "--lr was 0.0003 and is now 0.01"),
        (["--epochs", "1"], "asks for 1 updates, and the run has made 2"),
        (["--model", "xl-base"], "--model was turbo and is now xl-base"),
    ],
)
def test_a_difference_is_refused_first_with_lines_that_work(cli, project, encoded, monkeypatch, change, difference):
    ctrl_c_after(monkeypatch, 2)
    cli(*SHORT)
    more = change if isinstance(change, list) else change() or []
    before = snapshot(project)
    encoded.clear()
    status, _, err = cli(*SHORT, *more)
    assert status == 2 and difference in err
    assert snapshot(project) == before and not encoded

    lines = printed_commands(err)
    assert ["--init-from" in words for words in lines] == ([False] if "--model" in more else [True, False])
    stored = snapshot(project / "run")
    for words in lines:
        assert cli(*words).status == 0
    assert len(list(project.glob("run_[23]/export/*.safetensors"))) == len(lines)
    assert snapshot(project / "run") == stored


def test_after_another_line_has_changed_the_cache_the_first_still_goes_on(cli, monkeypatch):
    ctrl_c_after(monkeypatch, 2)
    cli(*SHORT)
    cli(*SHORT, "--trigger", "yy", "--output-dir", "other")
    assert cli(*SHORT).status == 0
    cli(*SHORT, "--output-dir", "unbroken")
    assert same_adapter("run/final", "unbroken/final")


def test_with_resume_from_the_settings_may_change_but_the_songs_are_still_checked_first(cli, project):
    cli(*SHORT)
    resuming = [*LINE, "--epochs", 4, "--resume-from", "latest"]
    assert cli(*resuming, "--lr", 0.01).status == 0 and metrics("run")[-1]["lr"] > 3e-4
    add_a_song()
    before = snapshot(project)
    status, _, err = cli(*resuming, "--allow-changed-songs")
    assert status == 2 and snapshot(project) == before
    assert cli(*printed_commands(err)[0]).status == 0


def test_a_mended_trigger_word_is_not_claimed_by_a_finished_run(cli):
    cli(*SHORT)
    status, out, _ = cli(*SHORT, "--trigger", "yy", "--allow-changed-songs")
    assert status == 0 and 'trigger word "zz"' in out and read_adapter("run/export/run").trigger_phrase == "zz"


def test_a_run_that_recorded_no_line_is_compared_with_its_tensors(cli, monkeypatch):
    ctrl_c_after(monkeypatch, 2)
    cli(*SHORT)
    Path("run/line.json").unlink()
    assert "the caption changed" in cli(*SHORT, "--caption", "loud").err
    assert "--rank was 2 and is now 4" in cli(*SHORT, "--rank", 4).err
    Path("songs/1.lyrics.txt").rename("kept.txt")
    correct_the_lyrics()
    assert "the lyrics changed" in cli(*SHORT).err
    Path("kept.txt").replace("songs/1.lyrics.txt")

    assert cli(*SHORT, "--trigger", "yy", "--output-dir", "other").status == 0  # which rewrites the cache
    assert "the caption changed" in cli(*SHORT, "--trigger", "yy").err
    assert cli(*SHORT).status == 0 and len(metrics("run")) == 3


def test_a_run_from_another_models_adapter_resumes_without_that_adapter(cli, fit, xl_model, monkeypatch):
    first = fit("first", model=xl_model, max_steps=1).adapter_path
    ctrl_c_after(monkeypatch, 2)
    assert cli(*SHORT, "--init-from", first).status == 130
    assert "--init-from" not in printed_commands(cli(*SHORT, "--init-from", first, "--trigger", "yy").err)[1]
    shutil.rmtree(first.parent)
    assert cli(*SHORT, "--init-from", first.with_name("renamed")).status == 0


def test_a_project_that_has_moved_encodes_nothing(cli, project, encoded, monkeypatch):
    ctrl_c_after(monkeypatch, 2)
    cli(*SHORT)
    monkeypatch.chdir(project.rename(project.with_name("moved")))
    encoded.clear()
    assert printed_commands(cli("inspect", "run").out) == [SHORT]
    assert cli(*SHORT).status == 0 and not encoded


@pytest.mark.parametrize("is_absolute", [False, True])
def test_the_next_step_is_the_users_line_wherever_the_run_and_the_user_are(cli, project, monkeypatch, is_absolute):
    ctrl_c_after(monkeypatch, 2)
    cli(*(project / word if is_absolute and word in ("songs", "run") else word for word in SHORT))
    cli(*SHORT, "--trigger", "yy", "--output-dir", "other")  # which rewrites the cache
    Path("run").rename("first try")
    monkeypatch.chdir(project.parent)
    project.rename("moved")
    (words,) = printed_commands(cli("inspect", "moved/first try").out)
    assert words[:2] == ["--audio-dir", "moved/songs"] and cli(*words).status == 0
    assert len(metrics("moved/first try")) == 3 and read_adapter("moved/first try").trigger_phrase == "zz"


def test_a_line_that_another_has_overtaken_is_not_advised(cli, monkeypatch):
    cli(*SHORT)
    ctrl_c_after(monkeypatch, 5)
    cli("--config", "run/run_config.json", "--resume-from", "latest", "--epochs", 6)
    assert cli(*printed_commands(cli("inspect", "run").out)[-1]).status == 0 and len(metrics("run")) == 6


def test_the_flags_that_errors_advise_need_no_new_run(cli, monkeypatch):
    ctrl_c_after(monkeypatch, 2)
    cli(*SHORT)
    assert cli(*SHORT, "--quantize", "int8", "--precision", "fp16").status == 0


def test_a_trial_without_held_out_songs_does_not_become_the_real_run(cli, monkeypatch):
    monkeypatch.setattr(again, "FEWEST_SONGS_TO_SPLIT", 2)
    cli(*SHORT)
    status, _, err = cli(*LINE)
    assert status == 2 and "too short to hold songs out" in err


def test_a_tensor_line_never_resumes_unasked(cli):
    cli(*SHORT)
    status, _, err = cli("--tensor-dir", "preprocessed_tensors/songs", "--output-dir", "run", "--epochs", 9)
    assert status == 2 and "already holds a run" in err


def test_a_second_line_cannot_change_the_tensors_between_preparing_and_training(cli, monkeypatch):
    from acestep_lora.tools import album

    train = album.train
    second = []

    def with_a_second_line(*arguments, **more):
        monkeypatch.setattr(album, "train", train)
        second.append(cli(*SHORT, "--trigger", "yy", "--output-dir", "other"))
        return train(*arguments, **more)

    monkeypatch.setattr(album, "train", with_a_second_line)
    assert cli(*SHORT).status == 0 and read_adapter("run").trigger_phrase == "zz"
    assert second[0].status == 2 and "a run is training on" in second[0].err


@pytest.mark.parametrize("words", [[], ["songs"], ["--epochs", "3"]])
def test_a_line_without_its_flag_is_shown_the_usual_one(cli, words):
    status, _, err = cli(*words)
    (line,) = printed_commands(err)
    assert status == 2 and line[:2] == ["--audio-dir", "songs"] and "--describe" in line


def test_only_verbose_tells_of_the_device_and_every_song(cli):
    for number in range(2, 7):
        write_song(number)
    details = [r"Device: cpu", r"Memory: ", r"Conditions 7 of 7: 6\.wav", r"step 1: loss on learned", r"Saved "]
    line = [*LINE, "--max-steps", 1, "--val-every", 1]
    verbose = cli(*line, "--verbose").out
    calm = cli(*line, "--trigger", "yy", "--overwrite").out
    assert all(re.search(pattern, verbose) and not re.search(pattern, calm) for pattern in details)
    assert [calm.count(f"{number}.wav") for number in range(7)] == [1] * 7
