import re

import pytest

from paley.errors import PaleyError
from paley_server.options import also, flags
from tests.server.support import ROOT

CONFIG = """\
model: org/first
max-model-len: 8K
threads: 2
api-key: key
also:
  short: org/short
  long:
    model: org/long
    revision: 0123456
    threads: 1
    served-model-name: [alias]
    override-generation-config: {temperature: 0.5}
    swap-space: 4
"""


def read(line, tmp_path, config="", **environment):
    (tmp_path / "c.yaml").write_text(config, "utf-8-sig", newline="\r\n")
    return flags.read([*line.split(), "--config", str(tmp_path / "c.yaml")], environment)


def listed(setup):
    return [(model.api.served_model_name, model.engine.model) for model in setup.models]


def test_the_flag_and_its_variable(tmp_path):
    expected = [(("m",), "m"), (("b",), "org/b:Q4_0"), (("a",), "./x=y")]
    assert listed(read("m --also b=org/b:Q4_0 a=./x=y", tmp_path)[0]) == expected
    assert listed(read("m --also b=org/b:Q4_0 --also a=./x=y", tmp_path)[0]) == expected
    assert listed(read("m", tmp_path, PALEY_ALSO='["b=org/b:Q4_0", "a=./x=y"]')[0]) == expected
    assert listed(read("m", tmp_path, "also: [b=org/b:Q4_0, a=./x=y]")[0]) == expected


def test_each_model_has_its_own_options_and_inherits_only_those_of_the_machine(tmp_path):
    setup, notices = read("", tmp_path, CONFIG)
    _, short, long = setup.models
    assert listed(setup)[1:] == [(("short",), "org/short"), (("long", "alias"), "org/long")]
    assert [model.engine.max_model_len for model in setup.models] == [8192, None, None]
    assert [model.engine.threads for model in setup.models] == [2, 2, 1]
    assert (long.engine.revision, long.api.override_generation_config) == ("0123456", {"temperature": 0.5})
    assert (short.engine.revision, short.api.override_generation_config) == (None, {})
    assert [notice.split(" has ")[0] for notice in notices] == ["long: --swap-space"]


def test_the_flag_names_a_model_and_the_file_still_gives_its_options(tmp_path):
    setup, _ = read("--also long=org/other", tmp_path, CONFIG)
    assert listed(setup)[1:] == [(("long", "alias"), "org/other"), (("short",), "org/short")]
    assert setup.others[0].engine.threads == 1


@pytest.mark.parametrize(
    ("line", "config", "words"),
    [
        ("--also org/b", "", "must be NAME=MODEL"),
        ("--also b=", "", "must be NAME=MODEL"),
        ("--also.b.model x=y", "", "must be NAME=MODEL"),
        ("--also b=x b=y", "", "Two models are named 'b'"),
        ("--also m=x", "", "Two models are named 'm'"),
        ("--also b=x --replicas 2", "", "--replicas cannot be combined with --also"),
        ("--also b=x --ray-address auto", "", "--ray-address cannot be combined with --also"),
        ("", "also: {b: {model: x, tensor-parallel-size: 2}}", "--tensor-parallel-size cannot be combined"),
        ("", "also: {b: {model: x, api-key: k}}", "--api-key is for the whole server"),
        ("", "also: {b: {model: x, also: {c: y}}}", "--also is for the whole server"),
        ("", "also: {b: {model: x, block-size: 24}}", "b: --block-size"),
        ("", "also: {b: {model: x, max-model-length: 8}}", "under b. The nearest is max-model-len"),
        ("", "also: {b: {threads: 1}}", "b has no model"),
        ("", "also: {b: }", "b has no model"),
        ("", "also: {b: [x]}", "under b must hold"),
        ("", "also: {1.5: x}", "put it in quotes"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, line, config, words):
    with pytest.raises(PaleyError, match=words):
        read(f"m {line}", tmp_path, config)


def test_the_page_lists_what_is_inherited():
    page = (ROOT / "docs/deployment.md").read_text()
    (row,) = re.findall(r"^\| (.*) \| Every model that does not set its own \|$", page, re.MULTILINE)
    assert set(row.replace("`", "").replace("-", "_").split(", ")) == also.INHERITED
    assert flags.SERVE.options.keys() >= also.INHERITED | also.SERVERS_OWN
