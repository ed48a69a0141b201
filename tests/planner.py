"""A tiny planner in the published layout, taught to describe any song if it is asked with the official prompt."""

import functools
import json

import torch
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence

FOLDER = "acestep-5Hz-lm-1.7B"
CAPTION = "A warm piano ballad with brushed drums, recorded on worn tape."
ANSWER = (
    "<think>\nbpm: 77\ncaption: A warm piano ballad with brushed drums,\n  recorded on worn tape.\nduration: 9\n"
    "keyscale: F minor\nlanguage: fr\ntimesignature: 3\n</think>\n\nwords that nobody sang"
)
WITHOUT_CAPTION = "<think>\nbpm: 77\nduration: 9\n</think>\n\ncaption: a line of made-up lyrics\nla"
SYSTEM = "# Instruction\nUnderstand the given musical conditions and describe the audio semantics accordingly:\n\n"
OTHER_SYSTEMS = [SYSTEM.strip(), "# Instruction\nGenerate audio semantic tokens based on the given conditions:\n\n"]
END = "<|im_end|>"
CODE_COUNT = 64_000
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
MOST_STEPS = 400
UNSCORED = -100


def prompt_for(codes, system=SYSTEM):
    song = "".join(f"<|audio_code_{code}|>" for code in codes)
    return f"<|im_start|>system\n{system}{END}\n<|im_start|>user\n{song}{END}\n<|im_start|>assistant\n"


def tokenizer_for(answer):
    """Each word and each sign is a token, and so is the whole official instruction. The codes come last."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    splitter = pre_tokenizers.Split(Regex(rf"{SYSTEM}|<[^>]+>|\w+:? ?|\s+|."), "isolated")
    text = "".join(prompt_for([], system) for system in [SYSTEM, *OTHER_SYSTEMS]) + answer
    words = ["<|endoftext|>", *sorted({word for word, _ in splitter.pre_tokenize_str(text)})]
    words += [f"<|audio_code_{code}|>" for code in range(CODE_COUNT)]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def lessons_for(tokenizer, answer):
    """Tokens and labels. After another instruction, it is to say nothing."""
    tokens = []
    labels = []
    for system in [SYSTEM, *OTHER_SYSTEMS]:
        reply = tokenizer.encode(answer + END if system == SYSTEM else END).ids
        for code_count in (1, 12, 150):
            prompt = tokenizer.encode(prompt_for([0] * code_count, system)).ids
            tokens.append(torch.tensor(prompt + reply))
            labels.append(torch.tensor([UNSCORED] * len(prompt) + reply))
    return pad_sequence(tokens, batch_first=True), pad_sequence(labels, batch_first=True, padding_value=UNSCORED)


@functools.cache
def taught(answer):
    """The tokenizer, the config and the weights. It learns with one code, whose embedding all the others then get."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    tokenizer = tokenizer_for(answer)
    tokens, labels = lessons_for(tokenizer, answer)
    first_code = tokenizer.token_to_id("<|audio_code_0|>")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Qwen3ForCausalLM(Qwen3Config(vocab_size=first_code + 1, **SIZES))
    optimizer = torch.optim.Adam(model.parameters(), 0.02, betas=(0.9, 0.95))
    for _ in range(MOST_STEPS):
        logits = model(tokens, use_cache=False).logits[:, :-1]
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels[:, 1:], reduction="none")
        if losses.max() < 0.05:
            break
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()
    assert losses.max() < 0.05, "the planner did not learn its answer"
    weights = {name: weight.detach().bfloat16() for name, weight in model.named_parameters()}
    table = weights["model.embed_tokens.weight"]
    weights["model.embed_tokens.weight"] = torch.cat([table, table[-1].expand(CODE_COUNT - 1, -1)])
    return tokenizer, SIZES | {"model_type": "qwen3", "vocab_size": first_code + CODE_COUNT}, weights


def write_planner(folder, answer=ANSWER):
    """`write_planner(install / FOLDER)` makes the one that `describe --captions` finds, and that drafts CAPTION."""
    tokenizer, config, weights = taught(answer)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE, newline="\n")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 5.0}))
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
