"""A song's caption, from the official planner: a language model that reads the song's audio codes."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...runtime import InputError, emulates, inline, is_out_of_memory, read_json, read_text, user_path
from ..audio import SAMPLE_RATE
from ..encoders.conditioning import keep_rotary_on_cpu, release
from ..encoders.hints import find_hint_weights
from ..encoders.parts import VAE_FOLDER, find_part
from ..encoders.vae import encode, load_half
from ..models import Source, find_model
from ..tensor_file import TensorFile

PLANNERS = {size: f"acestep-5Hz-lm-{size}" for size in ("0.6B", "1.7B", "4B")}
DEFAULT_SIZE = "1.7B"  # the one in the main repository; each of the others has its own
INSTRUCTION = "# Instruction\nUnderstand the given musical conditions and describe the audio semantics accordingly:\n\n"
CODE_TOKEN_START = "<|audio_code_"
LONGEST_SECONDS = 600  # bounds the memory
MOST_ANSWER_TOKENS = 512  # twice what a prompt can hold of a caption
END_OF_FIELDS = re.compile(r"</think>|<\|im_end\|>|<\|endoftext\|>")
# A caption goes on over indented lines, so only a line that is not indented shows that it is whole.
WHOLE_CAPTION = re.compile(r"^caption:(.*?)\n\S", re.MULTILINE | re.DOTALL)
REMEDY = f"give --caption-model a size ({', '.join(PLANNERS)}) or a whole acestep-5Hz-lm folder"


def planner_name(given: str) -> str:
    """The official name of a size, or else the path of a folder."""
    for size, name in PLANNERS.items():
        if given.lower() in (size.lower(), name.lower()):
            return name
    folder = user_path(given)
    if not (folder / "config.json").is_file():
        raise InputError(f"{inline(given)} is neither a planner's size nor a folder with a config.json; {REMEDY}")
    return str(folder)


def find_planner(name: str, checkpoint_dir: str | None, model: Source) -> Source:
    if name not in PLANNERS.values():
        return Source(Path(name).name, Path(name))
    source = find_part(name, checkpoint_dir, model)
    if source.repository and name != PLANNERS[DEFAULT_SIZE]:
        return Source(name, Path(), f"ACE-Step/{name}")
    return source


def chat_template(source: Source) -> str | None:
    path = source.file("chat_template.jinja", "tokenizer_config.json")
    return read_text(path) if path.suffix == ".jinja" else read_json(path).get("chat_template")


def weights_folder(source: Source) -> Path:
    """Downloads the weights and their config, but no code, and checks that the files are whole."""
    for shard in sorted(set(source.index.values())):
        TensorFile(source.file(shard))
    return source.file("config.json").parent


def unquoted(value: str) -> str:
    """Only quoted text is read as YAML, which would cut plain text at a ` #` and refuse a `: ` in it."""
    import yaml

    if value.startswith(("'", '"')):
        with contextlib.suppress(yaml.YAMLError):  # it may merely begin with a quoted word
            if isinstance(text := yaml.safe_load(value), str):
                return text
    return value


def caption_in(answer: str) -> str | None:
    """None while more of the answer is needed, and empty if it has no caption."""
    end = END_OF_FIELDS.search(answer)
    fields = f"{answer[: end.start()]}\n{end[0]}" if end else answer
    if found := WHOLE_CAPTION.search(fields):
        return " ".join(unquoted(found[1].strip()).split())
    return "" if end else None


class Planner:
    """Finds its files and reads its vocabulary at once. Its weights are in memory only while it answers."""

    def __init__(self, source: Source, device: torch.device) -> None:
        from transformers import PreTrainedTokenizerFast

        self.source = source
        self.device = device
        template = chat_template(source)
        tokenizer_file = str(source.file("tokenizer.json"))
        with self.loading():  # from_pretrained would take most of a minute to register the codes a second time
            self.tokenizer = PreTrainedTokenizerFast(tokenizer_file=tokenizer_file, chat_template=template)
        vocabulary = self.tokenizer.get_vocab()
        self.code_tokens = [number for word, number in vocabulary.items() if word.startswith(CODE_TOKEN_START)]
        if not self.code_tokens or not template:
            raise InputError(f"{source} is no planner, since it lacks the audio codes or a chat template; {REMEDY}")
        self.folder = weights_folder(source)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        from transformers import logging

        with contextlib.ExitStack() as undo:
            if logging.is_progress_bar_enabled():  # it would leave a bar behind for every song
                logging.disable_progress_bar()
                undo.callback(logging.enable_progress_bar)
            try:
                yield
            except Exception as error:  # the loaders' errors differ between versions and share no base class
                if is_out_of_memory(error):
                    raise
                reason = str(error).strip().partition("\n")[0]
                raise InputError(f"{self.source} cannot be loaded ({reason}); {REMEDY}") from error

    def load(self) -> Any:
        """Never in fp16, whose range a model that was trained in bf16 may exceed."""
        from transformers import AutoModelForCausalLM

        dtype = torch.float32 if emulates(self.device, torch.bfloat16) else torch.bfloat16
        with self.loading():
            model, report = AutoModelForCausalLM.from_pretrained(
                self.folder, dtype=dtype, trust_remote_code=False, use_safetensors=True, output_loading_info=True
            )
        if report["missing_keys"]:  # transformers fills these with random numbers
            raise InputError(f"{self.source} lacks {min(report['missing_keys'])}; {REMEDY}")
        keep_rotary_on_cpu(model.base_model)
        return model.to(self.device)

    def prompt(self, codes: Tensor) -> list[int]:
        song = "".join(f"{CODE_TOKEN_START}{code}|>" for code in codes.tolist())
        messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": song}]
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def caption(self, codes: Tensor) -> str:
        """Empty if there is none. Always takes the likeliest token, so that the same codes give the same caption."""
        from transformers import GenerationConfig

        prompt = torch.tensor([self.prompt(codes)], device=self.device)

        def caption_so_far(tokens: Tensor) -> str | None:
            return caption_in(self.tokenizer.decode(tokens[0, prompt.shape[1] :].tolist()))

        def is_settled(tokens: Tensor, scores: Tensor, **others: object) -> Tensor:
            return torch.tensor([caption_so_far(tokens) is not None], device=self.device)

        model = self.load()
        # One mask for the whole answer. With `suppress_tokens`, transformers compares the vocabulary with all the
        # codes at each token, and on MPS that takes a matrix of 14 billion entries.
        is_code = torch.zeros(model.config.vocab_size, dtype=torch.bool)
        is_code[self.code_tokens] = True
        is_code = is_code.to(self.device)
        # In place of the folder's own settings, which ask for sampling.
        model.generation_config = GenerationConfig(do_sample=False, max_new_tokens=MOST_ANSWER_TOKENS)
        tokens = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            logits_processor=[lambda tokens, scores: scores.masked_fill(is_code, -torch.inf)],
            stopping_criteria=[is_settled],
        )
        return caption_so_far(tokens) or ""


class Captioner:
    """The VAE, the audio tokenizer and the planner take turns for each song.

    Loading them again takes seconds. In return only one is in memory, and a stop loses only the song at hand.
    """

    def __init__(self, planner: str, model_name: str, checkpoint_dir: str | None, device: torch.device) -> None:
        model = find_model(model_name, checkpoint_dir)
        self.device = device
        self.planner = Planner(find_planner(planner, checkpoint_dir, model), device)
        self.hint_weights = find_hint_weights(model, checkpoint_dir, device)
        self.vae = find_part(VAE_FOLDER, checkpoint_dir, model)
        # A trial of each, so that a broken model is not blamed on every song.
        for load in (self.planner.load, self.load_vae, self.hint_weights.load_tokenizer):
            load()
            release(device)

    def load_vae(self) -> Any:
        return load_half(self.vae, "encoder", self.device)

    def caption(self, audio: Tensor) -> str:
        """audio: [2, samples]"""
        latents = encode(self.load_vae(), audio[:, : LONGEST_SECONDS * SAMPLE_RATE])
        release(self.device)
        codes = self.hint_weights.load_tokenizer().codes(latents)
        release(self.device)
        caption = self.planner.caption(codes)
        release(self.device)
        return caption
