"""Reading audio files, and their level."""

import numpy as np
import pytest
import torch

from acestep_lora import InputError
from acestep_lora.tools.audio import read_audio, survey
from acestep_lora.tools.songs.folder import files_in
from helpers import tone, write_audio
from preparing import ape_tag

av = pytest.importorskip("av")


@pytest.mark.parametrize(
    ("name", "rate", "hertz"),
    [("a.wav", 22050, [440]), ("a.flac", 96000, [440, 660])]
    + [(f"a.{suffix}", 44100, [440, 660]) for suffix in ("mp3", "M4A", "aac")]
    + [(f"a.{suffix}", 48000, [440, 660]) for suffix in ("ogg", "opus")],
)
def test_every_format_becomes_48_khz_stereo(tmp_path, capsys, name, rate, hertz):
    audio = read_audio(write_audio(tmp_path / name, tone(1, rate, hertz), rate))
    assert audio.shape[0] == 2 and 47900 < audio.shape[1] < 51000 and not capsys.readouterr().err
    assert (torch.fft.rfft(audio[:, 12000:36000]).abs().argmax(1) * 2).tolist() == (hertz * 2)[:2]
    assert audio[:, 12000:36000].std(1).tolist() == pytest.approx([0.3 / 2**0.5] * 2, rel=0.1)


def test_surround_is_mixed_down_with_its_centre(tmp_path):
    left, right, centre, bass, left_back, right_back = hertz = [440, 660, 100, 50, 300, 900]
    audio = read_audio(write_audio(tmp_path / "a.flac", tone(1, hertz=hertz, level=0.1)))
    levels = torch.fft.rfft(audio).abs() / 24000 / 0.1
    assert levels[0, [left, centre, left_back, right, bass]].tolist() == pytest.approx(
        [1, 0.707, 0.707, 0, 0], abs=0.01
    )
    assert levels[1, [right, centre, right_back, left]].tolist() == pytest.approx([1, 0.707, 0.707, 0], abs=0.01)
    loud = read_audio(write_audio(tmp_path / "loud.flac", tone(0.2, hertz=[440] * 6, level=0.9)))
    assert loud.abs().max() == pytest.approx(1)


def test_damage_that_the_decoder_finds_is_named(tmp_path, capsys):
    path = write_audio(tmp_path / "a.flac", tone(4))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    assert 48000 < read_audio(path).shape[1] < 3 * 48000
    assert "a.flac may be damaged or cut off" in capsys.readouterr().err


@pytest.mark.parametrize("id3v1", [b"", b"TAG" + bytes(125)])
def test_a_picture_in_a_tag_at_the_end_is_neither_audio_nor_damage(tmp_path, capsys, id3v1):
    plain = write_audio(tmp_path / "plain.mp3")
    picture = np.random.default_rng(0).bytes(300_000)
    (tmp_path / "a.mp3").write_bytes(plain.read_bytes() + ape_tag(b"Cover Art (Front)", picture) + id3v1)
    tagged, expected = read_audio(tmp_path / "a.mp3"), read_audio(plain)
    assert torch.equal(tagged[:, : expected.shape[1]], expected)
    assert tagged.shape[1] < expected.shape[1] + 1152  # FFmpeg keeps the last frame's padding in a file of this size
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.webm", "libopus"), ("a.mp4", "aac"), ("a.wma", "wmav2"), ("a.wv", "wavpack"), ("a.caf", "pcm_s16le")],
)
def test_whatever_decodes_is_a_song(tmp_path, name, codec):
    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream(codec, rate=48000, bit_rate=128_000)
        frame = av.AudioFrame.from_ndarray(tone(2), format="fltp", layout="stereo")
        frame.sample_rate = 48000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    (tmp_path / "notes.bin").write_bytes(np.random.default_rng(0).bytes(50_000))
    assert files_in(tmp_path).songs == [tmp_path / name]
    assert survey(tmp_path / name).samples / 48000 == pytest.approx(2, abs=0.1)
    assert read_audio(tmp_path / name).shape[1] / 48000 == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("size", [b"\xff\xff\xff\xff", b"\0\0\x10\0"])
