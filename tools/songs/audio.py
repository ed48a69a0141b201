"""Audio files, read as 48 kHz stereo."""

import contextlib
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...console import InputError, inline, warn
from ...decoder import FRAMES_PER_SECOND
from ...files import is_lfs_pointer
from ...song_files import MAX_FRAMES

SAMPLE_RATE = 48_000
SAMPLES_A_FRAME = SAMPLE_RATE // FRAMES_PER_SECOND
MOST_SAMPLES = MAX_FRAMES * SAMPLES_A_FRAME
BYTES_A_SAMPLE = 8  # two channels of float32
PEAK = 10 ** (-1 / 20)
# No playlists, which would make the decoder open other files or addresses.
CONTAINERS = "wav,w64,aiff,flac,mp3,ogg,mov,mp4,m4a,aac,matroska,webm"
# Tags after or between an mp3's frames reach the decoder, which refuses them.
TAG_STARTS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
MOST_DAMAGED_PACKETS = 2
LARGEST_OGG_PAGE = 65_307
UNKNOWN_WAV_SIZE = 0x7FFF_0000  # programs that write to a pipe put this or more in the header


@contextlib.contextmanager
def opened(path: Path, **options: str) -> Iterator[Any]:
    """A PyAV container that has an audio stream. Whatever goes wrong in reading it becomes an InputError."""
    import av

    options["format_whitelist"] = CONTAINERS
    try:
        if not path.stat().st_size:
            raise InputError("it cannot be decoded as audio (the file is empty); copy or export it again")
        with av.open(f"file:{path}", "r", options=options, metadata_errors="replace") as container:
            if not container.streams.audio:
                raise InputError("it holds no audio; replace it")
            yield container
    except InputError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        if is_lfs_pointer(path):
            raise InputError("it is a Git LFS pointer, not the file itself; run `git lfs pull`") from error
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, FileNotFoundError | PermissionError):
            raise InputError(f"it cannot be opened ({reason}); check it and its permissions") from error
        raise InputError(f"it cannot be decoded as audio ({reason}); export it again, as wav or flac") from error


def check_length(samples: float) -> None:
    if samples < SAMPLES_A_FRAME:
        raise InputError(f"it is shorter than one frame of {1 / FRAMES_PER_SECOND} s; replace it")
    if samples > MOST_SAMPLES:
        minutes = MOST_SAMPLES // SAMPLE_RATE // 60
        raise InputError(f"it is over the limit of {minutes} minutes; split it or give --max-duration")


class Survey(NamedTuple):
    """What a file shows without being decoded."""

    seconds: float
    channels: int
    fingerprint: str  # the same for a copy with other tags


def survey(path: Path, max_seconds: float | None = None) -> Survey:
    fingerprint = hashlib.sha256()
    ticks = 0
    with opened(path) as container:
        stream = container.streams.audio[0]
        for packet in container.demux(stream):
            ticks += packet.duration or 0
            fingerprint.update(packet)
        seconds = min(float(ticks * stream.time_base), max_seconds or math.inf)
        return Survey(seconds, stream.channels, fingerprint.hexdigest())


def lacks_its_end(path: Path) -> bool:
    """For WAV and Ogg, FFmpeg reports the length of what is there, so their own marks have to tell."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        file.seek(max(0, size - LARGEST_OGG_PAGE))
        tail = file.read()
    if start.startswith(b"RIFF"):
        stated_size = int.from_bytes(start[4:], "little")
        return size < stated_size < UNKNOWN_WAV_SIZE
    if start.startswith(b"OggS"):
        page = tail[tail.rfind(b"OggS") :]
        if len(page) < 27:
            return True
        ends_the_stream = page[5] & 4
        header_bytes = 27 + page[26]
        return not ends_the_stream or len(page) < header_bytes + sum(page[27:header_bytes])
    return False


class Decoding:
    """A container's audio frames, and what was seen on the way."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self.stream = container.streams.audio[0]
        self.damaged_packets = 0
        self.bytes_read = 0

    def frames(self) -> Iterator[Any]:
        import av

        for packet in self.container.demux(self.stream):
            self.bytes_read += packet.size
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                if not bytes(packet).startswith(TAG_STARTS):
                    self.damaged_packets += 1

    def promised_seconds(self) -> float:
        """The length that the header states, or 0. Ask once the frames are read."""
        seconds = (self.container.duration or 0) / 1e6
        # Without a header, FFmpeg divides the bytes that are there by the first bitrate, which can give far too much.
        is_estimate = seconds * (self.stream.bit_rate or 0) / 8 < 1.02 * self.bytes_read
        return 0 if is_estimate and self.container.format.name in ("mp3", "aac") else seconds


def stereo_pieces(frames: Iterable[Any]) -> Iterator[np.ndarray]:
    """Each [samples, 2]. The rate and the channels may change on the way, as in joined mp3s."""
    import av

    stretches = itertools.groupby(frames, lambda frame: (frame.sample_rate, frame.format.name, frame.layout.channels))
    for (_, _, channels), stretch in stretches:
        # FFmpeg would lower mono by 3 dB, so that is doubled here.
        resampler = av.AudioResampler("flt", "stereo" if len(channels) > 2 else None, SAMPLE_RATE)
        for frame in itertools.chain(stretch, [None]):
            for part in resampler.resample(frame):
                yield np.broadcast_to(part.to_ndarray().reshape(part.samples, -1), (part.samples, 2))


def peak_of(audio: Tensor) -> float:
    """NaN if any sample is. Makes no copy, as `abs` would."""
    samples = audio.numpy()
    return float(np.maximum(samples.max(), -samples.min()))


def read_audio(path: Path, max_seconds: float | None = None) -> Tensor:
    """[2, samples]. Mono is doubled, and more channels are mixed down."""
    limit = round(max_seconds * SAMPLE_RATE) if max_seconds else math.inf
    data = bytearray()  # grows in place, where joining pieces would hold the song twice
    with opened(path) as container:
        decoding = Decoding(container)
        is_mixed_down = decoding.stream.channels > 2
        for piece in stereo_pieces(decoding.frames()):
            data += piece.tobytes()
            if len(data) > BYTES_A_SAMPLE * min(limit, MOST_SAMPLES):
                break
        promised = decoding.promised_seconds()
    if decoding.damaged_packets > MOST_DAMAGED_PACKETS:
        raise InputError(f"{decoding.damaged_packets} stretches of it are damaged; export it again")
    samples = int(min(limit, len(data) // BYTES_A_SAMPLE))
    check_length(samples)
    seconds = samples / SAMPLE_RATE
    is_cut_off = samples < limit and (seconds < 0.95 * promised - 0.5 or lacks_its_end(path))
    if decoding.damaged_packets or is_cut_off:
        warn(f"{inline(path)} may be damaged or cut off: {seconds:.1f} s of it could be read")

    audio = torch.frombuffer(data, dtype=torch.float32).view(-1, 2)[:samples].T
    peak = peak_of(audio)
    if not math.isfinite(peak):
        raise InputError("its samples hold NaN or infinity; export it again")
    if is_mixed_down and peak > 1:  # the sum of several channels can pass full scale
        audio.div_(peak)
    return audio
