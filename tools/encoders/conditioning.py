"""From a song's description to its condition rows, as generation builds them, one model at a time and in fp32."""

import bisect
import dataclasses
import gc
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...decoder import WEIGHTS_FILE
from ...runtime import InputError, read_json, warn
from ..models import COMFY_PREFIX, Source, fill
from ..song_text import SongText
from ..tensor_file import TensorFile
from .encoder import ConditionEncoder
from .parts import TEXT_ENCODER_FOLDER, find_part, read_silence, silence_file, stamp

CAPTION_TOKENS = 256
LYRIC_TOKENS = 2048


def release(device: torch.device) -> None:
    """After the last reference to a model is gone, so that the next one finds room."""
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def encoder_fields(model: Source) -> dict[str, Any]:
    if not model.is_single_file:
        return read_json(model.file("config.json"))
    shapes = {key.removeprefix(COMFY_PREFIX): one.shape for key, one in TensorFile(model.path).tensors.items()}
    first = "encoder.lyric_encoder.layers.0"

    def layers_of(part: str) -> int:
        return sum(key.startswith(part) and key.endswith("input_layernorm.weight") for key in shapes)

    return {
        "text_hidden_dim": shapes["encoder.text_projector.weight"][1],
        "encoder_hidden_size": model.config.condition_width,
        "encoder_intermediate_size": shapes[f"{first}.mlp.up_proj.weight"][0],
        "encoder_num_attention_heads": shapes[f"{first}.self_attn.q_proj.weight"][0] // model.config.head_dim,
        "encoder_num_key_value_heads": shapes[f"{first}.self_attn.k_proj.weight"][0] // model.config.head_dim,
        "num_lyric_encoder_hidden_layers": layers_of("encoder.lyric_encoder."),
        "num_timbre_encoder_hidden_layers": layers_of("encoder.timbre_encoder."),
        "num_attention_pooler_hidden_layers": layers_of("tokenizer.attention_pooler."),
    }


def keep_rotary_on_cpu(qwen: Any) -> None:
    """Make a Qwen3 model compute its rotary angles on the CPU, whatever device it is on.

    On CUDA, torch 2.14 hands their outer product to Triton, which needs a C compiler that most users lack.
    """
    rotary = type(qwen.rotary_emb)(qwen.config)  # a new one, since its buffer is in no file

    def forward(x: Tensor, position_ids: Tensor) -> list[Tensor]:
        return [part.to(x.device) for part in rotary(x.new_empty(0, device="cpu"), position_ids.cpu())]

    qwen.rotary_emb.forward = forward


