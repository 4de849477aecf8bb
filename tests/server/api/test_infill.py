"""Filling in the middle, by `suffix` and by /infill."""

from contextlib import contextmanager

import pytest
from pydantic import TypeAdapter
from transformers import AutoTokenizer

from paley.text.tokenizer import Tokenizer
from paley_server.protocol.replies import Infill
from tests.server import kit
from tests.server.kit import COMPLETIONS, CONTEXT, choice, events, refusal

PRE, SUF, MID, SEP = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"
CODE = {"input_prefix": "def f", "input_suffix": "\nf()"}


@contextmanager
def stage_with(folder, *tokens):
    reference = AutoTokenizer.from_pretrained(folder)
    reference.add_tokens(list(tokens))  # not special, as Qwen has them
    with kit.staged(Tokenizer(reference, {}, {})) as stage:
        yield stage.set()


@pytest.fixture(scope="module")
def _coder(folder):
    with stage_with(folder, PRE, SUF, MID, SEP) as stage:
        yield stage


@pytest.fixture
def coder(_coder):
    return _coder.set()


def infill(stage, **body):
    whole = stage.http.post("/infill", json=body).raise_for_status().json()
    TypeAdapter(Infill).validate_python(whole, strict=True)
    *pieces, last = events(stage.http.post("/infill", json=body | {"stream": True}))
    assert not any(piece["stop"] for piece in pieces)
    assert last | {"content": "".join(piece["content"] for piece in [*pieces, last]), "tokens": []} == whole
    return whole


def test_suffix_builds_the_prompt_and_a_new_file_ends_the_answer(coder):
    coder.say("(): pass", end=coder.tokenizer.added_tokens[SEP])
    answer = choice(coder.http, COMPLETIONS, prompt="def f", suffix="\nf()")
    assert coder.prompt() == f"<s>{PRE}def f{SUF}\nf(){MID}"
    assert (answer["text"], answer["finish_reason"]) == ("(): pass", "stop")
    assert refusal(coder.http, COMPLETIONS, prompt="a", suffix="b", echo=True)["param"] == "echo"


@pytest.mark.parametrize(
    "markers",
    [
        ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
        ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),
        ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ],
)
def test_other_families_have_their_own_tokens(folder, markers):
    with stage_with(folder, *markers) as stage:
        infill(stage, **CODE, input_extra=[{"filename": "a.py", "text": "A = 1"}])
        assert stage.prompt() == "<s>A = 1\n{}def f{}\nf(){}".format(*markers)


def test_infill_puts_other_files_first_and_says_how_it_ended(coder):
    coder.say("x):\n  pass")
    files = [{"filename": "a.py", "text": "A = 1\n"}, {"filename": "b.py", "text": "B = 2"}]
    answer = infill(coder, **CODE, prompt="(", input_extra=files, stop=["\n"])
    assert coder.prompt() == f"<s>{SEP}a.py\nA = 1\n{SEP}b.py\nB = 2\n{SEP}{PRE}def f({SUF}\nf(){MID}"
    assert (answer["content"], answer["stop_type"], answer["stopping_word"]) == ("x):", "word", "\n")
    assert (answer["tokens_evaluated"], answer["truncated"]) == (len(coder.engine.requests[-1].prompt), False)
    assert [infill(coder, **CODE, n_predict=cap)["stop_type"] for cap in (1, -1)] == ["limit", "eos"]


def test_code_that_spells_a_control_token_is_only_code(coder):
    code = f'markers = "{MID}", "<|im_end|>"'
    infill(coder, input_prefix=code, input_suffix=code)
    assert coder.prompt() == f"<s>{PRE}{code}{SUF}{code}{MID}"
    ids = coder.tokenizer.added_tokens
    assert [coder.engine.requests[-1].prompt.count(ids[text]) for text in (MID, "<|im_end|>")] == [1, 0]


def test_what_is_farthest_from_the_gap_is_cut_to_fit(coder):
    long = "z" * CONTEXT
    answer = infill(coder, input_prefix=long + "1", input_suffix="2" + long, input_extra=[{"text": "a"}], n_predict=44)
    assert coder.prompt() == f"<s>{PRE}{'z' * 1499}1{SUF}2{'z' * 499}{MID}"
    assert answer["truncated"]
    infill(coder, input_prefix="1", input_suffix=long, n_predict=44)
    assert coder.prompt() == f"<s>{PRE}1{SUF}{'z' * 1999}{MID}"
    infill(coder, input_extra=[{"text": long}, {"filename": "near", "text": "a"}])
    assert coder.prompt() == f"<s>{SEP}near\na\n{SEP}{PRE}{SUF}{MID}"


def test_a_model_without_the_tokens_is_refused(stage):
    assert "fills in the middle" in refusal(stage.http, "/infill", **CODE)["message"]
