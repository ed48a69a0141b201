"""`describe --captions`, with a tiny planner that was taught its answer."""

import json
import shutil
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import planner
from acestep_lora.runtime import InputError
from acestep_lora.tools.audio import read_audio
from acestep_lora.tools.describe import captions, drafts
from acestep_lora.tools.encoders.conditioning import Conditioner
from acestep_lora.tools.encoders.hints import Hinter, HintWeights
from acestep_lora.tools.encoders.vae import encode
from acestep_lora.tools.models import Source, find_model
from helpers import tone, write_audio
from planner import CAPTION, write_planner
from preparing import draft_with, read_song_folder

pytest.importorskip("av")

CPU = torch.device("cpu")
DRAFTED = [f"caption: {CAPTION}"]
TEMPO_AND_KEY = "bpm: 90\nkey: Am\n"


@pytest.fixture(scope="module")
def checkpoints(audio_install, tmp_path_factory):
    """Without the text encoder, which captions do not need."""
    folder = tmp_path_factory.mktemp("with_planner")
    for name in ("acestep-v15-turbo", "vae"):
        shutil.copytree(audio_install / name, folder / name)
    write_planner(folder / planner.FOLDER)
    return folder


@pytest.fixture
def own_planner(tmp_path):
    return write_planner(tmp_path / "mine")


def add_song(album, name, text=""):
    write_audio(album / f"{name}.wav", tone(0.3))
    (album / f"{name}.txt").write_text(TEMPO_AND_KEY + text)


@pytest.fixture
def album(tmp_path):
    add_song(tmp_path / "album", "a")
    return tmp_path / "album"


@pytest.fixture
def describe(cli, album, checkpoints):
    return lambda *words: cli("describe", album, "--captions", "--checkpoint-dir", checkpoints, "--device=cpu", *words)


@pytest.fixture
def inputs(monkeypatch):
    """The tokens that the planner's network gets in each call."""
    calls = []
    load = captions.Planner.load

    def load_and_watch(self):
        model = load(self)
        model.get_input_embeddings().register_forward_pre_hook(lambda _, given: calls.append(given[0][0].tolist()))
        return model

    monkeypatch.setattr(captions.Planner, "load", load_and_watch)
    return calls


def drafted(album):
    texts = {path.name.partition(".")[0]: path.read_text(encoding="utf-8") for path in album.glob("*.draft.txt")}
    return {name: [line for line in text.splitlines() if line[0] != "#"] for name, text in texts.items()}


def caption_from(folder):
    return captions.Planner(Source("mine", folder), CPU).caption(torch.tensor([0, 63_999, 5]))


def change_weights(folder, change):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    save_file(change(weights), folder / "model.safetensors", {"format": "pt"})


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


# The planner


def test_the_planner_gets_the_songs_codes_and_stops_after_the_caption(describe, album, model, inputs, monkeypatch):
    def first_samples(encoder, audio):
        """The random VAE would give one code throughout."""
        return 10 * audio[0].reshape(-1, 1920)[:, :64]

    monkeypatch.setattr(captions, "encode", first_samples)
    write_audio(album / "a.wav", tone(1, hertz=(443, 443)))
    status, out, err = describe()
    assert (status, err) == (0, "")
    assert f"a.wav: caption {CAPTION}" in out
    assert drafted(album) == {"a": DRAFTED}

    latents = first_samples(None, read_audio(album / "a.wav"))
    codes = Hinter(Conditioner(find_model(str(model)), None, CPU)).load().codes(latents).tolist()
    tokenizer = planner.tokenizer_for(planner.ANSWER)
    prompt, *answer = [tokenizer.decode(tokens) for tokens in inputs]
    assert len(set(codes)) > 1
    assert prompt == planner.prompt_for(codes)
    assert "".join(answer) == planner.ANSWER.partition("duration")[0]


def test_the_tiny_planner_answers_only_the_official_instruction(own_planner, monkeypatch):
    monkeypatch.setattr(captions, "INSTRUCTION", captions.INSTRUCTION.strip())
    assert caption_from(own_planner) == ""


