import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from paley import LLM, InvalidRequest, SamplingParams
from tests.engine.driving import FIXTURES
from tests.tiny import oracle

MODEL = FIXTURES / "bf16"
PROMPT = "The game began development in"
GREEDY = SamplingParams(temperature=0, max_tokens=20)


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, dtype="float32") as started:
        yield started


def test_greedy_text_is_that_of_transformers(llm):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.encode(PROMPT)
    expected = oracle(MODEL).generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0, len(prompt) :]
    for prompts in (
        PROMPT,
        prompt,
        [prompt],
        [PROMPT],
        np.array(prompt),
        {"prompt": PROMPT},
        [{"prompt_token_ids": prompt}],
    ):
        (generation,) = llm.generate(prompts, GREEDY)
        assert generation.prompt_token_ids == prompt
        assert generation.outputs[0].token_ids == expected.tolist()
        assert generation.outputs[0].text == tokenizer.decode(expected)


def test_a_chat_goes_through_the_template(llm, capsys):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a river."}]
    prompt = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    expected = llm.generate(prompt, sampling_params=GREEDY)
    assert llm.chat(chat, GREEDY) == expected and not capsys.readouterr().err
    in_parts = [chat[0], {"role": "user", "content": [{"type": "text", "text": "Name a river."}]}]
    assert llm.chat([chat, in_parts], sampling_params=GREEDY, use_tqdm=True) == expected * 2
    assert "2/2" in capsys.readouterr().err


def test_what_a_prompt_or_chat_cannot_hold_is_refused_by_name(llm):
    for call, message in [
        (lambda: llm.generate({"prompt": PROMPT, "multi_modal_data": {}}), "'multi_modal_data'"),
        (lambda: llm.chat([{"role": "user", "content": [{"type": "image_url"}]}]), "'image_url'"),
        (lambda: llm.chat([{"role": "user", "content": "Hi"}], tools=[{"name": "f"}]), "no place for tools"),
        (lambda: llm.chat(["Hi"]), "list of messages"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            call()


def test_each_prompt_may_have_its_own_params(llm):
    whole = llm.generate(PROMPT, GREEDY)[0].outputs[0].text
    stop = whole[8:11]
    each = [SamplingParams(temperature=0, stop=stop, logprobs=1, prompt_logprobs=0), SamplingParams(n=3, seed=1)]
    stopped, several = llm.generate([PROMPT, PROMPT], each)
    (completion,) = stopped.outputs
    assert (completion.text, completion.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert len(completion.logprobs) == len(completion.token_ids)
    assert [entry is None for entry in stopped.prompt_logprobs] == [
        i == 0 for i in range(len(stopped.prompt_token_ids))
    ]
    assert len({completion.text for completion in several.outputs}) == 3


def test_a_bad_prompt_is_refused_before_any_runs(llm):
    with pytest.raises(InvalidRequest, match="empty"):
        llm.generate([PROMPT, ""])
    assert llm.generate(PROMPT, GREEDY)[0].outputs[0].finish_reason == "length"


def test_numpy_integers_count_as_integers(llm):
    plain, numpy = (SamplingParams(seed=kind(3), logit_bias={kind(5): 2}) for kind in (int, np.int64))
    assert llm.generate(PROMPT, plain) == llm.generate(PROMPT, numpy)


@pytest.mark.parametrize(
    "wrong", [{"seed": 1.5}, {"logprobs": 1.5}, {"logit_bias": {"5": 1}}, {"stop": [5]}, {"stop_token_ids": range(257)}]
)
def test_params_of_the_wrong_kind_are_refused_by_name(wrong):
    with pytest.raises(InvalidRequest) as refusal:
        SamplingParams(**wrong)
    assert [refusal.value.param] == list(wrong)


def test_an_interrupted_step_leaves_no_unwritten_page_in_the_cache(llm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    prompt = list(range(300, 370))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("paley.execution.runner.Runner.launch", interrupt)
        llm.generate(prompt, GREEDY)
    with LLM(MODEL, dtype="float32") as fresh:
        params = SamplingParams(temperature=0, logprobs=0)
        assert llm.generate(prompt, params) == fresh.generate(prompt, params)


def test_the_callers_default_dtype_changes_nothing(llm):
    torch.set_default_dtype(torch.float64)
    try:
        with LLM(MODEL, dtype="float32") as other:
            assert other.generate(PROMPT, GREEDY) == llm.generate(PROMPT, GREEDY)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_program_needs_no_web_stack_keeps_its_threads_and_exits_cleanly():
    program = f"""
import sys
sys.modules.update(fastapi=None, pydantic=None, triton=None, ray=None)
import paley
assert "torch" not in sys.modules
import torch
torch.set_num_threads(3)
llm = paley.LLM({str(MODEL)!r}, threads=2)
print(len(llm.generate("The", paley.SamplingParams(ignore_eos=True))[0].outputs[0].token_ids), torch.get_num_threads())
"""
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "16 3\n"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_forked_child_can_use_its_parents_llm_or_make_its_own():
    program = f"""
import os, signal, torch
from paley import LLM, SamplingParams
def answer(llm):
    print(llm.generate("The " * 200, SamplingParams(temperature=0))[0].outputs[0].token_ids, flush=True)
llm = LLM({str(MODEL)!r}, threads=2, kernels="reference")
answer(llm)
if not os.fork():
    signal.alarm(120)
    answer(llm)
    answer(LLM({str(MODEL)!r}, threads=2, dtype="float32"))
    os._exit(0)
os.wait()
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    parents, *childs = printed.splitlines()
    assert childs == [parents, parents]