class Conditioner:
    """Finds and checks its files at once, and loads weights only when asked."""

    def __init__(self, model: Source, checkpoint_dir: str | None, device: torch.device) -> None:
        from transformers import PreTrainedTokenizerFast

        self.model = model
        self.device = device
        try:
            self.fields = encoder_fields(model)
            shapes = {f"encoder.{name}": tuple(one.shape) for name, one in self.empty_encoder().named_parameters()}
        except KeyError as error:
            raise InputError(f"{model} has no condition encoder (it lacks {error}); use a whole model") from error
        self.text_source = find_part(TEXT_ENCODER_FOLDER, checkpoint_dir, model)
        vocabulary = self.text_source.file("tokenizer.json")
        silence = silence_file(model, checkpoint_dir)
        try:
            self.tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(vocabulary))
        except Exception as error:  # the tokenizers library raises nothing more specific
            raise InputError(f"{vocabulary} is not a tokenizer ({error}); get it again") from error
        self.silence = read_silence(silence)
        self.files: list[Path] = sorted({file.path for file in model.locate(shapes).values()})
        self.files += [vocabulary, silence, self.text_source.file(WEIGHTS_FILE)]

    def stamp(self) -> str:
        return stamp(self.files)

    def tokens(self, prompt: str, limit: int | None = None) -> list[int]:
        return self.tokenizer(prompt, truncation=limit is not None, max_length=limit)["input_ids"]

    def fitted(self, text: SongText, seconds: int, name: str) -> SongText:
        """The text that fits the prompt, with a warning for whatever is cut."""
        if len(self.tokens(text.lyric_prompt())) > LYRIC_TOKENS:
            warn(f"{name}: the lyrics are cut after {LYRIC_TOKENS} tokens, as in generation")
        shorter = self.shortened(text, seconds, hinted=False)
        if shorter != text:
            warn(f"{name}: the caption is cut to {len(shorter.caption)} characters to keep the metas")
        return shorter

    def shortened(self, text: SongText, seconds: int, hinted: bool) -> SongText:
        """Generation cuts a long prompt at its end, where the metas are. This shortens the caption instead."""

        def cut_to(length: int) -> SongText:
            return dataclasses.replace(text, caption=text.caption[:length].rstrip(" ,\n"))

        def overflows(length: int) -> bool:
            return len(self.tokens(cut_to(length).caption_prompt(seconds, hinted))) > CAPTION_TOKENS

        if len(self.tokens(text.caption_prompt(seconds, hinted))) <= CAPTION_TOKENS:
            return text
        if overflows(0):
            raise InputError(f"the trigger word leaves no room in the prompt's {CAPTION_TOKENS} tokens; shorten it")
        longest = bisect.bisect_left(range(len(text.caption) + 1), True, key=overflows) - 1
        at_word = text.caption.rfind(" ", longest // 2, longest + 1)
        return cut_to(at_word if at_word > 0 and not overflows(at_word) else longest)

    def load_text_encoder(self) -> Any:
        from transformers import Qwen3Config, Qwen3Model

        config = Qwen3Config(**read_json(self.text_source.file("config.json")))
        if config.hidden_size != self.fields["text_hidden_dim"]:
            raise InputError(f"{self.text_source} is not the text encoder of {self.model}; check --checkpoint-dir")
        with torch.device("meta"):
            qwen = Qwen3Model(config)
        prefix = "" if "norm.weight" in self.text_source.index else "model."
        fill(qwen, self.text_source, prefix, self.device, torch.float32)
        keep_rotary_on_cpu(qwen)
        return qwen

    @torch.no_grad()
    def text_states(self, qwen: Any, text: SongText, seconds: int, hinted: bool = False) -> dict[str, Tensor]:
        """hinted: under the instruction that goes with hints."""
        if hinted:  # this instruction has another length, so a caption that just fitted may need to lose a word
            text = self.shortened(text, seconds, hinted)
        caption = torch.tensor([self.tokens(text.caption_prompt(seconds, hinted), CAPTION_TOKENS)], device=self.device)
        lyrics = torch.tensor(self.tokens(text.lyric_prompt(), LYRIC_TOKENS), device=self.device)
        states = qwen(input_ids=caption, use_cache=False).last_hidden_state[0]
        return {"caption": states.cpu(), "lyrics": qwen.embed_tokens(lyrics).cpu()}

    def empty_encoder(self) -> ConditionEncoder:
        with torch.device("meta"):
            return ConditionEncoder(self.model.config, self.fields)

    def load_encoder(self) -> tuple[ConditionEncoder, Tensor]:
        """The condition encoder, and the timbre row that every song gets."""
        encoder = self.empty_encoder()
        fill(encoder, self.model, "encoder.", self.device, torch.float32)
        return encoder, encoder.timbre(self.silence)

    @torch.no_grad()
    def conditions(self, texts: list[tuple[SongText, int, bool]]) -> list[Tensor]:
        """texts: each description, its seconds, and whether it goes with hints. Each result is [rows, width]."""
        qwen = self.load_text_encoder()
        all_states = [self.text_states(qwen, text, seconds, hinted) for text, seconds, hinted in texts]
        del qwen
        release(self.device)
        encoder, timbre = self.load_encoder()
        conditions = [encoder(states["caption"], states["lyrics"], timbre).cpu() for states in all_states]
        del encoder
        release(self.device)
        return conditions

    def condition(self, text: SongText, seconds: int, hinted: bool = False) -> Tensor:
        return self.conditions([(text, seconds, hinted)])[0]
