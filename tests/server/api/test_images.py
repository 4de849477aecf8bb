"""Images in each dialect, from a request's body to what the engine is given; and SmolVLM through a real server."""

import base64
import json
from dataclasses import replace

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoProcessor

from benchmarks.serving import NAME, serve
from paley.checkpoint import Checkpoint
from paley.messages import ImageFormat
from paley.options import EngineOptions
from paley.text.tokenizer import Tokenizer
from paley_server.http.app import create_app
from paley_server.options.settings import ApiSettings
from paley_server.pipeline.service import Service
from paley_server.protocol.openai import Conversation
from tests import sighted, tiny
from tests.server import kit
from tests.server.kit import CHAT

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FILE = sighted.file_of(sighted.picture(0, 16, 8))
URL = sighted.data_url(FILE)
SHOWN = "<|vision_start|><|image_pad|><|image_pad|><|vision_end|>"
TEXT = {"type": "text", "text": "What?"}
CHAT_IMAGE = {"type": "image_url", "image_url": {"url": URL, "detail": "low"}}
INPUT_IMAGE = {"type": "input_image", "image_url": URL, "detail": "auto"}
BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILE).decode()},
}


def user(*parts):
    return {"role": "user", "content": list(parts)}


FROM_USERS = {
    CHAT: {"messages": [user(CHAT_IMAGE, TEXT)]},
    "/v1/responses": {"input": [user(INPUT_IMAGE, {"type": "input_text", "text": "What?"})]},
    "/v1/messages": {"messages": [user(BLOCK, TEXT)], "max_tokens": 5},
}
FROM_TOOLS = {
    CHAT: {
        "messages": [
            user(TEXT),
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "content": [CHAT_IMAGE]},
        ]
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": "What?"},
            {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": [INPUT_IMAGE]},
        ]
    },
    "/v1/messages": {
        "max_tokens": 5,
        "messages": [
            user(TEXT),
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
            user({"type": "tool_result", "tool_use_id": "1", "content": [BLOCK]}),
        ],
    },
}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    sighted.write(folder, "qwen3_vl")
    config, settings = (json.loads((folder / f"{name}.json").read_text()) for name in ("config", "preprocessor_config"))
    with kit.staged(Tokenizer.load(EngineOptions(folder))) as stage:
        stage.set()
        stage.engine.info = replace(stage.engine.info, images=ImageFormat(config, settings, 0))
        stage.app = create_app(Service(stage.engine, stage.tokenizer, ApiSettings(served_model_name=[NAME])))
        yield stage


def sent(stage, path, body):
    reply = stage.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return stage.engine.requests[-1]


@pytest.mark.parametrize("path", FROM_USERS)
def test_a_users_image(seeing, path):
    request = sent(seeing, path, FROM_USERS[path])
    assert seeing.prompt() == f"<|im_start|>user\n{SHOWN}What?<|im_end|>\n<|im_start|>assistant\n"
    (image,) = request.images
    assert (image.data, image.grid) == (FILE, (1, 2))
    assert list(image.positions) == [at for at, token in enumerate(request.prompt) if token == sighted.FIRST]


@pytest.mark.parametrize("path", FROM_TOOLS)
def test_a_tools_image(seeing, path):
    (image,) = sent(seeing, path, FROM_TOOLS[path]).images
    assert image.data == FILE and SHOWN in seeing.prompt().rpartition("<|im_start|>user")[2]


def test_images_of_tools_and_users_keep_their_order(seeing):
    files = [sighted.file_of(sighted.picture(seed)) for seed in (1, 2)]
    before, after = (user({"type": "image_url", "image_url": sighted.data_url(file)}) for file in files)
    request = sent(seeing, CHAT, {"messages": [before, *FROM_TOOLS[CHAT]["messages"][1:], after]})
    assert [image.data for image in request.images] == [files[0], FILE, files[1]]


def test_counts_include_the_images_tokens(seeing):
    prompt = sent(seeing, CHAT, FROM_USERS[CHAT]).prompt
    assert seeing.http.post("/tokenize", json=FROM_USERS[CHAT]).json()["tokens"] == prompt
    counted = seeing.http.post("/v1/messages/count_tokens", json=FROM_USERS["/v1/messages"])
    assert counted.json() == {"input_tokens": len(prompt)}


def test_truncation_drops_an_old_message_with_its_image(seeing):
    old = user({"type": "input_image", "image_url": sighted.data_url(sighted.file_of(sighted.picture(1)))})
    long = {"role": "assistant", "content": "z" * kit.CONTEXT}
    body = {"input": [old, long, *FROM_USERS["/v1/responses"]["input"]], "truncation": "auto"}
    assert [image.data for image in sent(seeing, "/v1/responses", body).images] == [FILE]


