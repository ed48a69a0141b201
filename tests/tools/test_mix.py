"""The `mix` command."""

import json
import re

import pytest
import torch

from acestep_lora import load_adapter, load_decoder
from acestep_lora.checkpoint import AdapterWeights, SafetensorsFile, write_adapter
from acestep_lora.tools.adapters import low_rank
from acestep_lora.tools.adapters.facts import module_change
from acestep_lora.tools.adapters.reading import read_adapter
from helpers import decoder_inputs, distance, output_of, snapshot
from loaders import through_comfyui, through_diffusers, through_peft, write_random_adapter

pytestmark = pytest.mark.official_versions
Q_PROJ = "layers.0.self_attn.q_proj"


@pytest.fixture
def lora(model, tmp_path):
    """Writes a random LoRA for these modules of a model."""

    def write(name, rank=2, targets=(Q_PROJ,), base=model, **about):
        decoder = load_decoder(base)
        generator = torch.Generator().manual_seed(rank)
        modules = {}
        for target in targets:
            rows, *inputs = decoder.get_submodule(target).weight.shape
            down = torch.randn(rank, *inputs, generator=generator) / 8
            up = torch.randn(rows, rank, *[1] * (len(inputs) - 1), generator=generator) / 8
            modules[target] = {"lora_A": down, "lora_B": up}
        write_adapter(tmp_path / name, AdapterWeights({"adapter_type": "lora", "rank": rank}, modules, about))
        return tmp_path / name

    return write


@pytest.fixture
def mix(cli, tmp_path):
    return lambda *words, into="mix": cli("mix", "--output-dir", tmp_path / into, "--adapter", *words)


def stacked_output(model, strengths):
    decoder = load_decoder(model)
    for folder, strength in strengths.items():
        load_adapter(decoder, folder, strength)
    return decoder(**decoder_inputs())[0]


@pytest.mark.parametrize("loader", [load_adapter, through_peft, through_comfyui, through_diffusers])
def test_loras_of_any_rank_and_targets_mix_exactly_for_every_loader(lora, mix, model, tmp_path, loader):
    first = lora("a", 3, [Q_PROJ, "layers.1.cross_attn.v_proj"])
    second = lora("b", 5, [Q_PROJ, "layers.1.mlp.down_proj"])
    status, out, err = mix(first, second, "--strength", 0.8, -0.5)
    assert (status, err) == (0, "") and "rank 8" in out and out.count("exact") == 2
    expected = stacked_output(model, {first: 0.8, second: -0.5})
    mixed = loader(load_decoder(model), tmp_path / "mix")(**decoder_inputs())[0]
    assert distance(mixed, expected) < 1e-5 and distance(output_of(model), expected) > 1e-2


def test_a_strength_is_baked_in_also_outside_the_layers(lora, mix, model, tmp_path):
    folder = lora("a", 3, [Q_PROJ, "proj_in.1", "condition_embedder", "time_embed.time_proj"])
    assert mix(folder, "--strength", 0.5).status == 0
    mixed = through_peft(load_decoder(model), tmp_path / "mix")(**decoder_inputs())[0]
    assert distance(mixed, output_of(model, folder, 0.5)) < 1e-5


@pytest.mark.parametrize("kind", ["dora", "lokr", "decomposed lokr"])
def test_at_full_rank_other_kinds_lose_nothing(lora, mix, model, tmp_path, kind):
    strengths = {lora("a"): 0.8, write_random_adapter(tmp_path / "b", kind): 0.5}
    base = [] if kind == "lokr" else ["--model", model]
    status, out, err = mix(*strengths, "--strength", *strengths.values(), *base)
    assert (status, err) == (0, "") and "0.0% of its change was lost" in out
    assert read_adapter(tmp_path / "mix").shape == {"adapter_type": "lora", "rank": 66, "alpha": 66}
    assert distance(output_of(model, tmp_path / "mix"), stacked_output(model, strengths)) < 1e-5


@pytest.mark.parametrize("kind", ["dora", "lokr"])
def test_the_share_that_is_lost_is_the_true_one(mix, model, tmp_path, kind):
    folder = write_random_adapter(tmp_path / "a", kind)
    _, out, err = mix(folder, "--rank", 4, "--model", model)
    decoder = load_decoder(model)

    def change_of(path):
        adapter = read_adapter(path)
        return torch.cat(
            [module_change(adapter, name, decoder.get_submodule(name).weight) for name in sorted(adapter.modules)]
        )

    printed = float(re.search(r"([\d.]+)% of its change", out)[1])
    assert printed == pytest.approx(100 * distance(change_of(tmp_path / "mix"), change_of(folder)), abs=0.06)
    assert printed > 10 and "raise --rank" in err
    mix(folder, "--rank", 4, "--model", model, into="again")
    assert snapshot(tmp_path / "again") == snapshot(tmp_path / "mix")


