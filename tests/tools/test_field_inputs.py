"""The inputs that people have had trouble with, from the folder beside the reference."""

import json
import shutil
from pathlib import Path

import pytest
from test_tags import write_tagged

from helpers import tone, write_audio
from preparing import stored, without_the_vae

CASES = """ddp_on_one_device description_as_custom_tag draft_contradicts_lyrics genius_glued_header
genius_lookalike_letters list_of_absent_songs musixmatch_footer one_song_a_folder prodigy_with_their_default_rate
suno_clip_json suno_info_txt suno_prompt_is_lyrics whisper_invented_credits youtube_category_genre
youtube_language_tag"""


@pytest.mark.parametrize("case", CASES.split())
def test_each_input_gets_its_expected_values(cli, reference, tmp_path, monkeypatch, case):
    if not (reference.parent / "field-inputs").is_dir():
        pytest.skip("there is no folder field-inputs beside the reference")
    without_the_vae(monkeypatch)
    folder = shutil.copytree(reference.parent / "field-inputs" / case, tmp_path / case, copy_function=shutil.copyfile)
    for inner in [folder, *filter(Path.is_dir, folder.rglob("*"))]:
        inner.chmod(0o755)
    monkeypatch.chdir(folder)
    expected = json.loads((folder / "expected.json").read_text(encoding="utf-8"))
    for number, (name, audio) in enumerate(expected["audio"].items(), 1):
        tags = {key: values[0] for key, values in audio.get("vorbis_comments", {}).items()}
        if tags or "genre" in audio:
            write_tagged(folder / name, tags or {"genre": audio["genre"]})
        else:
            write_audio(folder / name, tone(audio["seconds"], level=0.1 * number))

    def run(command, *more):
        return cli(*(word.replace("REFERENCE", str(reference)) for word in command), *more, "--device", "cpu")

    status, _, err = run(expected["command"], "--instrumental", "--checkpoint-dir", reference / "checkpoints")
    assert status == 0, err
    songs = stored(folder / expected["command"][3])
    for name, values in expected.get("metadata", {}).items():
        assert {key: songs[name.rpartition("/")[2]]["metadata"][key] for key in values} == values
    assert err.count("warning:") <= expected.get("most_warnings", 9)
    assert all(word in err for word in expected.get("must_say", []))
    assert [name for name in expected.get("never_warned", []) if name in err] == []
    if "then" in expected:
        assert run(expected["then"]["command"]).status == 0
        config = json.loads((folder / "OUT/run/run_config.json").read_text())
        assert config.items() >= expected["then"].get("run_config", {}).items()
