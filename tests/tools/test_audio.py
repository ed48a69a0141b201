"""Reading audio files, and their level."""

import pytest
import torch

from acestep_lora.tools.songs.audio import loudness, normalised, read_audio
from helpers import tone, write_audio

pytestmark = pytest.mark.usefixtures("audio_install")


@pytest.mark.parametrize(
    ("name", "rate", "hertz"),
    [("a.wav", 22050, [440]), ("a.flac", 96000, [440, 660, 100, 200, 300, 900])]
    + [(f"a.{suffix}", 44100, [440, 660]) for suffix in ("mp3", "M4A", "aac")]
    + [(f"a.{suffix}", 48000, [440, 660]) for suffix in ("ogg", "opus")],
)
def test_every_format_becomes_48_khz_stereo(tmp_path, capsys, name, rate, hertz):
    audio = read_audio(write_audio(tmp_path / name, tone(1, rate, hertz), rate))
    assert audio.shape[0] == 2 and 47900 < audio.shape[1] < 51000 and not capsys.readouterr().err
    assert (torch.fft.rfft(audio[:, 12000:36000]).abs().argmax(1) * 2).tolist() == (hertz * 2)[:2]
    assert audio[:, 12000:36000].std(1).tolist() == pytest.approx([0.3 / 2**0.5] * 2, rel=0.1)


def test_loudness_and_normalisation():
    sine = torch.from_numpy(tone(25, hertz=(997, 0), level=1))
    assert loudness(sine) == pytest.approx(-3.01, abs=0.02)  # the standard's own example
    assert loudness(torch.cat([sine, sine * 0.01], 1)) == pytest.approx(-3.01, abs=0.05)
    assert loudness(normalised(sine * 0.01, "loudness")) == pytest.approx(-14, abs=0.01)
    assert normalised(sine * 0.01, "peak").max() == pytest.approx(10 ** (-1 / 20))
    assert not normalised(sine * 0, "loudness").any()