def test_both_ways_to_the_svd_find_the_best_approximation():
    generator = torch.Generator().manual_seed(0)
    first = torch.randn(16, 20, generator=generator)
    second = torch.randn(32, 24, generator=generator)
    change = torch.kron(first, second)
    least = float(torch.linalg.svdvals(change)[32:].norm())
    by_tolerance = {1e-4: low_rank.of_kronecker_product(first, second, 32), 1e-2: low_rank.of_matrix(change, 32)}
    for tolerance, found in by_tolerance.items():
        loss = float((change - found.up @ found.down).norm())
        assert loss == pytest.approx(least, rel=tolerance)
        assert found.squared_loss == pytest.approx(loss**2, rel=1e-4)


@pytest.mark.parametrize("kind", ["dora", "lokr"])
def test_the_convolution_goes_through_the_svd_too(mix, model, tmp_path, kind):
    from peft import LoKrConfig, LoraConfig, get_peft_model

    settings = {"r": 2, "target_modules": ["proj_in.1", "q_proj"]}
    config = LoraConfig(use_dora=True, **settings) if kind == "dora" else LoKrConfig(**settings)
    theirs = get_peft_model(load_decoder(model), config)
    generator = torch.Generator().manual_seed(0)
    for weight in theirs.parameters():
        if weight.requires_grad:
            weight.data += torch.randn(weight.shape, generator=generator) / 10
    theirs.save_pretrained(tmp_path / "theirs")
    assert mix(tmp_path / "theirs", "--model", model).status == 0
    mixed = through_peft(load_decoder(model), tmp_path / "mix")(**decoder_inputs())[0]
    assert distance(mixed, theirs.eval()(**decoder_inputs())[0]) < 1e-5


def test_a_dora_finds_its_recorded_model_or_asks_for_it(mix, model, tmp_path):
    folder = write_random_adapter(tmp_path / "a", "dora", about={"base_model": {"name": "mine"}})
    status, _, err = mix(folder)
    assert status == 2 and "--model" in err and not (tmp_path / "mix").exists()
    assert "was trained on mine" in mix(folder, "--model", model).err
    assert read_adapter(tmp_path / "mix").about["base_model"]["name"] == model.name
    folder = write_random_adapter(tmp_path / "b", "dora", about={"base_model": {"name": model.name}})
    assert mix(folder, "--checkpoint-dir", model.parent, into="found").status == 0


def test_a_mix_names_each_word_of_an_adapter_that_has_several(mix, tmp_path):
    folder = write_random_adapter(tmp_path / "a", "lora", about={"triggers": ["aa", "bb"]})
    assert 'Put "aa, bb" in the caption' in mix(folder).out
    assert SafetensorsFile(folder / "adapter_model.safetensors").metadata["modelspec.trigger_phrase"] == "aa, bb"


def test_adapters_of_two_sizes_are_refused_though_they_share_no_target(lora, mix, xl_model, tmp_path):
    folders = [lora("a"), lora("b", targets=["layers.1.mlp.down_proj"], base=xl_model)]
    status, _, err = mix(*folders, into="new/mix")
    assert status == 2 and "different models (their width is 64 and 80)" in err and not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("other", "status"),
    [
        ({"name": "acestep-v15-base"}, 2),
        ({"name": "acestep-v15-turbo", "fingerprint": "2"}, 2),
        ({"name": "a renamed copy", "fingerprint": "1"}, 0),
        (None, 0),
    ],
)
def test_adapters_of_one_size_go_by_the_model_that_they_record(lora, mix, tmp_path, other, status):
    turbo = {"name": "acestep-v15-turbo", "fingerprint": "1"}
    assert mix(lora("a", base_model=turbo), lora("b", base_model=other)).status == status
    assert (tmp_path / "mix").exists() == (status == 0)


def test_the_mix_records_its_triggers_and_no_paths(lora, mix, cli, tmp_path):
    second = lora("b", trigger="kvx")
    assert 'Put "zq, kvx" in the caption' in mix(lora("a", trigger="zq"), second).out
    assert tmp_path.name not in json.dumps(read_adapter(tmp_path / "mix").about)
    mix(tmp_path / "mix", second, lora("theirs"), into="again")
    assert json.loads(cli("inspect", tmp_path / "again", "--json").out)["trigger"] == "zq, kvx"


@pytest.mark.parametrize(
    ("ratios", "advice"), [((0.5, 0), "planning off"), ((0.5, 0.3), "on or off"), ((0.5, 1), "Leave planning on")]
)
def test_the_advice_on_the_planner_suits_every_part(lora, mix, cli, tmp_path, ratios, advice):
    mix(*(lora(str(ratio), settings={"hint_ratio": ratio}) for ratio in ratios))
    assert advice in json.loads(cli("inspect", tmp_path / "mix", "--json").out)["planner"]


def test_mix_writes_over_nothing_and_leaves_no_half(lora, mix, tmp_path):
    folder = lora("a")
    before = snapshot(tmp_path)
    assert "already holds an adapter" in mix(folder, into="a").err
    assert "lower --strength" in mix(folder, "--strength", 1e300).err
    assert snapshot(tmp_path) == before


def test_a_rank_that_has_no_effect_is_said(lora, mix):
    assert "--rank is not used" in mix(lora("a"), "--rank", 1).err
