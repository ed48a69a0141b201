"""A song's peak and loudness."""

import tracemalloc

import pytest
import torch

from acestep_lora.tools.audio import read_audio
from acestep_lora.tools.level import loudness, normalise
from helpers import tone, write_audio


def test_loudness_and_normalisation():
    sine = torch.from_numpy(tone(25, hertz=(997, 0), level=1))
    assert loudness(sine) == pytest.approx(-3.01, abs=0.02)  # the standard's own example
    assert loudness(torch.cat([sine, sine * 0.01], 1)) == pytest.approx(-3.01, abs=0.05)
    assert loudness(normalise(sine * 0.01, "loudness")) == pytest.approx(-14, abs=0.01)
    assert normalise(sine * 0.01, "peak").max() == pytest.approx(10 ** (-1 / 20))
    assert not normalise(sine * 0, "loudness").any()


def test_reading_and_normalising_hold_the_song_once(tmp_path):
    pytest.importorskip("av")
    path = write_audio(tmp_path / "a.wav", tone(20))
    tracemalloc.start()
    audio = read_audio(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert audio.nbytes <= peak_bytes < 1.3 * audio.nbytes
    assert normalise(audio, "loudness").data_ptr() == audio.data_ptr()
