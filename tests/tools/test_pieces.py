"""Long recordings: where they are cut, and what each piece gets."""

import shutil

import numpy as np
import pytest
import torch

from acestep_lora.tools import audio
from acestep_lora.tools.audio import SAMPLES_A_FRAME, read_audio
from acestep_lora.tools.songs import encoding, planning
from acestep_lora.tools.songs.pieces import quiet_cuts
from helpers import snapshot, write_audio
from preparing import cells, draft_with, first_samples, forbid_encoding_audio, stored, without_the_vae, write_texts

pytestmark = pytest.mark.usefixtures("audio_install")
SHEET = 'FILE "set.wav" WAVE\nTRACK 01 AUDIO\nINDEX 01 00:00:30\nTRACK 02 AUDIO\nTITLE "Encore"\nINDEX 01 00:02:00\n'


def noise_with_pauses(seconds, pauses, rate=48000):
    samples = np.random.default_rng(0).uniform(-0.3, 0.3, (2, int(seconds * rate))).astype(np.float32)
    for middle in pauses:
        samples[:, int((middle - 0.2) * rate) : int((middle + 0.2) * rate)] *= 0.01
    return samples


@pytest.fixture
def recording(tmp_path, monkeypatch):
    """Nine seconds, which --split 4 cuts at 3.2 s and 6 s."""
    without_the_vae(monkeypatch)
    write_texts(tmp_path / "audio", {"set.caption.txt": "live", "set.json": {"is_instrumental": True}})
    return write_audio(tmp_path / "audio/set.wav", noise_with_pauses(9, [1, 3.2, 6]))


def of_each(tmp_path, key):
    return [song["metadata"][key] for song in stored(tmp_path / "tensors").values()]


def frames_of_each(tmp_path):
    return [len(song["target_latents"]) for song in stored(tmp_path / "tensors").values()]


def test_pieces_of_any_sound_keep_the_limit_and_are_never_slivers():
    generator = np.random.default_rng(0)
    for _ in range(300):
        limit = int(generator.integers(25, 200))
        powers = generator.random(generator.integers(limit + 1, 1000)) ** generator.integers(0, 30)
        powers *= generator.random() > 0.1
        line_starts = sorted(generator.integers(0, len(powers), 40))
        lengths = np.diff([0, *quiet_cuts(powers, limit, line_starts), len(powers)])
        assert lengths.max() <= limit
        assert lengths[:-1].min() >= limit // 2
        assert lengths[-1] >= limit / 10


def test_a_steady_sound_is_cut_at_the_limit():
    assert quiet_cuts(np.ones(250), 100, []) == [100, 200]


def test_a_pause_wins_over_a_silent_instant():
    powers = np.ones(150)
    powers[60:80] = 0.01
    powers[95] = 0
    assert 65 <= quiet_cuts(powers, 100, [])[0] <= 75


def test_a_line_that_is_stamped_just_before_a_cut_starts_the_next_piece():
    assert quiet_cuts(np.ones(150), 100, [50, 97]) == [97]


@pytest.mark.parametrize(("name", "rate"), [("other.wav", 48000), ("other.mp3", 44100)])
def test_the_pieces_are_the_recording_sample_for_sample(prepared, tmp_path, monkeypatch, name, rate):
    without_the_vae(monkeypatch)
    path = write_audio(tmp_path / "audio" / name, noise_with_pauses(9.01, [1, 3.2, 6], rate), rate)
    heard = []
    monkeypatch.setattr(encoding, "encode", lambda vae, piece: heard.append(piece) or first_samples(vae, piece))
    assert prepared("--split", 4, "--instrumental").status == 0
    assert frames_of_each(tmp_path) == [80, 70, 75]
    assert torch.equal(torch.cat(heard, 1), read_audio(path)[:, : 225 * SAMPLES_A_FRAME])


def test_a_recording_over_the_limit_of_a_song_is_only_ever_held_in_pieces(prepared, recording, monkeypatch):
    monkeypatch.setattr(audio, "MOST_SAMPLES", 4 * 48000)
    sizes = []
    read = audio.AudioReader.read
    monkeypatch.setattr(audio.AudioReader, "read", lambda self, size: sizes.append(size) or read(self, size))
    assert "give `prepare` --split" in prepared().err
    assert max(sizes) == 48000
    assert prepared("--split", 4).status == 0
    assert max(sizes) == 80 * SAMPLES_A_FRAME


