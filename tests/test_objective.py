import math
from collections import Counter

import numpy as np
import pytest
import torch

from acestep_lora.objective import Times, flow_loss, noised, schedule
from helpers import expected_rate, metrics


@pytest.mark.parametrize(("total", "warmup"), [(1, 100), (1, 0), (2, 100), (9, 3), (200, 5), (200, 0), (1500, 100)])
@pytest.mark.parametrize("resumed", [False, True])
def test_the_schedule(total, warmup, resumed):
    optimizer, start = torch.optim.SGD([torch.zeros(1)], lr=0.5), total // 2 if resumed else 0
    scheduler = schedule(optimizer, 0.5, warmup, total, start)
    for step in range(start, total):
        assert optimizer.param_groups[0]["lr"] == pytest.approx(0.5 * expected_rate(step, total, warmup))
        optimizer.step()
        scheduler.step()


def test_the_log_has_the_rate_that_each_step_used(fit, tmp_path):
    fit(max_steps=21)
    assert [line["lr"] for line in metrics(tmp_path / "run")] == pytest.approx(
        [0.01 * expected_rate(step, 21, 100) for step in range(21)]
    )


def test_discrete_times_are_uniform_over_turbos_eight():
    rng = np.random.default_rng(0)
    counts = Counter(Times(True, 0, 1).draw(rng) for _ in range(8000))
    assert sorted(counts) == pytest.approx(sorted(3 * u / (1 + 2 * u) for u in np.arange(1, 9) / 8))
    assert all(abs(count - 1000) < 110 for count in counts.values())


def test_continuous_times_are_the_larger_of_two_draws():
    rng, times = np.random.default_rng(0), Times(False, -0.4, 1.0)
    draws = np.array([times.draw(rng) for _ in range(20000)])
    assert np.median(draws) == pytest.approx(0.54, abs=0.01)
    for t in (0.2, 0.5, 0.8):
        single = (1 + math.erf((math.log(t / (1 - t)) + 0.4) / math.sqrt(2))) / 2
        assert (draws < t).mean() == pytest.approx(single**2, abs=0.01)
    assert times.for_validation() == pytest.approx(np.quantile(draws, (np.arange(8) + 0.5) / 8), abs=0.01)


def test_noising_and_the_loss():
    clean, noise = torch.full((3, 4, 64), 2.0), torch.full((3, 4, 64), -2.0)
    t = torch.tensor([0, 0.25, 1])
    assert noised(clean, noise, t)[:, 0, 0].tolist() == [2, 1, -2]
    assert flow_loss(noised(clean, noise, t), clean, t).tolist() == [0, 1, 16]
