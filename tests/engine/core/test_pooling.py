"""Embeddings and scores against transformers, and the steps that make them."""

import json
import random
import shutil
from array import array

import pytest
import torch
from transformers import AutoTokenizer

from paley import LLM, InvalidRequest, LoadError, PaleyError
from paley.core.opening import open_engine
from paley.messages import Request
from paley.options import EngineOptions
from paley.text.pooling import NO_ANSWER, Pooler, PoolingParams
from paley.text.tokenizer import Tokenizer
from tests import tiny, tiny_pooling
from tests.commands import run
from tests.tiny_pooling import LIMIT, TEXTS, assert_close, hidden_states, mean_vectors, save, unit

EXACT = {"dtype": "float32", "kernels": "reference"}
MODEL_FILE = "config_sentence_transformers.json"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_pooling.write(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return tiny_pooling.write(tmp_path_factory.mktemp("reranker"), scores=True)


@pytest.fixture
def copy(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "copy")


def vectors(llm, texts=TEXTS, **settings):
    return torch.tensor([result.outputs.embedding for result in llm.embed(texts, **settings)])


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta"])
def test_encoders(model_type, tmp_path):
    folder = tiny_pooling.write(tmp_path / "embed", model_type)
    assert_close(vectors(LLM(folder, **EXACT)), mean_vectors(folder, TEXTS))
    folder = tiny_pooling.write(tmp_path / "score", model_type, scores=True)
    llm = LLM(folder, **EXACT)
    documents = TEXTS[1:]
    expected = tiny_pooling.logits(folder, ["Why?"] * len(documents), documents)
    assert_close(llm.score("Why?", documents), expected.sigmoid())
    assert_close(llm.score(["Why?"] * len(documents), documents, use_activation=False), expected)


def test_the_cpu_kernels_give_the_same_bits_in_any_company(bert):
    with LLM(bert, dtype="float32", max_num_batched_tokens=48) as llm:
        together = vectors(llm)
        assert_close(together, mean_vectors(bert, TEXTS))
        assert torch.equal(together, torch.cat([vectors(llm, text) for text in TEXTS]))
        assert torch.equal(together.flip(0), vectors(llm, TEXTS[::-1]))


@pytest.mark.slow
@pytest.mark.triton
def test_the_triton_kernels(reranker):
    pytest.importorskip("triton")
    documents = ["a", "Rain at sea"]
    llm = LLM(reranker, dtype="float32", kernels="triton", max_model_len=24, max_num_batched_tokens=32)
    assert_close(llm.score("Why?", documents), tiny_pooling.logits(reranker, ["Why?"] * 2, documents).sigmoid(), 1e-4)


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen3", {}), ("mistral", tiny.WINDOW), ("lfm2", tiny.FAMILIES["lfm2"])]
)
def test_decoders_pool_across_chunks(family, settings, tmp_path):
    modes = {"pooling_mode": ["lasttoken", "mean"]}
    folder = tiny_pooling.write(tmp_path, family, pooling=modes, **settings)
    expected = unit(torch.stack([torch.cat([rows[-1], rows.mean(dim=0)]) for rows in hidden_states(folder, TEXTS)]))
    assert_close(vectors(LLM(folder, **EXACT, max_num_batched_tokens=17, num_gpu_blocks_override=7)), expected)


def test_an_input_that_is_preempted_starts_afresh(tmp_path):
    folder = tiny_pooling.write(tmp_path, "qwen3", normalize=False)
    engine = open_engine(EngineOptions(folder, **EXACT, max_num_batched_tokens=32, max_num_seqs=1))
    ids = AutoTokenizer.from_pretrained(folder).encode(TEXTS[4])
    engine.submit(Request(0, ids, NO_ANSWER))
    outputs = engine.step()
    engine.submit(Request(1, [5], NO_ANSWER, priority=-1))
    while engine.busy:
        outputs += engine.step()
    assert [output.id for output in outputs] == [1, 0] and engine.stats().total_preemptions == 1
    assert_close(list(array("f", outputs[1].pooled)), hidden_states(folder, [TEXTS[4]])[0].mean(dim=0))


