"""An optimizer of one's own gets the right schedule, gradient, saves and resume."""

import pytest
import torch
from safetensors.torch import load_file

from acestep_lora import InputError, RunError, Trainer, train
from acestep_lora.checkpoint import encode_with_digests, read_record
from acestep_lora.tools.adapters.reading import read_adapter
from helpers import checkpoint_steps, expected_rate, metrics, resolved, same_adapter, snapshot, stop_after


def of_kind(kind, **options):
    return lambda weights, config: kind(weights.values(), **{"lr": config.lr} | options)


def in_two_groups(weights, config):
    a = [weight for name, weight in weights.items() if name.endswith("lora_A")]
    b = [weight for name, weight in weights.items() if name.endswith("lora_B")]
    return torch.optim.AdamW([{"params": a}, {"params": b, "lr": 4e-6, "betas": (0.8, 0.9)}], lr=1e-6)


def test_each_group_falls_to_a_hundredth_of_its_own_rate_or_lower(configure):
    rates = []
    with Trainer(configure(max_steps=10), optimizer=in_two_groups) as trainer:
        while not trainer.done:
            trainer.step()
            rates.append([group["lr"] for group in trainer.optimizer.param_groups])
    low, high = zip(*rates, strict=True)
    assert low == pytest.approx([1e-6 * expected_rate(step, 10, 100) for step in range(1, 11)])
    assert high[0] == pytest.approx(4e-6)
    assert list(high) == sorted(high, reverse=True)
    assert high[-1] <= 4e-8


def test_groups_resume_exactly(configure):
    train(configure(), optimizer=in_two_groups, listeners=[stop_after(3)])
    resumed = train(configure(resume_from="latest"), optimizer=in_two_groups)
    assert same_adapter(resumed.adapter_path, train(configure("unbroken"), optimizer=in_two_groups).adapter_path)


