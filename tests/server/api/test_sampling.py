"""The sampling fields and scores, against a real server and transformers."""

import math
import random
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from benchmarks.serving import serve
from tests import tiny
from tests.server.kit import CHAT, COMPLETIONS, CONTEXT, END, HI, SECOND_END, VOCAB_SIZE, WEATHER, ask, choice, refusal


@pytest.fixture(scope="module")
def oracle(folder):
    return tiny.oracle(folder)


def test_version_tells_what_runs(server):
    engine = server.http.get("/version").json()["engine"]
    assert (
        engine.items() >= {"dtype": "float32", "model_impl": "native", "tensor_parallel_size": 1, "replicas": 1}.items()
    )


def test_a_forced_stray_byte_is_replaced(server, reference):
    stray = reference.encode("é", add_special_tokens=False)[1]
    assert choice(server.http, COMPLETIONS, prompt="a", max_tokens=2, logit_bias={stray: 100})["text"] == "\ufffd" * 2


@pytest.mark.parametrize("end", [END, SECOND_END])
def test_either_end_token_ends_an_answer_unless_it_is_ignored(server, end):
    def outcome(**body):
        answer = choice(server.http, CHAT, messages=HI, logit_bias={end: 100}, return_token_ids=True, seed=0, **body)
        return len(answer["token_ids"]), answer["finish_reason"]

    assert outcome() == (1, "stop")
    assert outcome(min_tokens=5) == (6, "stop")
    assert outcome(ignore_eos=True, max_tokens=64) == (64, "length")
    assert outcome(ignore_eos=True, stop_token_ids=[end]) == (1, "stop")


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 3, "top_p": 0.9, "frequency_penalty": 0.5}])
def test_load_does_not_change_an_answer(server, sampling):
    def run(number):
        body = {"prompt": tiny.prompt(20 + number, number), "max_tokens": 24, "ignore_eos": True, "logprobs": 2}
        return server.complete(**body, **(sampling if number == 16 else {}))["choices"]

    alone = run(16)
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(run, range(32)))[16] == alone


def test_seeded_choices_differ_and_repeat_and_unseeded_ones_do_not(server):
    def texts(**body):
        return [c["text"] for c in server.complete(prompt="a", n=4, temperature=1, ignore_eos=True, **body)["choices"]]

    assert texts(seed=7) == texts(seed=7) != texts(seed=8)
    assert len(set(texts(seed=7))) == 4
    assert texts() != texts()


@pytest.mark.parametrize("cap", [0, 1])
def test_echo_scores_the_prompt_as_transformers_does(server, oracle, reference, cap):
    prompt = reference.encode("the rest", add_special_tokens=False)[:5]
    body = {"prompt": [prompt], "echo": True, "logprobs": 5, "top_k": 1, "max_tokens": cap, "return_token_ids": True}
    answer = choice(server.http, COMPLETIONS, **body)
    tokens, scores = prompt + answer["token_ids"], answer["logprobs"]
    assert {len(values) for values in scores.values()} == {5 + cap}
    assert (scores["token_logprobs"][0], scores["top_logprobs"][0], answer["finish_reason"]) == (None, None, "length")
    expected = tiny.logprobs(oracle, tokens)
    for position, token in enumerate(tokens[1:], 1):
        value, top = scores["token_logprobs"][position], scores["top_logprobs"][position]
        assert value == pytest.approx(expected[position - 1, token].item(), abs=1e-4)
        assert max(top.values()) == pytest.approx(expected[position - 1].max().item(), abs=1e-4)
        assert top[scores["tokens"][position]] >= value
        assert all(map(math.isfinite, top.values()))
    if cap:
        assert value == max(top.values())