def test_the_same_codes_give_the_same_caption_though_the_folder_asks_for_sampling(own_planner):
    assert json.loads((own_planner / "generation_config.json").read_text())["do_sample"]
    random_state = torch.get_rng_state()
    assert [caption_from(own_planner), caption_from(own_planner)] == [CAPTION, CAPTION]
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(("is_emulated", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
def test_it_runs_in_bf16_unless_the_cpu_lacks_that(own_planner, monkeypatch, is_emulated, dtype):
    monkeypatch.setattr(captions, "emulates", lambda *arguments: is_emulated)
    assert captions.Planner(Source("mine", own_planner), CPU).load().dtype == dtype
    assert caption_from(own_planner) == CAPTION


def test_an_answer_holds_no_codes(own_planner):
    piano = planner.tokenizer_for(planner.ANSWER).token_to_id("piano ")

    def prefer_a_code(weights):
        table = weights["model.embed_tokens.weight"]
        table[-2] = 2 * table[piano]
        return weights

    change_weights(own_planner, prefer_a_code)
    assert caption_from(own_planner) == CAPTION


def test_the_vocabulary_is_never_compared_with_every_code(own_planner, monkeypatch):
    """For `isin`, MPS builds a matrix of all pairs."""
    isin = torch.isin
    pairs = [0]

    def counted(elements, test_elements):
        pairs.append(elements.numel() * test_elements.numel())
        return isin(elements, test_elements)

    monkeypatch.setattr(torch, "isin", counted)
    assert caption_from(own_planner) == CAPTION
    assert max(pairs) < planner.CODE_COUNT


def test_a_caption_that_does_not_end_is_none(own_planner, monkeypatch):
    monkeypatch.setattr(captions, "MOST_ANSWER_TOKENS", 12)
    assert caption_from(own_planner) == ""


def test_a_caption_may_end_with_the_answer(tmp_path):
    assert caption_from(write_planner(tmp_path, "<think>\ncaption: dub techno")) == "dub techno"


@pytest.mark.parametrize(
    ("answer", "caption"),
    [
        ("<think>\nbpm: 90\ncaption: slow\n  dark\n\tfolk\nd", "slow dark folk"),
        ("caption:\n  slow\n\n  key: unclear\ngenres:", "slow key: unclear"),
        ("caption: Mood: a #1 hit in C#\nduration", "Mood: a #1 hit in C#"),
        ("caption: 'Rock: the singer''s\n  voice'\nduration", "Rock: the singer's voice"),
        ('caption: "Caf\\xE9 \\"jazz\\"\\\n  \\ trio\\nlyrics: la"\nduration', 'Café "jazz" trio lyrics: la'),
        ('caption: "Heavy" guitars\nduration', '"Heavy" guitars'),
        ("caption: '80s synth pop\nduration", "'80s synth pop"),
        ("caption: 'Mood': dark\nduration", "'Mood': dark"),
        ("caption: 安静的钢琴曲</think>", "安静的钢琴曲"),
        ("caption:\nduration", ""),
        ("bpm: 90\n</think>\ncaption: sung\nla", ""),
        ("<think>\nbpm: 90\n", None),
        ("caption: slow\n", None),
        ("caption: slow\n  dark", None),
    ],
)
def test_the_caption_in_an_answer(answer, caption):
    assert captions.caption_in(answer) == caption


def test_only_the_start_of_a_long_song_is_heard(describe, album, monkeypatch, inputs):
    monkeypatch.setattr(captions, "LONGEST_SECONDS", 1)
    write_audio(album / "a.wav", tone(1.5))
    assert describe().status == 0
    assert planner.tokenizer_for(planner.ANSWER).decode(inputs[0]).count("<|audio_code_") == 5


# Finding it


@pytest.mark.parametrize(
    ("given", "repository", "inside"),
    [
        ("1.7b", "ACE-Step/Ace-Step1.5", "acestep-5Hz-lm-1.7B"),
        ("0.6B", "ACE-Step/acestep-5Hz-lm-0.6B", ""),
        ("acestep-5hz-lm-4b", "ACE-Step/acestep-5Hz-lm-4B", ""),
    ],
)
def test_a_size_comes_from_the_install_or_else_the_hub(model, tmp_path, monkeypatch, given, repository, inside):
    published = write_planner(tmp_path / "hub" / repository / inside)
    (published / "modeling.py").write_text("raise SystemExit")
    cache = tmp_path / "cache"
    cache.mkdir()

    def download(repository, name, revision):
        if not (tmp_path / "hub" / repository / name).exists():
            raise type("EntryNotFoundError", (Exception,), {"response": SimpleNamespace(status_code=404)})
        return shutil.copy(tmp_path / "hub" / repository / name, cache)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    name = captions.planner_name(given)
    from_hub = captions.find_planner(name, str(tmp_path), find_model(str(model)))
    assert captions.Planner(from_hub, CPU).caption(torch.tensor([1])) == CAPTION
    assert not list(cache.glob("*.py"))

    installed = write_planner(tmp_path / name)
    assert captions.find_planner(name, str(tmp_path), find_model(str(model))) == Source(name, installed)


def test_shards_without_the_prefix_and_a_template_in_the_settings(own_planner):
    change_json(own_planner / "tokenizer_config.json", chat_template=planner.CHAT_TEMPLATE)
    (own_planner / "chat_template.jinja").unlink()
    weights = {name.removeprefix("model."): one for name, one in load_file(own_planner / "model.safetensors").items()}
    index = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(weights)}
    for shard in set(index.values()):
        save_file({name: weights[name] for name in index if index[name] == shard}, own_planner / shard)
    (own_planner / "model.safetensors").rename(own_planner / "unused")
    (own_planner / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    assert caption_from(own_planner) == CAPTION


def test_code_in_the_planners_folder_is_not_run(own_planner):
    (own_planner / "custom.py").write_text("raise SystemExit('it was run')")
    change_json(own_planner / "config.json", auto_map={"AutoConfig": "custom.A", "AutoModelForCausalLM": "custom.B"})
    assert caption_from(own_planner) == CAPTION


def without_a_weight(folder):
    change_weights(folder, lambda weights: {name: one for name, one in weights.items() if name != "model.norm.weight"})


def without_codes(folder):
    vocabulary = folder / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace("audio_code", "other"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "neither a planner's size nor a folder"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "cannot be loaded"),
        (lambda folder: (folder / "chat_template.jinja").unlink(), "is no planner"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "not a whole safetensors file"),
        (lambda folder: change_json(folder / "config.json", hidden_size=48), "cannot be loaded"),
        (without_a_weight, "lacks model.norm.weight"),
        (without_codes, "is no planner"),
    ],
)
def test_a_broken_planner_is_named_and_no_song_is_blamed(describe, album, own_planner, damage, message):
    damage(own_planner)
    status, _, err = describe("--caption-model", own_planner)
    assert status == 2
    assert err.splitlines()[-1].startswith(f"error: {own_planner}")
    assert message in err
    assert drafted(album) == {}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--caption-model", "2B"], "0.6B, 1.7B, 4B"),
        (["--whisper-model", "./no/such/folder"], "--whisper-model"),
        (["--checkpoint-dir", "nowhere"], "--checkpoint-dir"),
    ],
)
def test_flags_are_checked_without_running(album, words, message):
    with pytest.raises(InputError, match=message):
        drafts.main([str(album), "--captions", *words])


