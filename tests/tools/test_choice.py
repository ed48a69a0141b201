"""`--adapter A [B ...] --strength S [S ...]`."""

import pytest

from acestep_lora import InputError
from acestep_lora.tools.adapters.choice import add_adapter_flags, chosen_adapters, shared_base_model
from acestep_lora.tools.arguments import command_parser
from loaders import write_random_adapter


@pytest.fixture
def choose(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_random_adapter(tmp_path / "a", "lora")
    write_random_adapter(tmp_path / "b", "lokr", about={"base_model": {"name": "acestep-v15-xl-base"}})
    write_random_adapter(tmp_path / "c", "dora", about={"base_model": {"name": "acestep-v15-turbo"}})
    parser = command_parser("test", None)
    add_adapter_flags(parser, required=False)
    return lambda line: chosen_adapters(parser.parse_args(line.split()))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--adapter a b", {"a": 1, "b": 1}),
        ("--adapter a b --strength 0.5", {"a": 0.5, "b": 0.5}),
        ("--adapter a b --strength 0 -0.5", {"a": 0, "b": -0.5}),
        ("--adapter a --strength 2 --adapter b --strength 3", {"b": 3}),
    ],
)
def test_each_adapter_gets_its_strength(choose, capsys, line, expected):
    assert {adapter.path.name: adapter.strength for adapter in choose(line)} == expected
    assert ("takes its last value" in capsys.readouterr().err) == (line.count("--adapter") > 1)


@pytest.mark.parametrize("line", ["--strength 0", "--adapter a --strength 1 2", "--adapter a b c --strength 1 2"])
def test_strengths_that_do_not_match_are_refused(choose, line):
    with pytest.raises(InputError, match="--strength"):
        choose(line)


def test_the_base_is_the_one_that_the_adapters_agree_on(choose, install, xl_model):
    assert shared_base_model(choose("--adapter a b"), None, str(install)).path == xl_model
    assert shared_base_model(choose("--adapter b c"), "xl-base", str(install)).path == xl_model
    with pytest.raises(InputError, match="different models"):
        shared_base_model(choose("--adapter b c"), None, str(install))