class Replacing(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad = weight.grad.clone()
            weight.data = weight.data.clone()
        super().step()


class Clearing(torch.optim.SGD):
    def step(self):
        super().step()
        self.zero_grad()


@pytest.mark.parametrize("kind", [Replacing, Clearing])
def test_replacing_grad_or_data_changes_no_step(configure, kind):
    with Trainer(configure(), optimizer=of_kind(kind)) as trainer:
        addresses = [weight.data_ptr() for weight in trainer.adapter.weights.values()]
        result = trainer.fit()
        assert [weight.data_ptr() for weight in trainer.adapter.weights.values()] == addresses
    assert same_adapter(result.adapter_path, train(configure("plain"), optimizer=of_kind(torch.optim.SGD)).adapter_path)


@pytest.mark.parametrize("is_a_list", [False, True])
def test_state_that_cannot_be_saved_is_refused_after_the_first_update(configure, tmp_path, is_a_list):
    class Odd(torch.optim.SGD):
        def step(self):
            key = self.param_groups[0]["params"][0] if is_a_list else "shared"
            self.state[key]["history"] = [torch.zeros(1)] if is_a_list else 1

    with pytest.raises(RunError, match="the state of Odd cannot be saved"):
        train(configure(), optimizer=of_kind(Odd))
    assert checkpoint_steps(tmp_path / "run") == metrics(tmp_path / "run") == []


def test_a_group_key_d_does_not_scale_the_logged_rate(configure):
    with Trainer(configure(warmup_steps=0), optimizer=of_kind(torch.optim.SGD)) as trainer:
        trainer.optimizer.param_groups[0]["d"] = 50
        assert trainer.step().lr == 1e-2


def test_an_optimizer_type_that_someone_added_counts_as_adamw_in_the_memory_plan():
    config = resolved()
    config.optimizer_type = "lion"
    assert config.optimizer_bytes == 8


class Shifting(torch.optim.SGD):
    """Recommends its weights times 1.1, and can only step in train mode, as a schedule-free optimizer."""

    is_training = False

    def scale_weights(self, factor):
        for weight in self.param_groups[0]["params"] if self.param_groups[0].get("k") else []:
            weight.data.mul_(factor)

    def train(self):
        if not self.is_training:
            self.scale_weights(1 / 1.1)
        self.is_training = True

    def eval(self):
        if self.is_training:
            self.scale_weights(1.1)
        self.is_training = False

    def step(self):
        assert self.is_training
        self.param_groups[0]["k"] = 1
        super().step()


def test_the_weights_of_eval_are_saved_and_validated_and_the_run_resumes_exactly(configure, tmp_path):
    settings = {"lr": 1, "val_split": 0.2, "val_every": 1, "max_steps": 4}
    train(configure("plain", **settings), optimizer=of_kind(torch.optim.SGD))
    train(configure("unbroken", **settings), optimizer=of_kind(Shifting))
    plain = read_adapter(tmp_path / "plain/final").modules
    expected = {name: {part: 1.1 * factor for part, factor in factors.items()} for name, factors in plain.items()}
    for save in ("final", "checkpoints/step_000004"):
        torch.testing.assert_close(read_adapter(tmp_path / "unbroken" / save).modules, expected)
    states = [load_file(tmp_path / run / "checkpoints/step_000004/state.safetensors") for run in ("plain", "unbroken")]
    torch.testing.assert_close(*states, atol=0, rtol=0)

    again = settings | {"init_from": tmp_path / "unbroken/final", "lr": 1e-12, "max_steps": 1}
    train(configure("measured", **again))
    val_losses = [metrics(tmp_path / run, "val_loss")[-1]["val_loss"] for run in ("unbroken", "measured", "plain")]
    assert val_losses[0] == pytest.approx(val_losses[1], rel=1e-6)
    assert val_losses[0] != pytest.approx(val_losses[2], rel=1e-5)

    train(configure(**settings), optimizer=of_kind(Shifting), listeners=[stop_after(2)])
    train(configure(resume_from="latest", **settings), optimizer=of_kind(Shifting))
    assert snapshot(tmp_path / "run/final") == snapshot(tmp_path / "unbroken/final")


@pytest.mark.parametrize("is_recorded", [True, False], ids=["recorded", "from a release"])
@pytest.mark.parametrize("other", [of_kind(torch.optim.SGD), of_kind(torch.optim.AdamW, lr=1), in_two_groups])
def test_a_checkpoint_of_another_optimizer_is_refused(configure, tmp_path, is_recorded, other):
    saved = train(configure(), listeners=[stop_after(1)]).adapter_path
    if not is_recorded:
        record = {key: value for key, value in read_record(saved).items() if key != "optimizer"}
        (saved / "state.json").write_bytes(encode_with_digests(record, saved))
    before = snapshot(tmp_path / "run")
    with pytest.raises(InputError, match="was AdamW .built in; 44 tensors.* and is now.*Pass the same `optimizer=`"):
        train(configure(resume_from="latest"), optimizer=other)
    assert snapshot(tmp_path / "run") == before
    assert train(configure(resume_from="latest")).finished


def test_only_the_given_weights_can_be_optimized(configure, tmp_path, capsys):
    with pytest.raises(InputError, match="no other tensors"):
        train(configure(), optimizer=lambda weights, config: torch.optim.SGD([*weights.values(), torch.zeros(1)]))

    def only_b(weights, config):
        return torch.optim.SGD([weight for name, weight in weights.items() if name.endswith("lora_B")], config.lr)

    for precision in ("fp32", "fp16"):
        train(configure(precision, precision=precision, max_steps=3), optimizer=only_b)
    assert "does not train layers.0.self_attn.q_proj.lora_A" in capsys.readouterr().err
    exact, scaled = (metrics(tmp_path / precision)[-1]["grad_norm"] for precision in ("fp32", "fp16"))
    assert scaled == pytest.approx(exact, rel=0.1)


def test_state_that_only_state_dict_knows_is_refused_too(configure):
    class Counting(torch.optim.SGD):
        def state_dict(self):
            return super().state_dict() | {"count": 1}

    with pytest.raises(RunError, match="cannot be saved .count"):
        train(configure(), optimizer=of_kind(Counting))
