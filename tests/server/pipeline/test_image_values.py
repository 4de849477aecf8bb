"""From a chat with images to log-probabilities, against transformers' processor and model."""

from dataclasses import replace

import pytest
import torch

from paley.errors import LoadError
from paley.options import EngineOptions
from paley.text.tokenizer import Tokenizer
from paley.tools.quantize import quantize
from paley_server.options.settings import ApiSettings
from paley_server.pipeline.service import Service
from paley_server.protocol.bodies import validate
from paley_server.protocol.openai import ChatRequest
from tests import sighted, tiny
from tests.engine.driving import answers, engine
from tests.server.kit import ScriptedEngine

CAT, DOG, TALL = sighted.picture(0), sighted.picture(1), sighted.picture(2, 24, 60)
OPENING = "Here is something that I saw today: "
ONE = [OPENING, CAT, "What is it?"]
OTHER_IMAGE = [OPENING, DOG, "What is it?"]
OTHER_QUESTION = [OPENING, CAT, "Which colours does it have, and why?"]
SEVERAL = [TALL, "and", DOG, CAT, "Compare them."]
NONE = [OPENING + "nothing at all."]
NO_IMAGE_TOKENS = {str(token): -100 for token in range(sighted.FIRST, sighted.TEXT["vocab_size"])}
SAMPLING = {"max_tokens": 5, "temperature": 0, "logprobs": True, "top_logprobs": 8, "ignore_eos": True}
EXACT = {"dtype": "float32", "kernels": "reference"}
QUICK = ("idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "mistral3")


class Subject:
    def __init__(self, folder, name):
        self.folder = folder
        self.processor = sighted.write(folder, name)
        self.oracle = tiny.oracle(folder)
        self.tokenizer = Tokenizer.load(EngineOptions(folder))
        self.fewest_rows = {"gemma3": 40, "gemma4-both-ways": 72}.get(name, 23)

    def requests(self, running, chats, **fields):
        client = ScriptedEngine()
        client.info = running.info
        service = Service(client, self.tokenizer, ApiSettings(served_model_name=["model"]))
        fields = SAMPLING | {"logit_bias": NO_IMAGE_TOKENS} | fields
        jobs = [service.chat(validate(ChatRequest, {"messages": sighted.messages(chat), **fields})) for chat in chats]
        return [replace(job.common, id=id, prompt=job.prompts[0]) for id, job in enumerate(jobs)]

    def check(self, running, *chats, limit=3e-4, **fields):
        requests = self.requests(running, chats, **fields)
        found = answers(running, requests)
        for chat, request, answer in zip(chats, requests, found, strict=True):
            inputs = sighted.inputs(self.processor, chat)
            assert request.prompt == inputs["input_ids"][0].tolist()
            assert answer.finish_reason == "length", answer.error
            expected = sighted.logprobs(self.oracle, inputs, answer.tokens)
            for row, (_, top) in zip(expected, answer.logprobs, strict=True):
                tokens, values = zip(*top, strict=True)
                torch.testing.assert_close(torch.tensor(values), row[list(tokens)], atol=limit, rtol=0)
        return found


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    made = {}
    return lambda name: made.get(name) or made.setdefault(name, Subject(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("kernels", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in sighted.FAMILIES]
)
def test_chunked_batched_and_cached(subjects, name, kernels):
    subject = subjects(name)
    with engine(subject.folder, dtype="float32", kernels=kernels, max_num_batched_tokens=subject.fewest_rows) as run:
        first, *_ = subject.check(run, ONE, NONE, SEVERAL)
        again, other_question, other_image = subject.check(run, ONE, OTHER_QUESTION, OTHER_IMAGE)
        (image,) = subject.requests(run, [ONE])[0].images
    assert again.cached_tokens > image.start and other_question.cached_tokens > image.start
    assert other_image.cached_tokens <= image.start
    assert abs(other_image.logprobs[0].value - first.logprobs[0].value) > 0.003  # so the oracle can tell them apart


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_the_same_bits_under_any_load_and_for_text(subjects, name):
    subject, chats = subjects(name), [ONE, SEVERAL, NONE, OTHER_IMAGE, ONE]
    with engine(subject.folder, enable_prefix_caching=False) as run:
        requests = subject.requests(run, chats, max_tokens=40)
        alone = [answers(run, [request])[0] for request in requests]
    crowded = {"max_num_batched_tokens": 41, "num_gpu_blocks_override": 18, "speculative_config": None}
    with engine(subject.folder, **crowded) as run:
        assert answers(run, requests) == alone
        assert run.stats().total_preemptions
    with engine(subject.folder, language_model_only=True) as run:
        assert answers(run, [requests[2]]) == [alone[2]]


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_on_triton(subjects, name):
    pytest.importorskip("triton")
    with engine(subjects(name).folder, overlap=True, dtype="float32", kernels="triton") as run:
        subjects(name).check(run, [CAT, "What?"], max_tokens=2)


@pytest.mark.slow
def test_a_quantized_and_rotated_decoder_keeps_its_tower(subjects, tmp_path):
    subject = subjects("qwen3_vl")
    quantize(EngineOptions(subject.folder), tmp_path / "out", "w8a16", hadamard=True)
    with engine(tmp_path / "out", **EXACT) as run:
        subject.check(run, ONE, limit=0.15)


def test_the_tower_runs_once_for_an_image_and_salt(subjects, monkeypatch):
    subject = subjects("idefics3")
    with engine(subject.folder, **EXACT) as run:
        tower, seen = run.runner.model.images.tower, []
        embed = tower.embed
        monkeypatch.setattr(tower, "embed", lambda image: seen.append(image) or embed(image))
        answers(run, subject.requests(run, [ONE, ["Another opening", CAT]]))
        answers(run, subject.requests(run, [OTHER_QUESTION]))
        assert len(seen) == 1
        (salted,) = answers(run, subject.requests(run, [ONE], cache_salt="another client"))
        assert (len(seen), salted.cached_tokens) == (2, 0)


def test_an_image_that_fails_ends_only_its_request(subjects):
    subject = subjects("idefics3")
    with engine(subject.folder, **EXACT) as run:
        good, bad = subject.requests(run, [ONE, OTHER_IMAGE])
        bad = replace(bad, images=[replace(bad.images[0], data=b"not an image")])
        good, bad = answers(run, [good, bad])
    assert (good.finish_reason, bad.finish_reason) == ("length", "error")
    assert "the vision tower failed" in bad.error


def test_processor_settings_are_laid_over_the_checkpoints(subjects):
    subject = subjects("qwen3_vl")
    with engine(subject.folder, mm_processor_kwargs={"size": {"longest_edge": 512}}, **EXACT) as run:
        (request,) = subject.requests(run, [ONE])
        assert (request.images[0].grid, answers(run, [request])[0].finish_reason) == ((2, 3), "length")
    with pytest.raises(LoadError, match="--mm-processor-kwargs cannot set fps"):
        engine(subject.folder, mm_processor_kwargs={"fps": 2}, **EXACT)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"language_model_only": True}, "--language-model-only is set"),
        ({"max_num_batched_tokens": 35}, "an image needs a --max-num-batched-tokens of 36 or more"),
        ({"model_impl": "transformers"}, "images need a native model, without --tensor-parallel-size"),
    ],
)
def test_options_that_leave_only_text(subjects, options, reason):
    with engine(subjects("gemma3").folder, **options, **EXACT) as run:
        assert run.info.images == reason


def test_another_family_refuses_images_by_name(tmp_path):
    with engine(tiny.write_family(tmp_path, "qwen2_vl"), **EXACT) as run:
        assert run.info.images == "images are not implemented for qwen2_vl"
