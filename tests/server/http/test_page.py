"""The page's files and `/status`, without a browser."""

import re
from dataclasses import replace
from urllib.parse import urljoin

from paley.messages import Pooling
from paley_server.http.page import FILES, STATIC
from tests.server.kit import CHAT, CONTEXT, HI, PLAIN


def links(text):
    return re.findall(r'(?:href|src)="([^"#]+)"', text)


def test_the_page_needs_only_its_own_files_and_no_key(stage):
    stage.set(api_key=["one"])
    reached, wanted = set(), {"/"}
    while wanted:
        reached.add(path := wanted.pop())
        reply = stage.http.get(path)
        kind = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml", "/": "text/html"}
        assert reply.headers["content-type"].partition(";")[0] == kind[path.rpartition(".")[2]], path
        policy = reply.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'") and not re.search(r"unsafe|\*|https?:", policy)
        needed = links(reply.text) + re.findall(r'^import .* from "(.+)";', reply.text, re.MULTILINE)
        wanted |= {urljoin(path, link) for link in needed} - reached
    assert {FILES[path] for path in reached} == set(STATIC.iterdir())
    assert stage.http.head("/").status_code == 200
    for path in ("/status", "/page/", "/page/absent.js", "/page/%2e%2e/status"):
        assert stage.http.get(path).status_code == 401, path


def test_links_keep_a_proxys_prefix(stage):
    stage.set(root_path="/llm", api_key=["one"])
    for path in ("/", "/llm", "/llm/"):
        found = links(stage.http.get(path, follow_redirects=True).text)
        assert found and all(link.startswith("/llm/page/") for link in found)
        assert {stage.http.get(link).status_code for link in found} == {200}


def test_status_tells_what_a_model_can_do(stage):
    stage.set(served_model_name=["a", "b"], override_generation_config={"temperature": 0.25})
    (model,) = stage.http.get("/status").json()["models"]
    assert (model["names"], model["abilities"]) == (["a", "b"], ["generate", "chat", "reasoning"])
    assert (model["max_model_len"], model["cache_tokens"]) == (CONTEXT, 128 * 16)
    stage.http.post(CHAT, json={"messages": HI}).raise_for_status()
    assert model["defaults"] == {name: getattr(stage.engine.requests[-1].params, name) for name in model["defaults"]}
    assert (model["defaults"]["temperature"], model["defaults"]["top_p"]) == (0.25, 0.99)
    assert stage.set(chat_template=PLAIN).http.get("/status").json()["models"][0]["abilities"] == ["generate", "chat"]


def test_an_embedder_cannot_chat_whatever_its_template(stage, monkeypatch):
    monkeypatch.setattr(stage.engine, "info", replace(stage.engine.info, pooling=Pooling(("mean",))))
    assert stage.http.get("/status").json()["models"][0]["abilities"] == ["embed", "score"]


def test_status_follows_a_real_engine_and_stays_out_of_the_log(server):
    before = server.http.get("/status").json()["models"][0]
    usage = server.complete(prompt="Hello there", max_tokens=7, ignore_eos=True)["usage"]
    after = server.http.get("/status").json()["models"][0]
    gained = {name: after["load"][name] - count for name, count in before["load"].items()}
    assert (gained["total_prompt_tokens"], gained["total_generated_tokens"]) == (usage["prompt_tokens"], 7)
    assert [group["format"] for group in after["matrices"]] == ["float32"]
    assert "GET /status" not in server.log() and "POST /v1/completions" in server.log()
