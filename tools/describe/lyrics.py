"""A song's words and their language, from Whisper. It invents words over music and silence, so much is left out."""

import os
import re
import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

from ...runtime import InputError, inline, is_out_of_memory
from .music import RATE

WINDOW_SAMPLES = 30 * RATE
SAMPLES_A_TIME_TOKEN = RATE // 50
MOST_TOKENS = 224
SILENT_PEAK = 1e-3
# Without a voice Whisper cannot settle on a language. Its own mark for no speech misses most music.
LEAST_LANGUAGE_CHANCE = 0.5
LEAST_LOG_PROBABILITY = -1.0
MOST_COMPRESSION = 4.0  # Whisper's own limit is 2.4, which would drop a chorus that repeats one line
FEWEST_DIFFERENT_TOKENS = 12
# Whisper learned from subtitles, and over music it writes their remarks and credits.
REMARKS = re.compile(r"\[.*?\]|\(.*?\)|\*.*?\*|[♪♫🎵🎶#]")
CREDITS = re.compile(
    r"for watching|see you next time|subscribe|subtitle|amara\.org|www\.|untertitel|sous-titr"
    r"|subtítulos|sottotitoli|legendas|субтитры|продолжение следует|ご視聴|字幕|시청해"
    r"|^\W*(thank you|thanks|you|bye|music)\W*$",
    re.IGNORECASE,
)


@dataclass
class Heard:
    language: str = ""
    lines: list[str] = field(default_factory=list)


@dataclass
class Line:
    tokens: list[int]
    end: int | None  # in samples from the window's start; None if the window ended first


class Whisper:
    def __init__(self, name: str, device: torch.device) -> None:
        logging.set_verbosity_error()  # it warns of its own arguments at every window
        folder = Path(os.path.expanduser(name))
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

    def log_probabilities(self, encoded: Any, tokens: list[int]) -> Tensor:
        """[tokens, vocabulary]: what would follow each token."""
        given = torch.tensor([tokens], device=self.model.device)
        return self.model(encoder_outputs=encoded, decoder_input_ids=given).logits[0].float().log_softmax(-1).cpu()

    def timed_lines(self, tokens: list[int]) -> list[Line]:
        lines = []
        words: list[int] = []
        for token in tokens:
            if token < self.tokenizer.eos_token_id:
                words.append(token)
            elif token >= self.first_time_token and words:
                lines.append(Line(words, (token - self.first_time_token) * SAMPLES_A_TIME_TOKEN))
                words = []
        return [*lines, Line(words, None)] if words else lines

    def is_believable(self, encoded: Any, tokens: list[int]) -> bool:
        """Not if Whisper is stuck in a loop, or finds its own words unlikely."""
        text = self.tokenizer.decode(tokens, skip_special_tokens=True).encode()
        if not text or len(text) > MOST_COMPRESSION * len(zlib.compress(text)):
            return False
        following = torch.tensor(tokens[1:])
        chances = self.log_probabilities(encoded, tokens[:-1])[range(len(following)), following]
        is_text = following < self.tokenizer.eos_token_id
        return float(chances[is_text].mean()) >= LEAST_LOG_PROBABILITY

    def hear_window(self, audio: np.ndarray, language: str | None) -> tuple[str, list[Line]]:
        """The language and the lines of up to 30 s. There are no lines where Whisper is unsure."""
        if np.abs(audio).max() < SILENT_PEAK:
            return "", []
        features = self.processor(audio, sampling_rate=RATE, return_tensors="pt").input_features
        encoded = self.model.get_encoder()(features.to(self.model.device, self.model.dtype))
        after_start = self.log_probabilities(encoded, [self.start_token])[0]
        language_chances = after_start[list(self.languages.values())].softmax(0)
        if language_chances.max() < LEAST_LANGUAGE_CHANCE:
            return "", []
        if language is None or language not in self.languages:
            language = list(self.languages)[int(language_chances.argmax())]
        tokens = self.model.generate(
            encoder_outputs=encoded,
            language=language,
            task="transcribe",
            return_timestamps=True,
            force_unique_generate_call=True,
            max_new_tokens=MOST_TOKENS,
        )[0].tolist()
        if not self.is_believable(encoded, tokens):
            return "", []
        return language, self.timed_lines(tokens)

    @torch.inference_mode()
    def hear(self, audio: np.ndarray, language: str | None = None) -> Heard:
        """Empty unless there is clear singing. Without a given language, each window chooses its own."""
        kept: list[str] = []
        tokens: set[int] = set()
        letters_by_language: Counter[str] = Counter()
        start = 0
        while start < len(audio) - RATE // 2:
            spoken, lines = self.hear_window(audio[start : start + WINDOW_SAMPLES], language)
            step = WINDOW_SAMPLES
            if start + WINDOW_SAMPLES < len(audio) and len(lines) > 1 and lines[-2].end:
                # The window may cut its last line in two, so the next window begins with that line.
                step = lines[-2].end
                lines.pop()
            start += step
            for line in lines:
                if text := cleaned(self.tokenizer.decode(line.tokens)):
                    kept.append(text)
                    tokens.update(line.tokens)
                    letters_by_language[spoken] += len(text)
        if len(tokens) < FEWEST_DIFFERENT_TOKENS:
            return Heard()
        return Heard(max(letters_by_language, key=letters_by_language.__getitem__), kept)


def cleaned(line: str) -> str:
    text = " ".join(REMARKS.sub(" ", line).split())
    return text if re.search(r"\w", text) and not CREDITS.search(text) else ""
