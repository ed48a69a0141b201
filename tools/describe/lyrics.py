"""A song's words and their language, from Whisper. It invents words over music and silence, so much is left out."""

import itertools
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import StoppingCriteriaList, WhisperForConditionalGeneration, WhisperProcessor, logging

from ...runtime import InputError, inline, is_out_of_memory, user_path
from ..song_text import INSTRUMENTAL
from ..songs.lyrics import read_lyrics
from .music import RATE

WINDOW_SECONDS = 30
SECONDS_A_TIME_TOKEN = 0.02
LEAST_ADVANCE_SECONDS = 2
MOST_TOKENS = 224
SILENT_PEAK = 1e-3
# Without a voice Whisper cannot settle on a language. Its own mark for no speech misses most music.
LEAST_LANGUAGE_CHANCE = 0.5
LEAST_LOG_PROBABILITY = -1.0
MOST_COMPRESSION = 4.0  # Whisper's own limit is 2.4, which would drop a chorus that repeats one line
FEWEST_DIFFERENT_TOKENS = 12
TOKENS_BEFORE_A_LOOP_ENDS = 64  # so that a verse may follow a few bars of "la la la"
STANZA_PAUSE_SECONDS = 3


class Segment(NamedTuple):
    """A line as Whisper times it, in seconds."""

    start: float
    end: float
    words: str


@dataclass
class Heard:
    language: str = ""
    lines: list[Segment] = field(default_factory=list)

    def as_lrc(self) -> str:
        """Return the lines with LRC's time stamps, and an empty line for each long pause."""
        rows = []
        for before, line in itertools.pairwise([*self.lines[:1], *self.lines]):
            if line.start - before.end >= STANZA_PAUSE_SECONDS:
                rows.append("")
            minutes, hundredths = divmod(round(100 * line.start), 6000)
            rows.append(f"[{minutes:02}:{hundredths / 100:05.2f}] {line.words}")
        return "\n".join(rows)


class Window(NamedTuple):
    """What Whisper makes of up to 30 s."""

    language: str = ""
    lines: Sequence[Segment] = ()  # timed from the window's start
    heard_seconds: float = WINDOW_SECONDS  # where the next window begins