def test_a_missing_extra_is_named(describe, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name, package=None: name != "diffusers")
    assert 'needs diffusers; in the project\'s folder, run: pip install ".[audio]"' in describe().err


# The drafts


def test_only_a_song_without_a_caption_gets_one_and_a_genre_is_none(describe, album):
    add_song(album, "genre", "genre: Game")
    add_song(album, "mine", "caption: my own words")
    assert describe().status == 0
    assert drafted(album) == {"a": DRAFTED, "genre": DRAFTED}


@pytest.mark.parametrize("edit", ["caption: my edit\n", ""], ids=["changed", "deleted"])
def test_an_edited_caption_stays_and_no_model_is_loaded(describe, album, monkeypatch, edit):
    describe()
    path = album / "a.draft.txt"
    path.write_text(path.read_text().replace(f"caption: {CAPTION}\n", edit))
    before = path.read_bytes()
    monkeypatch.delattr(captions, "Planner")
    assert describe().status == 0
    assert path.read_bytes() == before


def test_a_caption_goes_before_the_lyrics_of_an_earlier_draft(describe, album):
    (album / "a.draft.txt").write_text(draft_with(lyrics="la la"))
    describe()
    assert drafted(album) == {"a": [*DRAFTED, "lyrics:", "la la"]}


def test_an_answer_without_a_caption_is_told_and_only_another_planner_tries_again(describe, album, tmp_path, inputs):
    mute = write_planner(tmp_path / "mute", planner.WITHOUT_CAPTION)
    status, out, _ = describe("--caption-model", mute)
    assert status == 0
    assert "a.wav: the planner's answer has no caption" in out
    assert drafted(album) == {"a": []}
    assert read_song_folder(album)[0].description.lacks_caption

    inputs.clear()
    assert "delete that file to draft caption again" in describe("--caption-model", mute).out
    assert not inputs
    describe()
    assert drafted(album) == {"a": DRAFTED}