def test_a_song_longer_than_the_apps_make_is_named(prepared, recording, monkeypatch):
    monkeypatch.setattr(planning, "LONGEST_GENERATED_SECONDS", 8)
    assert "set.wav: the apps make no song of over 10 minutes; --split" in prepared("--dry-run").err


def test_a_dry_run_shows_the_cuts(prepared, recording, tmp_path):
    rows = cells(prepared("--split", 4, "--dry-run").out)
    assert ["set.wav#1", "0:00.00", "0:03.20", "the start"] in rows
    assert ["set.wav#2", "0:03.20", "0:06.00", "a quiet moment"] in rows
    assert not (tmp_path / "tensors").exists()


def test_a_song_within_the_limit_is_left_as_it_is(prepared, recording, tmp_path):
    prepared()
    assert "(1 unchanged)" in prepared("--split", 9).out


def test_timed_lyrics_go_to_the_piece_in_which_they_are_sung(prepared, recording, tmp_path):
    lyrics = "[00:00.50]one\n[00:02.00][00:08.00]again\n[Chorus]\n[00:06.30]three\n[00:20.00]too late"
    write_texts(tmp_path / "audio", {"set.json": {}, "set.lrc": lyrics})
    result = prepared("--split", 4)
    assert of_each(tmp_path, "lyrics") == ["one\nagain", "[Instrumental]", "[Chorus]\nthree\nagain"]
    assert "the lyrics from 'too late' on are timed after its end" in result.err


def test_show_gives_one_piece_or_all_of_a_recording(prepared, recording, tmp_path):
    write_texts(tmp_path / "audio", {"set.json": {}, "set.lrc": "[00:00.50]early\n[00:07.00]late"})
    one = prepared("--split", 4, "--show", "set.wav#3").out
    assert "# Lyric\nlate<" in one
    assert "early" not in one
    assert prepared("--split", 4, "--show", "set").out.count("# Lyric\n") == 3


def test_a_song_with_untimed_lyrics_stays_whole(prepared, recording, tmp_path):
    write_texts(tmp_path / "audio", {"set.lyrics.txt": "one\ntwo"})
    result = prepared("--split", 4)
    assert of_each(tmp_path, "lyrics") == ["one\ntwo"]
    assert "set.wav: it is not cut, since its lyrics have no times" in result.err


def test_a_cue_sheet_cuts_without_a_flag_and_keeps_what_precedes_its_first_track(prepared, recording, tmp_path):
    write_texts(tmp_path / "audio", {"set.cue": SHEET})
    result = prepared()
    assert frames_of_each(tmp_path) == [50, 175]
    assert ["set.wav#2", "0:02.00", "0:09.00", "track 2 Encore"] in cells(result.out)
    assert result.err == ""


def test_a_track_records_the_id_of_its_uncut_recording(prepared, recording, tmp_path):
    prepared()
    whole = of_each(tmp_path, "song_id")
    write_texts(tmp_path / "audio", {"set.cue": SHEET})
    prepared()
    assert of_each(tmp_path, "recording_id") == 2 * whole


def test_a_cue_sheet_alone_does_not_cost_a_song_its_untimed_lyrics(prepared, recording, tmp_path):
    write_texts(tmp_path / "audio", {"set.cue": SHEET, "set.lyrics.txt": "one\ntwo"})
    assert "set.wav: it is not cut, since its lyrics have no times" in prepared().err
    assert of_each(tmp_path, "lyrics") == ["one\ntwo"]


def test_a_sheet_that_is_longer_than_its_recording_is_refused(prepared, recording, tmp_path):
    write_texts(tmp_path / "audio", {"set.cue": SHEET.replace("00:02:00", "02:00:00")})
    status, _, err = prepared("--dry-run")
    assert status == 1
    assert "it ends at 0:09.00, but set.cue starts a track at 2:00.00" in err


def test_max_duration_keeps_the_start_of_each_track(prepared, recording, tmp_path):
    write_texts(tmp_path / "audio", {"set.cue": SHEET})
    prepared("--max-duration", 1)
    whole = first_samples(None, read_audio(recording))
    first, second = (song["target_latents"] for song in stored(tmp_path / "tensors").values())
    assert torch.equal(first, whole[:25])
    assert torch.equal(second, whole[50:75])


