"""Tensor folders as people have them."""

import json
import os
import random
import shutil
import unicodedata

import pytest
import torch

from acestep_lora import InputError, start
from acestep_lora.data import check_songs, song_paths
from helpers import (
    SCRIPT,
    edit_song,
    python,
    same_adapter,
)

NAMES = [f"song_000{i}.pt" for i in range(5)]
PREFIXES = ["", "./datasets/preprocessed_tensors/", "D:\\music\\tensors\\", "/kaggle/working/x/", "..\\", "\\\\nas\\a/"]


@pytest.fixture
def assert_same_run(fit):
    clean = fit("clean", epochs=1).adapter_path

    def check(**changes):
        assert same_adapter(fit(epochs=1, **changes).adapter_path, clean)

    return check


def test_a_manifest_from_another_machine(songs, assert_same_run):
    entries = [prefix + name for prefix, name in zip(PREFIXES, reversed(NAMES), strict=False)]
    text = json.dumps({"metadata": {"name": "песни"}, "samples": entries}, indent=1, ensure_ascii=False)
    (songs / "manifest.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_same_run()


@pytest.mark.parametrize("seed", range(40))
def test_any_way_of_saving_a_manifest_chooses_the_same_songs(tmp_path, seed):
    rng = random.Random(seed)
    names = sorted(f"{stem}.pt" for stem in rng.sample(["a", "B b", "é.x", "песня", "曲", "[1]", "z'", "10", "9"], 5))
    for name in names:
        (tmp_path / name).touch()
    chosen = rng.sample(names, rng.randint(1, 5))
    spellings = [str, str.upper, lambda name: unicodedata.normalize("NFD", name)]
    entries = [rng.choice(PREFIXES) + rng.choice(spellings)(name) for name in chosen]
    text = json.dumps({"samples": entries}, indent=rng.choice([None, 2]), ensure_ascii=rng.random() < 0.5)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
    (tmp_path / "manifest.json").write_text(text, encoding=encoding, newline=rng.choice(["\n", "\r\n"]))
    assert [path.name for path in song_paths(tmp_path)] == sorted(chosen)

    cut = (tmp_path / "manifest.json").read_bytes()
    (tmp_path / "manifest.json").write_bytes(cut[: rng.randrange(len(cut) - 2)])
    with pytest.raises(InputError, match="manifest.json"):
        song_paths(tmp_path)


def test_a_manifest_that_is_out_of_date_gets_warnings(cli, flags, songs):
    (songs / "manifest.json").write_text(json.dumps({"samples": [*NAMES[:4], "deleted.pt"]}))
    status, out, err = cli(*flags)
    assert status == 0 and "on 4 songs" in out and "not there: deleted.pt" in err and "leaves out song_0004.pt" in err


def test_litter_is_ignored(songs, assert_same_run):
    for name in ("a.tmp.pt", "a.pt.__writing__", "._a.pt", ".DS_Store", "preprocess_meta.json", "fisher_map.json"):
        (songs / name).write_text("litter")
    assert_same_run()


def test_a_folder_with_an_odd_name_behind_a_link(songs, tmp_path, monkeypatch, assert_same_run):
    odd = songs.rename(tmp_path / "my [best] songs ~ é")
    if os.name != "nt":  # there a link needs a privilege
        (tmp_path / "link [1]").symlink_to(odd)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert_same_run(tensor_dir=f"~/{odd.name if os.name == 'nt' else 'link [1]'}", output_dir="~/out [2]")


def test_other_layouts_of_the_same_values(songs, assert_same_run):
    def poison_masked_rows(rows):
        return torch.cat([rows[:20], torch.full_like(rows[20:], torch.nan)])

    def padded(value):
        return lambda old: torch.cat([torch.full_like(old[:3], value), old])

    keys = ["target_latents", "attention_mask", "encoder_hidden_states", "encoder_attention_mask", "context_latents"]
    edit_song(songs / NAMES[0], encoder_hidden_states=poison_masked_rows, metadata=...)
    edit_song(songs / NAMES[1], metadata=None, **dict.fromkeys(keys, lambda old: old[None]))
    edit_song(songs / NAMES[2], attention_mask=torch.Tensor.bool, encoder_attention_mask=torch.Tensor.long)
    edit_song(
        songs / NAMES[3],
        target_latents=lambda old: old.double().T.contiguous().T,
        encoder_attention_mask=torch.Tensor.half,
    )
    edit_song(songs / NAMES[4], target_latents=padded(torch.inf), context_latents=padded(9), attention_mask=padded(0))
    assert_same_run()


@pytest.mark.parametrize(
    ("files", "message"),
    [([], "it is empty"), (["a.wav", "b/c.MP3"], "2 audio files and no tensors"), (["inner/a.pt"], "name that folder")],
)
def test_a_wrong_folder_says_what_was_found(cli, tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    status, _, err = cli("--tensor-dir", tmp_path)
    assert status == 2 and message in err


class NeedsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_all_bad_files_are_named_at_once_before_the_weights_load(cli, flags, songs, tmp_path, monkeypatch, fit):
    clean = fit("clean", epochs=1, lr=1e-4, alpha=128, gradient_accumulation=4).adapter_path
    edits = {
        "nan": (
            {"target_latents": lambda old: old.index_fill(0, torch.tensor(3), torch.nan)},
            "target_latents holds NaN",
        ),
        "inf": ({"encoder_hidden_states": lambda old: old / 0}, "encoder_hidden_states holds NaN or infinity"),
        "key": ({"context_latents": ...}, "no tensor context_latents"),
        "width": ({"encoder_hidden_states": lambda old: old[:, :10]}, "is 10 wide, but the model needs 64"),
        "length": ({"context_latents": lambda old: old[1:]}, "has 29 rows"),
        "masked": ({"attention_mask": torch.zeros_like}, "at least one 1"),
        "long": ({"target_latents": torch.zeros(1, 1).expand(2**40, 64)}, "over the limit of 65,536"),
        "wordy": ({"encoder_hidden_states": torch.zeros(1, 1).expand(8193, 64)}, "over the limit of 8,192"),
        "code": ({"metadata": NeedsCode(tmp_path / "ran")}, "needs code"),
    }
    for name, (changes, _) in edits.items():
        edit_song(shutil.copy(songs / NAMES[0], songs / f"{name}.pt"), **changes)
    (songs / "cut.pt").write_bytes((songs / NAMES[0]).read_bytes()[:5000])
    (songs / "empty.pt").touch()
    (songs / "lfs.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    torch.save([1], songs / "list.pt")
    messages = {name: message for name, (_, message) in edits.items()}
    messages |= {"cut": "cut off", "empty": "cut off", "lfs": "git lfs pull", "list": "holds a list"}
    with monkeypatch.context() as patch:
        patch.setattr(start, "fill", lambda *arguments: pytest.fail("the weights were loaded"))
        status, _, err = cli(*flags)
    assert status == 2 and "--skip-invalid" in err and not (tmp_path / "ran").exists()
    for name, message in messages.items():
        assert any(line.startswith(f"  {name}.pt: ") and message in line for line in err.splitlines())
    assert cli(*flags, "--skip-invalid").status == 0 and same_adapter(tmp_path / "run", clean)


@pytest.mark.parametrize("by_value", [True, False])
def test_a_context_that_leaks_the_target_is_explained(cli, flags, songs, by_value):
    target = torch.load(songs / NAMES[1])["target_latents"]
    leak = {"context_latents": torch.cat([target, torch.ones_like(target)], 1)}
    edit_song(songs / NAMES[1], **leak if by_value else {"metadata": {"preprocess_mode": "lokr"}})
    status, _, err = cli(*flags)
    assert status == 0 and "song_0001.pt is the target itself" in err and "prepare" in err


def test_any_caption_on_a_cp1252_console(flags, songs, tmp_path):
    edit_song(songs / NAMES[0], metadata={"caption": "песня 曲 \x1b[2J", "custom_tag": "zz"})
    env = {"PYTHONIOENCODING": "cp1252", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "LC_ALL": "C"}
    status, out, err = python(SCRIPT, *flags, env=env)
    assert status == 0, err
    assert "zz, \\u043f" in out and "\x1b" not in out
    assert "песня 曲" in (tmp_path / "run/report.html").read_text(encoding="utf-8")


def test_the_reference_tensors_are_good(reference):
    songs, problems = check_songs(song_paths(reference / "tensors"), 64)
    assert len(songs) == 6 and not problems and all(song.rows + song.masked_rows == 769 for song in songs)