def test_a_stopped_command_goes_on_with_the_next_song(describe, album, monkeypatch):
    add_song(album, "b")
    heard = []

    def stop_at_the_second(encoder, audio):
        heard.append(audio)
        if len(heard) == 2:
            raise KeyboardInterrupt
        return encode(encoder, audio)

    monkeypatch.setattr(captions, "encode", stop_at_the_second)
    with pytest.raises(KeyboardInterrupt):
        describe()
    assert drafted(album) == {"a": DRAFTED}
    assert describe().status == 0
    assert drafted(album) == {"a": DRAFTED, "b": DRAFTED}
    assert len(heard) == 3


def test_each_model_is_freed_before_the_next_and_on_return(describe, album, monkeypatch):
    from acestep_lora.tools.describe import lyrics

    class SilentWhisper(torch.nn.Module):
        def hear(self, audio, language):
            return lyrics.Heard()

    loaded = []

    def watched(load):
        def load_alone(*arguments):
            assert not any(model() for model in loaded)
            model = load(*arguments)
            loaded.append(weakref.ref(model))
            return model

        return load_alone

    monkeypatch.setattr(lyrics, "Whisper", watched(lambda *arguments: SilentWhisper()))
    for owner, name in ((captions, "load_half"), (HintWeights, "load_tokenizer"), (captions.Planner, "load")):
        monkeypatch.setattr(owner, name, watched(getattr(owner, name)))
    assert describe("--lyrics").status == 0
    assert drafted(album) == {"a": DRAFTED}
    assert len(loaded) >= 4
    assert not any(model() for model in loaded)


def test_out_of_memory_names_a_smaller_planner(describe, monkeypatch):
    def run_out(*arguments, **options):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", run_out)
    status, _, err = describe()
    assert status == 1
    assert "--caption-model 0.6B" in err


# What `prepare` makes of them


@pytest.mark.parametrize(
    ("name", "text", "caption"),
    [
        ("a.txt", "genre: Game", CAPTION),
        ("a.txt", "caption: my own words", "my own words"),
        ("a.caption.txt", "my own words", "my own words"),
        ("a.txt", "dub techno, tape hiss, deep kick", "dub techno, tape hiss, deep kick"),
        ("a.json", '{"prompt": "my own words"}', "my own words"),
    ],
    ids=["genre", "keyed", "caption file", "list of styles", "prompt"],
)
def test_a_drafted_caption_ranks_between_a_genre_and_the_users_words(cli, tmp_path, name, text, caption):
    write_audio(tmp_path / "a.wav")
    values = {"caption": CAPTION}
    (tmp_path / "a.draft.txt").write_text(draft_with(**values))
    (tmp_path / name).write_text(text)
    status, out, _ = cli("prepare", tmp_path, "--show", "a.wav", "--instrumental")
    assert status == 0
    assert f"# Caption\n{caption}\n" in out
    assert "# Lyric\n[Instrumental]" in out