def test_a_song_has_one_id_however_it_is_named_tagged_or_prepared(prepared, recording, tmp_path):
    prepared()
    [song_id] = of_each(tmp_path, "song_id")
    (tmp_path / "audio/copy.wav").write_bytes(recording.read_bytes() + b"JUNK\0\0\0\0")
    prepared("--normalize", "peak", "--max-duration", 2, "--instrumental")
    assert of_each(tmp_path, "song_id") == [song_id] * 2
    prepared("--split", 4, "--max-duration", 0)
    assert of_each(tmp_path, "song_id") == [song_id] * 6
    prepared(source="tensors", into="repaired")
    assert {song["metadata"]["song_id"] for song in stored(tmp_path / "repaired").values()} == {song_id}


def test_tracks_are_separate_songs_and_a_tracks_pieces_are_one(prepared, recording, tmp_path):
    write_texts(tmp_path / "audio", {"set.cue": SHEET})
    prepared()
    first, second = of_each(tmp_path, "song_id")
    prepared("--split", 5)
    assert first != second
    assert of_each(tmp_path, "song_id") == [first, second, second]


def test_whatever_shares_audio_has_one_group(prepared, recording, tmp_path):
    def groups():
        names_of = {}
        for name, song in sorted(stored(tmp_path / "tensors").items()):
            names_of.setdefault(song["metadata"]["song_group"], []).append(name)
        return sorted(names_of.values())

    write_texts(tmp_path / "audio", {"set.cue": SHEET})
    write_audio(tmp_path / "audio/s1.flac", noise_with_pauses(3, []))
    write_audio(tmp_path / "audio/mp3/s1.mp3", noise_with_pauses(3, []))
    write_audio(tmp_path / "audio/live/s1.wav", noise_with_pauses(4, []))
    prepared("--instrumental", "--split", 5)
    assert groups() == [["s1.flac", "s1.mp3"], ["s1.wav"], ["set.wav#1"], ["set.wav#2", "set.wav#3"]]
    write_audio(tmp_path / "elsewhere/set.mp3", noise_with_pauses(9, [1, 3.2, 6]))
    prepared("--instrumental", source="elsewhere")
    assert groups()[-1] == ["set.mp3", "set.wav#1", "set.wav#2", "set.wav#3"]
    (tmp_path / "audio/uncut.wav").write_bytes(recording.read_bytes())
    prepared("--instrumental", "--split", 0)
    assert groups()[-1] == ["set.mp3", "set.wav#1", "set.wav#2", "uncut.wav"]


def test_another_split_or_none_leaves_no_stale_piece(prepared, recording, tmp_path):
    for flags, count in ((["--split", 4], 3), (["--split", 7], 2), ([], 2), (["--split", 0], 1), (["--split", 4], 3)):
        prepared(*flags)
        assert len(frames_of_each(tmp_path)) == count
        assert sum(frames_of_each(tmp_path)) == 225


def test_a_copy_of_the_recording_in_another_folder_replaces_its_pieces(prepared, recording, tmp_path):
    prepared("--split", 4)
    shutil.copytree(tmp_path / "audio", tmp_path / "copy")
    prepared("--split", 0, source="copy")
    assert frames_of_each(tmp_path) == [225]


def test_the_same_split_again_changes_nothing(prepared, recording, tmp_path, monkeypatch):
    prepared("--split", 4, "--trigger", "zz")
    before = snapshot(tmp_path / "tensors")
    forbid_encoding_audio(monkeypatch)
    assert "(3 unchanged)" in prepared("--split", 4).out
    assert snapshot(tmp_path / "tensors") == before


def test_a_recording_that_cannot_be_read_is_named_once_and_the_rest_go_on(prepared, recording, tmp_path):
    write_audio(tmp_path / "audio/nan.wav", noise_with_pauses(9, []) * np.nan)
    status, _, err = prepared("--split", 4, "--instrumental")
    assert status == 1
    assert err.count("its samples hold NaN") == 1
    assert len(frames_of_each(tmp_path)) == 3


def test_tensors_cannot_be_split(prepared, songs):
    status, _, err = prepared("--split", 1, source="songs")
    assert status == 2
    assert "--split needs the audio" in err


def test_drafted_lyrics_are_cut_by_their_times_and_a_silent_piece_is_not_taken_for_an_instrumental(
    prepared, recording, tmp_path
):
    write_texts(
        tmp_path / "audio", {"set.json": {}, "set.draft.txt": draft_with(lyrics="[00:00.50] one\n\n[00:07.00] two")}
    )
    status, _, err = prepared("--split", 4)
    assert status == 2
    assert "no lyrics were found for set.wav#2." in err
    assert prepared("--split", 4, "--instrumental").status == prepared().status == 0
    assert of_each(tmp_path, "lyrics") == ["one", "[Instrumental]", "two"]