def test_a_wav_whose_header_states_too_much_is_whole(tmp_path, capsys, size):
    path = write_audio(tmp_path / "a.wav", tone(1))
    data = path.read_bytes()
    size_at = data.index(b"data") + 4
    path.write_bytes(b"RIFF" + size + data[8:size_at] + b"\xff\xff\xff\xff" + data[size_at + 4 :])
    assert survey(path).samples == 48000
    assert read_audio(path).shape == (2, 48000) and not capsys.readouterr().err


def headerless_mp3(path, samples, bit_rate):
    with av.open(str(path), "w", options={"write_xing": "0", "id3v2_version": "0"}) as container:
        stream = container.add_stream("libmp3lame", rate=48000, bit_rate=bit_rate)
        frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="stereo")
        frame.sample_rate = 48000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path.read_bytes()


@pytest.mark.parametrize("suffix", ["aac", "mp3"])
def test_a_whole_file_whose_length_is_only_estimated_is_not_doubted(tmp_path, capsys, suffix):
    quiet = tone(3, level=0)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 48000)).astype(np.float32)
    path = tmp_path / f"a.{suffix}"
    if suffix == "aac":
        write_audio(path, np.concatenate([quiet, noise], 1))
    else:
        path.write_bytes(headerless_mp3(path, quiet, 32_000) + headerless_mp3(path, noise, 320_000))
    with av.open(str(path)) as container:
        assert container.duration > 8 * av.time_base
    assert read_audio(path).shape[1] / 48000 == pytest.approx(4, abs=0.15) and not capsys.readouterr().err
    assert survey(path).samples / 48000 == pytest.approx(4, abs=0.15)


def test_joined_mp3s_are_read_through(tmp_path, capsys):
    parts = [(44100, [440, 440]), (48000, [660]), (32000, [880, 880]), (44100, [220, 220])]
    files = [write_audio(tmp_path / "part.mp3", tone(1, rate, hertz), rate).read_bytes() for rate, hertz in parts]
    (tmp_path / "a.mp3").write_bytes(b"".join(files))
    audio = read_audio(tmp_path / "a.mp3")
    middles = [audio[1, second * 48000 + 18000 :][:12000] for second in range(4)]
    assert [int(torch.fft.rfft(middle).abs().argmax()) * 4 for middle in middles] == [440, 660, 880, 220]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("content", "reason"), [(b"", "the file is empty"), (b"ID3", "cannot be decoded")])
def test_an_empty_mp3_is_one_clear_line(tmp_path, capfd, content, reason):
    (tmp_path / "a.mp3").write_bytes(content)
    with pytest.raises(InputError, match=reason):
        read_audio(tmp_path / "a.mp3")
    assert capfd.readouterr().err == ""


def ogg_checksum(page):
    value = 0
    for byte in page:
        value ^= byte << 24
        for _ in range(8):
            value = (value << 1 ^ (0x04C11DB7 if value >> 31 else 0)) & 0xFFFFFFFF
    return value


def test_an_ogg_file_that_ends_before_its_last_packet_has_its_true_length(tmp_path):
    """As libsndfile writes Vorbis."""
    path = tmp_path / "a.ogg"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("vorbis", rate=48000, options={"strict": "experimental"})
        frame = av.AudioFrame.from_ndarray(tone(2.5), format="fltp", layout="stereo")
        frame.sample_rate = 48000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    data = path.read_bytes()
    start = data.rindex(b"OggS")
    page = bytearray(data[start:])
    page[6:14] = (117_600).to_bytes(8, "little")  # the stream's last sample
    page[22:26] = bytes(4)
    page[22:26] = ogg_checksum(page).to_bytes(4, "little")
    path.write_bytes(data[:start] + page)
    assert survey(path).samples == read_audio(path).shape[1] == pytest.approx(2.5 * 48000, abs=0.06 * 48000)


@pytest.mark.parametrize("suffix", ["mp3", "wav", "flac"])
def test_a_file_whose_header_promises_three_times_its_audio_is_bad(tmp_path, suffix):
    path = write_audio(tmp_path / f"a.{suffix}", np.random.default_rng(0).uniform(-0.3, 0.3, (2, 144000)).astype("f"))
    assert survey(path).samples == pytest.approx(144000, abs=1200)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    with pytest.raises(InputError, match=r"it is cut off after [01]\.\d of its 3.0 s"):
        survey(path)