def blank(side):
    return {"type": "image_url", "image_url": sighted.data_url(sighted.file_of(Image.new("1", (side, side))))}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: {"messages": [user(CHAT_IMAGE, {"type": "text", "text": "<|image_pad|>"})]}, "spells an image token"),
        (lambda: {"messages": [{"role": "system", "content": [CHAT_IMAGE]}]}, "only the user's and tools'"),
        (lambda: {"messages": [user(*[CHAT_IMAGE] * 129)]}, "the limit is 128"),
        (lambda: {"messages": [user(blank(8193))]}, "at most 67108864 pixels"),
        (lambda: {"messages": [user(*[blank(8192)] * 5)]}, "the limit is 268435456"),
        (lambda: {"messages": [user(*[blank(64)] * 40)]}, "the images take 2112 or more"),
        (lambda: {"messages": [user({"type": "image_url", "image_url": "data:;base64,aGk="})]}, "not a file of"),
        (lambda: {"messages": [user({"type": "video_url"})]}, "'video_url' is not supported"),
        (lambda: FROM_USERS[CHAT] | {"truncate_prompt_tokens": 5}, "could cut through an image"),
        (lambda: FROM_USERS[CHAT] | {"mm_processor_kwargs": {"max_pixels": 5}}, "mm_processor_kwargs is not supported"),
    ],
)
def test_refusals(seeing, body, message):
    assert message in kit.refusal(seeing.http, CHAT, **body())["message"]


def test_a_remote_image_is_refused_by_default(seeing):
    part = {"type": "image_url", "image_url": f"{seeing.url}/health"}
    assert "--allowed-media-domains" in kit.refusal(seeing.http, CHAT, messages=[user(part)])["message"]


@pytest.mark.parametrize("path", FROM_USERS)
def test_a_model_of_text_says_why_it_refuses(stage, path):
    reply = stage.http.post(path, json=FROM_USERS[path])
    assert reply.status_code == 400 and "since this model reads only text" in reply.json()["error"]["message"]


def circle(colour):
    image = Image.new("RGB", (400, 200), "white")
    ImageDraw.Draw(image).ellipse((120, 20, 280, 180), colour)
    return image


@pytest.mark.slow
def test_smolvlm_names_colours_with_transformers_probabilities():
    size = {"longest_edge": 512}  # one tile, since each takes seconds
    red, blue = ([circle(colour), "What color is the circle?"] for colour in ("red", "blue"))
    with serve(SMOLVLM, "--dtype", "float32", "--mm-processor-kwargs", json.dumps({"size": size})) as server:
        assert "vision tower" not in server.log()
        body = {"max_tokens": 10, "temperature": 0, "logprobs": True, "return_token_ids": True}
        first, other, again = (
            server.http.post(CHAT, json=body | {"messages": sighted.messages(chat)}).raise_for_status().json()
            for chat in (red, blue, red)
        )
        assert "Loaded the vision tower" in server.log() and "Traceback" not in server.log()
    choice = first["choices"][0]
    assert "red" in choice["message"]["content"].lower() and "blue" in other["choices"][0]["message"]["content"].lower()
    assert again["choices"] == first["choices"]
    cached = [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in (other, again)]
    assert cached[0] == 0 and cached[1] >= 64

    inputs = sighted.inputs(AutoProcessor.from_pretrained(SMOLVLM, size=size), red)
    assert first["prompt_token_ids"] == inputs["input_ids"][0].tolist()
    expected = sighted.logprobs(tiny.oracle(SMOLVLM), inputs, choice["token_ids"]).max(dim=1)
    assert choice["token_ids"] == expected.indices.tolist()
    ours = torch.tensor([entry["logprob"] for entry in choice["logprobs"]["content"]])
    torch.testing.assert_close(ours, expected.values[: len(ours)], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_smolvlms_tiles_have_transformers_tokens():
    checkpoint, client = Checkpoint.open(EngineOptions(SMOLVLM)), kit.ScriptedEngine()
    format = ImageFormat(checkpoint.config, checkpoint.json("preprocessor_config.json"), 0)
    client.info = replace(client.info, images=format)
    service = Service(client, Tokenizer.of(checkpoint), ApiSettings(served_model_name=[NAME]))
    chat = ["Compare", circle("red"), "with", sighted.picture(0, 90, 130)]
    expected = sighted.inputs(AutoProcessor.from_pretrained(SMOLVLM), chat)["input_ids"][0].tolist()
    assert service.chat_tokens(Conversation(messages=sighted.messages(chat))) == expected
