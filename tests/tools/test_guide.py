"""docs/guide.md, as it is written and in its order, and the help that leads to it."""

import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from acestep_lora import settings
from acestep_lora.tools.adapters.reading import read_adapter
from acestep_lora.tools.describe import lyrics
from acestep_lora.tools.sound import prompt
from doc_commands import commands_under, run_recipe, work_in
from helpers import ROOT, Page, ctrl_c_after, metrics, posix_only, printed_commands, tone, write_audio


def write_songs(numbers):
    for number in numbers:
        write_audio(Path(f"songs/A song of some length {number:02}.flac"), tone(0.2, hertz=(200 + 30 * number, 330)))


@pytest.fixture
def made_short(audio_install, tmp_path, monkeypatch):
    """The tiny models, a default length of ten epochs, and a Whisper that hears one line in every song."""
    work_in(tmp_path, audio_install, monkeypatch)
    monkeypatch.setattr(settings, "DEFAULT_STEPS", 1)
    monkeypatch.setattr(settings, "validation_interval", lambda config, split: 10)
    monkeypatch.setattr("acestep_lora.data.validation_interval", settings.validation_interval)
    monkeypatch.setattr(prompt, "DEFAULT_SECONDS", 0.2)
    monkeypatch.setitem(prompt.SECONDS_LIMITS, "least", 0.2)
    whisper = SimpleNamespace(hear=lambda *arguments: lyrics.Heard("en", [lyrics.Segment(0, 1, "The river runs")]))
    monkeypatch.setattr(lyrics, "Whisper", lambda *arguments: whisper)


@posix_only
def test_the_whole_way_from_one_folder_of_songs(made_short, cli, monkeypatch):
    def section(heading):
        return run_recipe(cli, "guide.md", heading)[-1].out

    write_songs(range(10))
    (own_line,) = commands_under("guide.md", "3. Train")
    first = cli(*own_line)
    assert (first.status, first.err) == (0, "")
    said = [
        line for line in first.out.splitlines() if not re.match(r"step \d+/|(Audio|Hints|Text|Conditions) \d", line)
    ]
    assert len(said) <= 33
    assert max(len(line) for line in said if not printed_commands(line)) <= 100
    closing = first.out.partition("\n\n")[2]
    assert closing.startswith("Better than the base model.") and section("4. Read the verdict").startswith(closing)
    listen, train_on = printed_commands(closing)
    assert printed_commands(Page(Path("my_style")).text) == [listen, train_on]
    assert Path("my_style/export/my_style/adapter_config.json").is_file()
    assert Path("my_style/export/my_style.safetensors").is_file()

    assert cli(*listen, "--saves", 1).status == 0
    section("6. Listen to the saves")
    assert cli(*printed_commands(Page(Path("my_style/listen"), "compare.html").text)[0]).status == 0
    section("7. Choose another save")
    assert Path("my_style/export/my_style_step30_strength0_8.safetensors").is_file()

    ctrl_c_after(monkeypatch, 32)
    (longer,) = commands_under("guide.md", "8. Train longer")
    stopped = cli(*longer)
    assert stopped.status == 130 and printed_commands(stopped.out)[-1] == longer and len(metrics("my_style")) == 32
    assert read_adapter("my_style/export/my_style").about["step"] == 30

    write_songs([10])
    assert printed_commands(cli(*own_line).err)[:1] == commands_under("guide.md", "9. Add songs")
    section("9. Add songs")
    mended = ["myfolk" if word == "mystyle" else word for word in own_line]
    (afresh,) = commands_under("guide.md", "10. Mend a word")
    assert printed_commands(cli(*mended).err)[1][:-1] == afresh[:-1]
    assert 'trigger word "myfolk"' in section("10. Mend a word")
    assert "trigger: mystyle" in section("11. Share it")


def help_of(cli, capsys, flag):
    with pytest.raises(SystemExit) as ending:
        cli(flag)
    assert ending.value.code == 0
    return capsys.readouterr().out


def test_the_short_help_fits_a_screen_and_the_long_one_has_every_flag(cli, capsys):
    short, long = help_of(cli, capsys, "-h"), help_of(cli, capsys, "--help")
    (usual,) = commands_under("guide.md", "3. Train")
    (shown,) = [line for line in short.splitlines() if line.startswith("acestep-lora ")]
    assert shlex.split(shown)[1:] == usual and shown in (ROOT / "README.md").read_text(encoding="utf-8")
    assert len(short.splitlines()) <= 22
    flags = {*re.findall(r"--[a-z-]+", short), *map(settings.flag, settings.OPTIONS)}
    assert flags <= set(re.findall(r"--[a-z0-9-]+", long))