def test_every_choice_has_the_scores_that_only_the_first_computed(server):
    body = {"prompt": [tiny.prompt(40, 7), tiny.prompt(3, 8)], "echo": True, "logprobs": 2, "max_tokens": 3}
    single = ask(server.http, COMPLETIONS, **body, temperature=0)["choices"]
    before = server.metric("vllm:prefix_cache_hits_total")
    several = ask(server.http, COMPLETIONS, **body, temperature=0, n=3)["choices"]
    assert several == [single[index // 3] | {"index": index} for index in range(6)]
    assert server.metric("vllm:prefix_cache_hits_total") - before == 2 * 2 * 32


@pytest.mark.parametrize("count", [0, 3])
def test_prompt_logprobs_have_vllms_shape_and_transformers_values(server, oracle, count):
    body = {"prompt_logprobs": count, "max_tokens": 1, "return_token_ids": True, "seed": 0, "n": 2}
    chat = ask(server.http, CHAT, messages=HI, **body)
    prompt = chat["prompt_token_ids"]
    completions = ask(server.http, COMPLETIONS, prompt=prompt, **body)["choices"]
    assert [answer["prompt_logprobs"] for answer in completions] == [chat["prompt_logprobs"]] * 2
    first, *others = chat["prompt_logprobs"]
    assert first is None
    for expected, token, scores in zip(tiny.logprobs(oracle, prompt)[:-1], prompt[1:], others, strict=True):
        order = expected.argsort(descending=True).tolist()
        assert list(map(int, scores)) == list(dict.fromkeys([token, *order[:count]]))
        for id, score in scores.items():
            rank = order.index(int(id)) + 1
            assert score["logprob"] == pytest.approx(expected[int(id)].item(), abs=1e-4)
            assert score["rank"] == (rank if rank <= max(count, 1) else None)


def test_a_bad_word_is_not_written_though_its_tokens_may_be(server, reference):
    x, y = reference.convert_tokens_to_ids(["x", "y"])
    body = {"prompt": "x", "allowed_token_ids": [x, y], "max_tokens": 200, "seed": 0, "temperature": 2}
    assert "xyx" in choice(server.http, COMPLETIONS, **body, logit_bias={x: 1, y: 1})["text"]
    text = choice(server.http, COMPLETIONS, **body, logit_bias={x: 1, y: 1}, bad_words=["xyx"])["text"]
    assert (len(text), set(text), "xyx" in text, "xyy" in text) == (200, {"x", "y"}, False, True)


def test_rules_that_leave_no_token_are_the_requests_fault(server, reference):
    for body in ({"bad_words": ["x"]}, {"allowed_token_ids": [reference.convert_tokens_to_ids("y")]}):
        assert (
            "No token is left" in refusal(server.http, COMPLETIONS, prompt="a", guided_choice=["x"], **body)["message"]
        )


def test_offsets_point_into_the_echoed_text_and_the_end_token_is_listed(server):
    answer = choice(server.http, COMPLETIONS, prompt="Hello é the", echo=True, logprobs=0, logit_bias={END: 100})
    assert answer["text"] == "Hello é the"
    assert answer["logprobs"]["tokens"] == ["<s>", "Hello", " ", "\ufffd", "\ufffd", " ", "th", "e", "<|endoftext|>"]
    assert answer["logprobs"]["text_offset"] == [0, 0, 5, 6, 6, 7, 8, 10, 11]


def test_a_cached_prompt_scores_the_same(server):
    prompt = tiny.prompt(50, seed=99)
    first, second = (server.complete(prompt=prompt, echo=True, logprobs=1, max_tokens=0)["choices"] for _ in range(2))
    assert first == second
    assert None not in first[0]["logprobs"]["token_logprobs"][1:]
    assert server.complete(prompt=prompt, n=2)["usage"]["prompt_tokens_details"] == {"cached_tokens": 48}


def test_scoring_full_contexts_never_holds_all_their_logits(tmp_path):
    vocabulary, context = 65536, 512
    folder = tiny.write(tmp_path / "model", vocab_size=vocabulary, hidden_size=32, max_position_embeddings=context)
    with serve(folder) as server:
        server.complete(prompt=[5, 6], echo=True, logprobs=1, max_tokens=0)
        engine, prompts = server.engine(), [tiny.prompt(context, seed) for seed in range(8)]
        before = peak = engine.memory_info().rss
        with ThreadPoolExecutor() as pool:
            scored = pool.submit(server.complete, prompt=prompts, echo=True, logprobs=1, max_tokens=0)
            while not wait([scored], 0.005).done:
                peak = max(peak, engine.memory_info().rss)
        assert [len(c["logprobs"]["token_logprobs"]) for c in scored.result()["choices"]] == [context] * 8
        assert peak - before < 8 * context * vocabulary * 4 / 4


@pytest.mark.parametrize(
    "sampling", [{"temperature": 1e-4}, {"top_p": 1e-4}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-300}]
)
def test_extreme_sampling_gives_the_greedy_token(server, oracle, sampling):
    prompt = tiny.prompt(9)
    answer = server.complete(prompt=prompt, max_tokens=1, return_token_ids=True, **sampling)["choices"][0]
    assert answer["token_ids"] == [tiny.logprobs(oracle, prompt)[-1].argmax().item()]


def test_requests_that_share_a_client_id_both_finish(server):
    def run(count):
        body = {"prompt": "a", "max_tokens": count, "ignore_eos": True, "request_id": "same"}
        return server.http.post(COMPLETIONS, json=body, headers={"x-request-id": "same"}).json()

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(run, (200, 201))
    assert (first["usage"]["completion_tokens"], second["usage"]["completion_tokens"]) == (200, 201)
    assert first["id"] != second["id"]


@pytest.mark.parametrize("cap", [CONTEXT, 10**30])
def test_a_cap_shrinks_to_the_room_left(server, cap):
    whole = ask(server.http, COMPLETIONS, prompt=tiny.prompt(CONTEXT - 5), max_tokens=cap, ignore_eos=True, seed=0)
    assert (whole["usage"]["completion_tokens"], whole["choices"][0]["finish_reason"]) == (5, "length")


def test_what_can_never_fit_the_pool_is_refused_or_cut(folder):
    with serve(folder, "--num-gpu-blocks-override", 8) as server:
        assert refusal(server.http, COMPLETIONS, prompt=tiny.prompt(8 * 16 + 1))["code"] == "context_length_exceeded"
        whole = server.complete(prompt=[tiny.prompt(100), tiny.prompt(3)], max_tokens=999, ignore_eos=True)
        assert [c["finish_reason"] for c in whole["choices"]] == ["length", "length"]
        assert whole["usage"]["total_tokens"] == 2 * 8 * 16
        server.wait_until_idle()


def test_any_mix_of_fields_is_answered_alike_streamed_and_whole(server, reference):
    tags = reference.convert_tokens_to_ids(["<think>", "</think>", "<tool_call>", "{", '"'])
    shared = {
        "n": [2],
        "min_tokens": [1, 3],
        "temperature": [0, 2],
        "top_k": [1, 5],
        "repetition_penalty": [1e-30, 1.3, 1e30],
        "logit_bias": [dict.fromkeys(tags, 5), {END: 100}],
        "stop": ["e", ["t", "\ufffd\ufffd"]],
        "stop_token_ids": [tags[3:]],
        "include_stop_str_in_output": [True],
        "ignore_eos": [True],
        "skip_special_tokens": [False],
        "truncate_prompt_tokens": [1, -1],
        "return_token_ids": [True],
        "prompt_logprobs": [0, 2],
        "structured_outputs": [{"json_object": True}, {"regex": "(é|th)*"}, {"choice": ["", "a"]}],
    }
    own = {
        COMPLETIONS: {"prompt": [["é", "b"], [[0], [VOCAB_SIZE - 1, 5]]], "echo": [True], "logprobs": [0, 3]},
        CHAT: {
            "tools": [[WEATHER]],
            "logprobs": [True],
            "thinking_token_budget": [0, 2],
            "chat_template_kwargs": [{"opens": True}],
            "continue_final_message": [True],
        },
    }
    draw = random.Random(0)
    for seed, path in enumerate([COMPLETIONS, CHAT] * 75):
        fields = {name: draw.choice(values) for name, values in (shared | own[path]).items() if draw.random() < 0.4}
        if "tools" in fields:
            fields["tool_choice"] = draw.choice(["auto", "required"])
        ask(
            server.http,
            path,
            **{"prompt": "Hi", "messages": HI, "seed": seed, "max_tokens": draw.choice([3, 40])} | fields,
        )