def test_every_pooling_mode(copy):
    switches = "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
    save(copy / "1_Pooling/config.json", {f"pooling_mode_{name}": True for name in reversed(switches.split())})
    tiny_pooling.write_modules(copy, "Transformer", "Pooling")
    (rows,) = hidden_states(copy, ["ab"])
    weighted = torch.tensor([0.1, 0.2, 0.3, 0.4]) @ rows
    expected = torch.cat([rows[0], rows.max(dim=0).values, rows.sum(dim=0) / 4, rows.sum(dim=0) / 2, weighted, rows[3]])
    llm = LLM(copy, **EXACT)
    assert_close(vectors(llm, "ab")[0], expected)
    assert_close(vectors(llm, "ab", use_activation=True, dimensions=70)[0], unit(expected[:70]))


def test_prompts_case_similarity_and_length_come_from_the_files(copy):
    prompts = {"query": "Q: ", "document": "d: ", "other": "x "}
    settings = {
        "prompts": prompts,
        "default_prompt_name": "other",
        "similarity_fn_name": "manhattan",
        "truncate_dim": 9,
    }
    save(copy / MODEL_FILE, settings)
    (copy / "sentence_bert_config.json").write_bytes(b'\xef\xbb\xbf{"do_lower_case": true}\r\n')
    llm = LLM(copy, **EXACT)
    plain, query, document = mean_vectors(copy, ["x rain", "q: rain", "d: sea"])[:, :9]
    assert_close(vectors(llm, "RAIN")[0], plain)
    assert_close(vectors(llm, "Rain", prompt_name="query")[0], query)
    assert_close(llm.score("Rain", "Sea")[0], -(query - document).abs().sum())
    with pytest.raises(InvalidRequest, match="query, document, other"):
        llm.embed("a", prompt_name="passage")
    with pytest.raises(InvalidRequest, match="length is 120 tokens"):  # the tokenizer's
        llm.embed("a" * 117)


def test_flags_stand_in_for_the_files(copy):
    (copy / "modules.json").unlink()
    with pytest.raises(LoadError, match="--pooler-config"):
        LLM(copy, **EXACT)
    llm = LLM(copy, **EXACT, pooler_config={"pooling_type": "CLS"}, max_model_len=130)
    assert_close(vectors(llm, "a" * 128)[0], unit(hidden_states(copy, ["a" * 128])[0][0]))


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("modules.json", {}, "JSON array"),
        ("modules.json", [{"type": "custom_st.Transformer", "path": ""}], "custom_st.Transformer"),
        ("modules.json", [{"type": "sentence_transformers.models.Transformer", "path": "../x"}], "folder's name"),
        ("modules.json", [{"type": "sentence_transformers.models.Transformer", "path": "0_BERT"}], "0_BERT"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode to 'median'"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("1_Pooling/config.json", {"temperature": 2}, "temperature"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        (MODEL_FILE, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (MODEL_FILE, {"similarity_fn_name": "maxsim"}, "maxsim"),
        (MODEL_FILE, {"default_prompt_name": "absent"}, "default_prompt_name"),
    ],
)
def test_what_the_files_say_and_paley_cannot_do_is_named(copy, file, content, named):
    save(copy / MODEL_FILE, {"prompts": {"query": "q: "}})
    save(copy / file, content)
    with pytest.raises(LoadError, match=named):
        open_engine(EngineOptions(copy, **EXACT))