class Whisper:
    def __init__(self, name: str, device: torch.device) -> None:
        logging.set_verbosity_error()  # it warns of its own arguments at every window
        logging.disable_progress_bar()
        folder = user_path(name)
        source = str(folder) if folder.is_dir() else name
        try:
            self.processor: Any = WhisperProcessor.from_pretrained(source)
            self.model: Any = WhisperForConditionalGeneration.from_pretrained(source, dtype=torch.float32)
        except Exception as error:  # the loaders' errors differ between versions and share no base class
            if is_out_of_memory(error):
                raise
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"--whisper-model {inline(name)} cannot be loaded ({reason}); name a Whisper model on the Hub, "
                "or its folder if this machine is offline"
            ) from error
        self.model.to(device)
        self.tokenizer = self.processor.tokenizer
        settings = self.model.generation_config
        if not getattr(settings, "lang_to_id", None):
            raise InputError(f"--whisper-model {inline(name)} tells no languages apart; name a multilingual one")
        self.languages = {token.strip("<|>"): number for token, number in settings.lang_to_id.items()}
        self.start_token = settings.decoder_start_token_id
        # In Whisper's vocabulary the times follow <|notimestamps|>.
        self.first_time_token = settings.no_timestamps_token_id + 1

    def language_chances(self, encoded: Any) -> Tensor:
        """Return the probability of each of self.languages."""
        start = torch.tensor([[self.start_token]], device=self.model.device)
        logits = self.model(encoder_outputs=encoded, decoder_input_ids=start).logits[0, 0]
        return logits[list(self.languages.values())].float().softmax(0)

    def seconds_of(self, token: int) -> float:
        return (token - self.first_time_token) * SECONDS_A_TIME_TOKEN

    def timed_lines(self, tokens: list[int]) -> tuple[list[Segment], float | None]:
        """Return the finished lines, and the time at which Whisper began one that it did not finish.

        Each line stands between two time tokens. One more time token at the end means "go on from here".
        """
        lines = []
        start = None
        words: list[int] = []
        for token in tokens:
            if token < self.tokenizer.eos_token_id:
                words.append(token)
            elif token >= self.first_time_token and words:
                lines.append(
                    Segment(start or 0, self.seconds_of(token), " ".join(self.tokenizer.decode(words).split()))
                )
                start = None
                words = []
            elif token >= self.first_time_token:
                start = self.seconds_of(token)
        return lines, start

    def is_looping(self, tokens: list[int]) -> bool:
        text = self.tokenizer.decode(tokens, skip_special_tokens=True).encode()
        return len(text) > MOST_COMPRESSION * len(zlib.compress(text))

    def stop_at_a_loop(self, tokens: Tensor, scores: Tensor) -> bool:
        """Tell `generate` to stop. Over a wordless voice, Whisper would else repeat itself until the window is full."""
        return tokens.shape[1] >= TOKENS_BEFORE_A_LOOP_ENDS and self.is_looping(tokens[0].tolist())

    def is_believable(self, tokens: list[int], logits: Tensor) -> bool:
        """Return False if Whisper wrote no words, is stuck in a loop, or finds its own words unlikely.

        logits: [generated tokens, vocabulary], from which the last of the tokens were chosen.
        """
        generated = torch.tensor(tokens[-len(logits) :])
        is_text = generated < self.tokenizer.eos_token_id
        if not is_text.any() or self.is_looping(tokens):
            return False
        chances = logits.float().cpu().log_softmax(-1)[range(len(generated)), generated]
        return float(chances[is_text].mean()) >= LEAST_LOG_PROBABILITY

    def hear_window(self, audio: np.ndarray, language: str) -> Window:
        """Return what is sung in up to 30 s. There are no lines where Whisper is unsure."""
        if np.abs(audio).max() < SILENT_PEAK:
            return Window()
        features = self.processor(audio, sampling_rate=RATE, return_tensors="pt").input_features
        encoded = self.model.get_encoder()(features.to(self.model.device, self.model.dtype))
        language_chances = self.language_chances(encoded)
        if language_chances.max() < LEAST_LANGUAGE_CHANCE:
            return Window()
        if language not in self.languages:
            language = list(self.languages)[int(language_chances.argmax())]
        output = self.model.generate(
            encoder_outputs=encoded,
            language=language,
            task="transcribe",
            return_timestamps=True,
            force_unique_generate_call=True,
            max_new_tokens=MOST_TOKENS,
            stopping_criteria=StoppingCriteriaList([self.stop_at_a_loop]),
            return_dict_in_generate=True,
            output_logits=True,
        )
        tokens = output.sequences[0].tolist()
        if not self.is_believable(tokens, torch.cat(output.logits)):
            return Window()
        lines, unfinished = self.timed_lines(tokens)
        can_go_on = unfinished is not None and unfinished >= LEAST_ADVANCE_SECONDS
        return Window(language, lines, unfinished if unfinished and can_go_on else WINDOW_SECONDS)

    @torch.inference_mode()
    def hear(self, audio: np.ndarray, language: str = "") -> Heard:
        """Return the words, or none unless there is clear singing. Without a language, each window chooses its own."""
        kept = []
        letters_by_language: Counter[str] = Counter()
        seconds = 0.0
        while seconds < len(audio) / RATE - 0.5:
            window = self.hear_window(audio[round(seconds * RATE) :][: WINDOW_SECONDS * RATE], language)
            for line in window.lines:
                if words := sung_part(line.words):
                    kept.append(Segment(seconds + line.start, seconds + line.end, words))
                    letters_by_language[window.language] += len(words)
            seconds += window.heard_seconds
        tokens = {token for line in kept for token in self.tokenizer.encode(line.words, add_special_tokens=False)}
        if len(tokens) < FEWEST_DIFFERENT_TOKENS:
            return Heard()
        return Heard(max(letters_by_language, key=letters_by_language.__getitem__), kept)


def sung_part(line: str) -> str:
    """Return what the cleaner of all lyrics leaves of one of Whisper's lines."""
    words = read_lyrics(line, is_drafted=True).text
    return words if re.search(r"\w", words) and words != INSTRUMENTAL else ""
