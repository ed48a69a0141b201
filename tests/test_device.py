"""Choosing the device and the precision, from stand-ins for a device's answers."""

import dataclasses
import shutil
from types import SimpleNamespace

import pytest
import torch

from acestep_lora import InputError
from acestep_lora.runtime import choose_device, choose_precision
from acestep_lora.settings import check_kernels
from helpers import resolved

MPS = torch.device("mps")
CUDA_12_8 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def with_unusable_driver(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for module in (torch.cuda, torch.xpu, torch.mps):
        monkeypatch.setattr(module, "is_available", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: name)


@pytest.mark.parametrize("name", ["auto", "cuda", "cuda:0"])
@pytest.mark.parametrize(("is_built", "remedy"), [(False, "get its CUDA build"), (True, "update the driver")])
def test_a_driver_that_torch_cannot_use_is_a_stop(with_unusable_driver, monkeypatch, name, is_built, remedy):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    with pytest.raises(InputError, match=f"{remedy}.*add --device cpu"):
        choose_device(name)


def test_beside_such_a_driver_the_cpu_trains_only_when_asked(with_unusable_driver, cli, flags, tmp_path):
    assert cli(*flags, "--device", "auto").status == 2
    assert not (tmp_path / "run").exists()
    assert cli(*flags, "--device", "cpu").status == 0


def test_a_hidden_card_or_another_gpu_is_no_stop(with_unusable_driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert choose_device("auto").type == "cpu"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert choose_device("auto") == MPS


@pytest.fixture
def with_card(monkeypatch):
    def install(major, minor, built_for):
        card = SimpleNamespace(name="NVIDIA card", major=major, minor=minor)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda which: card)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
        monkeypatch.setattr(torch.version, "hip", None)

    return install


@pytest.mark.parametrize(
    ("major", "minor", "built_for"),
    [(6, 1, CUDA_12_6), (8, 9, CUDA_12_8), (12, 0, CUDA_12_8), (13, 0, CUDA_12_8), (9, 0, ["sm_90a"]), (8, 0, [])],
)
def test_a_card_that_the_build_serves_is_chosen(with_card, major, minor, built_for):
    with_card(major, minor, built_for)
    assert choose_device("auto") == torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("major", "minor", "built_for", "build"),
    [
        (6, 1, CUDA_12_8, "torch 2.14 for CUDA 12.6"),
        (7, 0, CUDA_12_8, "torch 2.14 for CUDA 12.6"),
        (12, 0, CUDA_12_6, "the newest build"),
    ],
    ids=["GTX 1080", "V100", "RTX 5090"],
)
def test_a_card_without_kernels_is_refused_with_the_build_to_install(with_card, major, minor, built_for, build):
    with_card(major, minor, built_for)
    with pytest.raises(InputError, match=f"no kernels for the NVIDIA card; install .*{build}"):
        choose_device("auto")


@pytest.mark.parametrize(
    ("name", "major", "architecture", "expected", "reason"),
    [
        ("Tesla T4", 7, None, "fp16", "capability 7"),
        ("NVIDIA GeForce RTX 3060", 8, None, "bf16", "capability 8"),
        ("NVIDIA GeForce GTX 1660 SUPER", 7, None, "fp32", "NaN in fp16"),
        ("AMD Radeon RX 6800", 10, "gfx1030", "fp16", "gfx1030 has no"),
        ("AMD Radeon VII", 9, "gfx906:sramecc+:xnack-", "fp16", "gfx906 has no"),
        ("AMD Radeon RX 7900 XTX", 11, "gfx1100", "bf16", "gfx1100 has native"),
        ("AMD Instinct MI250X", 9, "gfx90a:sramecc+:xnack-", "bf16", "gfx90a has native"),
    ],
)
def test_the_automatic_precision_of_a_card(monkeypatch, name, major, architecture, expected, reason):
    card = SimpleNamespace(name=name, major=major, minor=0, gcnArchName=architecture)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda which: card)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.version, "hip", architecture and "6.4")
    precision, told = choose_precision("auto", torch.device("cuda"))
    assert precision == expected and reason in told


@pytest.mark.parametrize(
    ("kind", "has_bf16", "expected"),
    [("mps", False, "fp16"), ("xpu", False, "bf16"), ("cpu", True, "bf16"), ("cpu", False, "fp32")],
)
def test_the_automatic_precision_elsewhere(monkeypatch, kind, has_bf16, expected):
    monkeypatch.setattr("acestep_lora.runtime.cpu_has_native_bf16", lambda: has_bf16)
    assert choose_precision("auto", torch.device(kind))[0] == expected


def test_xl_gets_bf16_on_a_mac_that_has_it(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, minor: True)
    assert choose_precision("auto", MPS, "XL")[0] == "bf16"
    assert choose_precision("auto", MPS, "2B")[0] == "fp16"


@pytest.mark.parametrize("kind", ["mps", "cuda"])
def test_without_bf16_xl_gets_fp16_only_when_asked(with_card, monkeypatch, kind):
    with_card(7, 5, CUDA_12_8)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, minor: False)
    with pytest.raises(InputError, match="XL is reported to overflow fp16.*--precision"):
        choose_precision("auto", torch.device(kind), "XL")
    assert choose_precision("fp16", torch.device(kind), "XL")[0] == "fp16"


def test_what_a_mac_lacks_is_told_before_training(monkeypatch):
    def check(**changes):
        check_kernels(dataclasses.replace(resolved(**changes), device="mps"))

    monkeypatch.setattr(torch._C, "_dispatch_has_kernel_for_dispatch_key", lambda name, key: False)
    check(precision="bf16")
    with pytest.raises(InputError, match="no GradScaler for MPS"):
        check(precision="fp16")
    with pytest.raises(InputError, match="adamw8bit has no kernel for MPS"):
        check(precision="bf16", optimizer_type="adamw8bit")
    monkeypatch.delattr(torch._C, "_dispatch_has_kernel_for_dispatch_key")
    check(precision="fp16")  # a torch that has moved this name is taken to have the kernel