def test_other_models_and_options_are_refused(copy, reranker):
    def refused(folder, named, **options):
        with pytest.raises(LoadError, match=named):
            open_engine(EngineOptions(folder, **EXACT, **options))

    refused(copy, "position_embedding_type", hf_overrides={"position_embedding_type": "relative_key"})
    refused(copy, "mpnet is not a native", hf_overrides={"model_type": "mpnet"})
    refused(copy, "130 positions", max_model_len=131)
    refused(copy, "--tensor-parallel-size", tensor_parallel_size=2)
    refused(copy, "--speculative-config", speculative_config="ngram")
    refused(copy, "--kv-cache-dtype", kv_cache_dtype="fp8")
    refused(copy, "--model-impl", model_impl="transformers")
    refused(copy, "enable_chunked_processing", pooler_config={"enable_chunked_processing": True})
    refused(reranker, "3 labels", hf_overrides={"id2label": {"0": "a", "1": "b", "2": "c"}})
    refused(reranker, "Tanh", hf_overrides={"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}})
    tiny_pooling.write_modules(copy, "Transformer", "Pooling", "Dense", "Normalize")
    refused(copy, "Dense")


def test_each_kind_refuses_the_others_calls(bert, reranker, llama):
    with pytest.raises(InvalidRequest, match="This model makes embeddings"):
        LLM(bert, **EXACT).generate("a")
    with pytest.raises(InvalidRequest, match="This model scores pairs"):
        LLM(reranker, **EXACT).embed("a")
    with pytest.raises(InvalidRequest, match="This model generates text"):
        LLM(llama, **EXACT).score("a", "b")


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_is_the_tokenizers_own(reranker, side):
    options = EngineOptions(reranker, **EXACT)
    pooler = Pooler(open_engine(options).info, Tokenizer.load(options))
    reference = AutoTokenizer.from_pretrained(reranker, truncation_side=side)
    rng = random.Random(0)
    for _ in range(300):
        keep = rng.randint(5, 20)
        query, document = ("".join(rng.choices("abcdef", k=rng.randint(1, 24))) for _ in range(2))
        params = PoolingParams(truncate_prompt_tokens=keep, truncation_side=side)
        (request,) = pooler.score([query], [document], params).requests
        expected = reference(query, document, truncation=True, max_length=keep)
        assert (request.prompt, request.token_types) == (expected.input_ids, expected.token_type_ids)


def test_a_long_input_is_refused_unless_it_may_be_cut(bert):
    llm = LLM(bert, **EXACT)
    text = "abc" * 33
    with pytest.raises(InvalidRequest, match=f"{LIMIT} tokens, and an input has 101") as refusal:
        llm.embed(["a", text])
    assert refusal.value.code == "context_length_exceeded"
    ids = AutoTokenizer.from_pretrained(bert).encode(text)
    expected = mean_vectors(bert, [text] * 2, truncation=True, max_length=LIMIT)
    assert_close(vectors(llm, [text, ids], truncate_prompt_tokens=-1), expected)


def test_calls_share_steps_with_no_padding(bert):
    engine = open_engine(EngineOptions(bert, **EXACT, max_num_batched_tokens=40))
    lengths = [7] * 8 + [3, 60, 5]
    for id, length in enumerate(lengths):
        engine.submit(Request(id, [5] * length, NO_ANSWER, group=1 if id < 8 else id))
    engine.abort(10)
    steps = []
    while engine.busy:
        ended = [output.id for output in engine.step() if output.pooled]
        assert engine.stats().step_tokens == sum(lengths[id] for id in ended)
        steps.append(ended)
    assert steps[0] == [0, 8] and [9] in steps  # a small call does not wait for the whole of a large one
    assert sorted(id for step in steps for id in step) == list(range(10))
    assert engine.stats().used_pages == 0


def test_an_encoder_is_quantized_like_any_model(bert, tmp_path):
    assert run("quantize", bert, tmp_path / "int8", "--scheme", "w8a16", "--hadamard").exit_code == 0
    with pytest.raises(PaleyError, match="only a --scheme"):
        run("quantize", bert, tmp_path / "sized", "--bits", "6")
    report = json.loads(run("inspect", tmp_path / "int8", "--json", "--kernels", "reference").stdout)
    assert report["servable"] and report["max_model_len"] == LIMIT
    expected = mean_vectors(bert, TEXTS)
    for llm in (LLM(tmp_path / "int8", **EXACT), LLM(bert, **EXACT, quantization="hqq8")):
        assert 1e-5 < (vectors(llm) - expected).abs().max() < 0.01
