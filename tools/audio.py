"""Audio files, read as 48 kHz stereo."""

import contextlib
import hashlib
import itertools
import math
import re
from array import array
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data import MAX_FRAMES
from ..decoder import FRAMES_PER_SECOND
from ..runtime import InputError, inline, is_lfs_pointer, warn

SAMPLE_RATE = 48_000
SAMPLES_A_FRAME = SAMPLE_RATE // FRAMES_PER_SECOND
MOST_SAMPLES = MAX_FRAMES * SAMPLES_A_FRAME
BYTES_A_SAMPLE = 8  # two channels of float32
PEAK = 10 ** (-1 / 20)
# No playlists, which would make the decoder open other files or addresses.
CONTAINERS = (
    "wav,w64,aiff,caf,au,flac,ape,wv,tta,tak,shn,dsf,iff,mp3,ogg,aac,loas,mpc,mpc8,ac3,eac3,dts,dtshd,truehd,amr,oma,"
    "voc,sox,ircam,nistsphere,mov,matroska,asf,avi,flv,mpeg,mpegts,mxf,nut,rm"
)
# Tags after or between an mp3's frames reach the decoder, which refuses them.
TAG_STARTS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
APE_FOOTER_BYTES = 32
ID3V1_BYTES = 128
MOST_DAMAGED_PACKETS = 2
HEADER_BYTES = 1500  # before the audio; enough for the mp3 frame that counts the others
MP3_FRAME_COUNT = re.compile(rb"(?:(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f]|VBRI.{10})(.{4})", re.DOTALL)
UNKNOWN_WAV_BYTES = 0x7FFF0000  # a program that cannot know the size writes one at least this large
NOT_FINITE = "its samples hold NaN or infinity; export it again"


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """A PyAV container that has an audio stream. Whatever goes wrong in reading it becomes an InputError."""
    import av

    # From version 19, PyAV always keeps a tag's undecodable bytes as surrogates, and no longer has this argument.
    tag_errors: Any = {"metadata_errors": "surrogateescape"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        if not path.stat().st_size:
            raise InputError("it cannot be decoded as audio (the file is empty); copy or export it again")
        with av.open(f"file:{path}", options={"format_whitelist": CONTAINERS}, **tag_errors) as container:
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


def container_tags(path: Path) -> dict[str, str]:
    """Return the tags that FFmpeg reads, with U+FFFD for bytes that are not UTF-8."""
    with opened(path) as container:
        stored = {name: text.encode(errors="surrogateescape") for name, text in container.metadata.items()}
    return {name: value.decode(errors="replace") for name, value in stored.items()}


def can_decode(path: Path) -> bool:
    with contextlib.suppress(InputError), opened(path) as container:
        return next(container.decode(audio=0), None) is not None
    return False


def ape_tag_of(path: Path) -> bytes:
    """With all that follows it. FFmpeg takes this tag at the end of an mp3 for audio, and its picture for damage."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(0, size - APE_FOOTER_BYTES - ID3V1_BYTES))
        _, mark, footer = file.read().rpartition(b"APETAGEX")
        if not mark:
            return b""
        items_bytes = int.from_bytes(footer[4:8], "little") - APE_FOOTER_BYTES
        file.seek(max(0, size - len(mark + footer) - items_bytes))
        return file.read()


def packets_of(container: Any, path: Path) -> Iterator[Any]:
    audio_end = path.stat().st_size - len(ape_tag_of(path))
    for packet in container.demux(audio=0):
        if (packet.pos or 0) < audio_end and bytes(packet)[:8] != b"APETAGEX":
            yield packet


def check_length(samples: float) -> None:
    if samples < SAMPLES_A_FRAME:
        raise InputError(f"it is shorter than one frame of {1 / FRAMES_PER_SECOND} s; replace it")
    if samples > MOST_SAMPLES:
        minutes = MOST_SAMPLES // SAMPLE_RATE // 60
        raise InputError(f"it is over the limit of {minutes} minutes; give `prepare` --split 240")


def stereo_blocks(frames: Iterable[Any]) -> Iterator[np.ndarray]:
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


class AudioReader:
    """Goes through a file once, and holds only the stretch that is asked for. Close it after use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.position = 0  # in samples
        self.blocks = self.decode()
        self.left_over = bytearray()
        self.channels = 2  # the file's own number, once it is open
        self.damaged_packets = 0

    def frames(self, container: Any) -> Iterator[Any]:
        import av

        for packet in packets_of(container, self.path):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                if not bytes(packet).startswith(TAG_STARTS):
                    self.damaged_packets += 1

    def decode(self) -> Generator[np.ndarray, None, None]:
        with opened(self.path) as container:
            self.channels = len(container.streams.audio[0].codec_context.layout.channels)
            yield from stereo_blocks(self.frames(container))

    def close(self) -> None:
        self.blocks.close()

    def read(self, samples: int) -> np.ndarray:
        """[samples, 2], or fewer at the file's end. Mono is doubled, and more channels are mixed down."""
        size = samples * BYTES_A_SAMPLE
        data = self.left_over  # grows in place, where joining blocks would hold the song twice
        while len(data) < size and (block := next(self.blocks, None)) is not None:
            data += block.tobytes()
        self.left_over = data[size:]
        del data[size:]
        self.position += len(data) // BYTES_A_SAMPLE
        return np.frombuffer(data, np.float32).reshape(-1, 2)

    def seconds_until(self, end: float) -> Iterator[np.ndarray]:
        """A second at a time, up to that sample or the file's end."""
        while self.position < end:
            second = self.read(int(min(SAMPLE_RATE, end - self.position)))
            if not len(second):
                return
            yield second

    def check_damage(self) -> None:
        """Of the part that has been read."""
        if self.damaged_packets > MOST_DAMAGED_PACKETS:
            raise InputError(f"{self.damaged_packets} stretches of it are damaged; export it again")
        check_length(min(self.position, MOST_SAMPLES))
        if self.damaged_packets:
            seconds = self.position / SAMPLE_RATE
            warn(f"{inline(self.path)} may be damaged or cut off: {seconds:.1f} s of it could be read")

    def as_audio(self, samples: np.ndarray) -> Tensor:
        """[samples, 2] -> [2, samples], without a copy."""
        check_length(len(samples))
        audio = torch.from_numpy(samples).T
        peak = peak_of(audio)
        if not math.isfinite(peak):
            raise InputError(NOT_FINITE)
        if self.channels > 2 and peak > 1:  # the sum of several channels can pass full scale
            audio.div_(peak)
        return audio


class Recording(NamedTuple):
    """What one decoding of an audio file shows."""

    fingerprint: str  # of the decoded samples, so it is the same under any name and with any tags
    samples: int
    channels: int

    @property
    def frames(self) -> int:
        return self.samples // SAMPLES_A_FRAME


def hear(reader: AudioReader, end_frame: float = math.inf) -> tuple[str, np.ndarray]:
    """Decode from the reader's position on, and return the fingerprint of those samples and the power of each frame."""
    digest = hashlib.sha256()
    powers = array("d")
    for second in reader.seconds_until(end_frame * SAMPLES_A_FRAME):
        digest.update(second.data)
        frames = len(second) // SAMPLES_A_FRAME
        by_frame = second[: frames * SAMPLES_A_FRAME].reshape(frames, 2 * SAMPLES_A_FRAME)
        powers.extend(np.square(by_frame, dtype=np.float64).mean(1))
    if not np.isfinite(powers).all():
        raise InputError(NOT_FINITE)
    return digest.hexdigest()[:32], np.array(powers)


def promised_seconds(path: Path) -> float:
    """Return the length that the file's header states, or 0 if it states none, as that of a stream does."""
    with opened(path) as container, path.open("rb") as file:
        stream = container.streams.audio[0]
        first_packet = next(container.demux(stream))
        audio_start = first_packet.pos or 0
        file.seek(max(0, audio_start - HEADER_BYTES))
        header = file.read(min(audio_start, HEADER_BYTES))
        if container.format.name == "wav":  # FFmpeg goes by the file's size where the header promises more
            size = int.from_bytes(header[-4:], "little")
            is_stated = header[-8:-4] == b"data" and size < UNKNOWN_WAV_BYTES and stream.codec_context.bit_rate
            return 8 * size / stream.codec_context.bit_rate if is_stated else 0
        # FFmpeg estimates an mp3's length from its size unless it has this count of frames, and at times even then.
        if container.format.name == "mp3" and (count := MP3_FRAME_COUNT.search(header)):
            return float(int.from_bytes(count[1]) * (first_packet.duration or 0) * stream.time_base)
        if stream.duration and container.format.name.startswith(("flac", "mov", "aiff")):
            return float(stream.duration * stream.time_base)
    return 0


def survey(path: Path) -> Recording:
    """Decode a whole file, a second at a time. Raise if it is damaged, or if much of it is missing."""
    with contextlib.closing(AudioReader(path)) as reader:
        fingerprint, _ = hear(reader)
    seconds = reader.position / SAMPLE_RATE
    promised = promised_seconds(path)
    if seconds < 0.9 * promised - 0.1:  # an encoder's padding counts in some headers
        raise InputError(f"it is cut off after {seconds:.1f} of its {promised:.1f} s; copy or download it again")
    reader.check_damage()
    return Recording(fingerprint, reader.position, reader.channels)


def read_audio(path: Path, max_seconds: float | None = None) -> Tensor:
    """[2, samples]"""
    wanted = max_seconds * SAMPLE_RATE if max_seconds else math.inf
    with contextlib.closing(AudioReader(path)) as reader:
        samples = reader.read(round(min(wanted, MOST_SAMPLES + 1)))
    reader.check_damage()
    return reader.as_audio(samples)
