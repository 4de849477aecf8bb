"""The page in Chromium, over the scripted engine."""

import base64
import json
import math
import re
import shutil
import struct
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.serving import wait_for
from paley.messages import Matrices, Stats
from tests.server.kit import END
from tests.server.support import program

pytestmark = pytest.mark.slow
expect.set_options(timeout=20_000)

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PHONE = {"width": 360, "height": 700}
FIGURE = '<figure class="code"><figcaption><span>{}</span><button type="button">Copy</button></figcaption>'
LINK = '<a href="{0}" title="{0}" target="_blank" rel="noopener noreferrer">{1}</a>'
MARKDOWN = {
    "a **b *c*** _d_ ~~e~~ `*f*`": "<p>a <strong>b <em>c</em></strong> <em>d</em> <del>e</del> <code>*f*</code></p>",
    "*a **b** c* ***d***": "<p><em>a <strong>b</strong> c</em> <strong><em>d</em></strong></p>",
    r"2*3*4, x**2 + y**2, a_b_c, __init__, 1 * 2 * 3, \(a*b\)": None,
    "**unfinished `too [and](": None,
    r"\*a\* `` ` ``": "<p>*a* <code>`</code></p>",
    "# A\r\nb\r\n\r\n---\r\n> c\r\n> > d": "<h2>A</h2><p>b</p><hr><blockquote><p>c</p><blockquote><p>d</p></blockquote>"
    "</blockquote>",
    "a\n- b\n  - c\n\n- d\ne": "<p>a</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li><li><p>d</p></li></ul><p>e</p>",
    "3. a\n7. b": '<ol start="3"><li value="3"><p>a</p></li><li value="7"><p>b</p></li></ol>',
    "1. a\n   ```\n   b\n\n    c\n   ```\n1. d": f'<ol start="1"><li><p>a</p>{FIGURE.format("")}<pre><code>b\n\n c'
    "</code></pre></figure></li><li><p>d</p></li></ol>",
    "````md\n```\n# a": f"{FIGURE.format('md')}<pre><code>```\n# a</code></pre></figure>",
    "```py\nif f('#'): 1 # x\n```": f'{FIGURE.format("py")}<pre><code><span class="keyword">if</span> <span class='
    '"call">f</span>(<span class="string">\'#\'</span>): <span class="number">1</span> <span class="comment"># x</span>'
    "</code></pre></figure>",
    "| a | b |\n|---|--:|\n| c \\| d | e |": '<div class="wide"><table><tr><th class="left">a</th><th class="right">b'
    '</th></tr><tr><td class="left">c | d</td><td class="right">e</td></tr></table></div>',
    "(https://a.example/b_(c)).": f"<p>({LINK.format('https://a.example/b_(c)', 'https://a.example/b_(c)')}).</p>",
    '[*a*](mailto:b@c.example "d")': f"<p>{LINK.format('mailto:b@c.example', '<em>a</em>')}</p>",
}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which(program("chromium")), args=OFFLINE)


@pytest.fixture
def page(browser, stage):
    """Whatever a test does, no script may fail, the policy may block nothing, and no request may go elsewhere."""
    faults = []
    with browser.new_context(permissions=["clipboard-read"]) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: re.search("Content Security|Trusted", line.text) and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith((f"{stage.url}/", "data:")) or faults.append(sent.url))
        yield page
    stage.engine.gate.set()
    assert not faults


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, text):
    """The body of the request."""
    expect(button(page, "Send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_label("Message").press("Enter")
    return sent.value.post_data_json


def answer(page):
    last = page.locator(".answer").last
    expect(last).to_have_attribute("aria-busy", "false")
    return last


def with_status(page, change):
    """The scripted engine is one text model. `change` makes other lists of models from it."""

    def changed(route):
        status = route.fetch().json()
        route.fulfill(json=status | {"models": change(status["models"][0])})

    page.route("**/status", changed)


def test_a_conversation_by_keyboard(page, stage):
    tokens = stage.say("<think>Let me *see*.</think>Hello, **wörld** 🙂")
    page.goto(stage.url)
    expect(page.get_by_label("Message")).to_be_focused()
    for key in ("Enter", "a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    expect(answer(page).locator(".content")).to_have_text("Hello, wörld 🙂")
    expect(page.locator(".figures")).to_contain_text(f"{len(tokens) + 1} tokens")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Thought for").press("Enter")
    expect(page.get_by_text("Let me see.")).to_be_visible()

    page.reload()
    turns = [(turn["role"], turn["content"]) for turn in send(page, "More")["messages"]]
    assert turns == [("user", "a\nb"), ("assistant", "Hello, **wörld** 🙂"), ("user", "More")]
    answer(page)
    button(page, "Edit").press("Enter")
    expect(page.get_by_label("Message")).to_have_value("More")
    expect(page.locator("article")).to_have_count(1)
    button(page, "New chat").press("Enter")
    assert len(send(page, "Afresh")["messages"]) == 1


@pytest.mark.parametrize("how", ["Stop", "Escape", "New chat"])
def test_text_shows_as_it_comes_and_stopping_ends_the_request(page, stage, how):
    stage.say("So far")
    stage.engine.gate.clear()
    page.goto(stage.url)
    send(page, "Hi")
    expect(page.locator("[aria-busy=true] .content")).to_have_text("So far")
    page.keyboard.press(how) if how == "Escape" else button(page, how).click()
    wait_for(lambda: stage.engine.aborted)
    expect(button(page, "Send")).to_be_visible()
    expect(page.locator(".answer")).to_have_text([] if how == "New chat" else [re.compile("So far.*stopped")])


def test_speed_leaves_out_the_wait_for_the_first_token(page, stage):
    page.goto(stage.url)
    script = """async () => {
        const { addChunk, figures, newAnswer } = await import("./page/answer.js");
        const answer = newAnswer("model");
        for (const [seconds, completion_tokens, finish_reason] of [[3, 2, null], [5, 52, "length"]]) {
            const usage = { completion_tokens, prompt_tokens: 40, prompt_tokens_details: { cached_tokens: 32 } };
            addChunk(answer, { choices: [{ delta: {}, finish_reason }], usage }, seconds);
        }
        return figures(answer);
    }"""
    assert page.evaluate(script) == (
        "25 tokens/s · 52 tokens · first after 3.00 s · prompt of 40 tokens, 32 cached · cut off at the token limit"
    )


def rendered(page, pieces):
    script = """async (pieces) => {
        const { renderMarkdown } = await import("./page/markdown.js");
        const node = document.createElement("div");
        let text = "";
        for (const piece of pieces) renderMarkdown(node, (text += piece));
        return node.innerHTML.replaceAll(' dir="auto"', "");
    }"""
    return page.evaluate(script, pieces)


def test_markdown_whole_or_a_character_at_a_time(page, stage):
    page.goto(stage.url)
    for text, html in MARKDOWN.items():
        assert rendered(page, [text]) == rendered(page, list(text)) == (html or f"<p>{text}</p>")


def test_a_mark_repeated_without_end_is_shown(page, stage):
    page.goto(stage.url)
    for mark in ("> ", "- ", "*", "**a ", "*a ", "_a ", "`", "[", "[a](", "\\(", "|\n", "http://", " "):
        assert rendered(page, [mark * 5000 + "end"]).count("end") >= 1, mark


def test_a_models_text_stays_text(page, stage):
    hostile = (
        f"<script>document.title = 1</script> <img src=x onerror=alert(1)> &lt; [a](javascript:alert(1)) "
        f"[b](JaVaScRiPt:1) [c](data:text/html,x) [d](//{stage.url[7:]}/e) [f](/status) <javascript:1>"
    )
    stage.say(f"{hostile} ![g]({stage.url}/picture.png)", stride=7)
    page.goto(stage.url)
    send(page, "<b>mine</b>")
    content = answer(page).locator(".content")
    expect(content).to_have_text(f"{hostile} Image: g")
    assert content.locator("*").evaluate_all("nodes => nodes.map(node => node.tagName)") == ["P", "A"]
    expect(page.locator(".question")).to_have_text("<b>mine</b>")
    expect(page).to_have_title("Paley")


def test_code_is_copied_as_written(page, stage):
    stage.say("See:\n```python\ndef f():\n\treturn '<a>'\n```")
    page.goto(stage.url)
    send(page, "Hi")
    button(answer(page).locator(".code"), "Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "def f():\n\treturn '<a>'"


def test_settings_reach_the_engine_and_outlast_a_reload(page, stage):
    page.goto(stage.url)
    assert send(page, "Hi").keys() == {"model", "messages", "stream", "stream_options"}
    button(page, "Settings").click()
    expect(page.get_by_label("Top p")).to_have_attribute("placeholder", "0.99")
    for label, value in {"System prompt": "Be brief", "Temperature": "0", "Max tokens": "9", "Top p": "7"}.items():
        page.get_by_label(label).fill(value)
    page.get_by_label("Reasoning effort").select_option("none")
    page.reload()
    button(page, "Retry").wait_for()
    expect(button(page, "Send")).to_be_enabled()
    button(page, "Retry").click()
    expect(page.get_by_label("Top p")).to_be_focused()
    page.locator("[name=top_p]").locator("xpath=../following-sibling::input[1]").fill("0.5")
    send(page, "Hi")
    answer(page)
    params = stage.engine.requests[-1].params
    assert (len(stage.engine.requests), params.temperature, params.top_p, params.max_tokens) == (2, 0, 0.5, 9)
    assert "system\nBe brief" in stage.prompt() and stage.prompt().endswith("</think>\n\n")
    button(page, "Reset").click()
    assert "temperature" not in send(page, "Hi")


def test_each_tokens_probability(page, stage):
    tokens = stage.say("Hello 🙂")
    page.goto(stage.url)
    page.get_by_label("Token probabilities").check()
    send(page, "Hi")
    shown = answer(page).get_by_role("group", name="Tokens")
    expect(shown.locator("span")).to_have_count(len(tokens) + 1)
    expect(shown).to_have_text(f"Hello 🙂{stage.tokenizer.token_text(END)}")
    shown.locator("span").first.hover()
    expect(page.locator(".inspector .own")).to_have_text(f"Hello{math.exp(-0.5):.1%}")
    shown.press("End")
    shown.press("ArrowLeft")
    expect(page.locator(".inspector .own code")).to_have_text("\\x82")
    button(page, "Show text").click()
    expect(page.locator(".content")).to_have_text("Hello 🙂")


def test_failures_are_told_and_can_be_retried(page, stage):
    stage.say("Half", end=None)
    page.goto(stage.url)
    send(page, "Hi")
    expect(answer(page).get_by_role("alert")).to_have_text("the engine died")
    send(page, "x" * 3000)
    expect(answer(page).get_by_role("alert")).to_contain_text("maximum context length")
    page.route("**/completions", lambda route: route.fulfill(body=": nothing follows\n\n"), times=1)
    assert "xxx" not in json.dumps(send(page, "Again"))
    expect(answer(page).get_by_role("alert")).to_contain_text("connection was lost")
    stage.say("Whole")
    button(page, "Retry").click()
    expect(answer(page).locator(".content")).to_have_text("Whole")

    page.route("**/status", lambda route: route.abort(), times=1)
    page.reload()
    expect(page.get_by_text("cannot be reached")).to_be_visible()
    expect(button(page, "Send")).to_be_enabled()


def test_a_key_behind_a_proxys_prefix(page, stage):
    stage.set(api_key=["twö"], root_path="/llm")
    urls = []
    page.on("request", lambda sent: urls.append(sent.url))
    page.goto(f"{stage.url}/llm")
    for key in ("wrong", "twö "):
        expect(page.get_by_label("API key", exact=True)).to_be_focused()
        expect(page.get_by_text("did not accept")).to_be_visible(visible=key != "wrong")
        page.keyboard.type(key)
        page.keyboard.press("Enter")
    page.reload()
    send(page, "Hi")
    expect(answer(page).locator(".content")).to_have_text("ok")
    assert all(url.startswith(f"{stage.url}/llm") for url in urls)
    assert "tw" not in page.evaluate("JSON.stringify(localStorage)")
    button(page, "Settings").click()
    button(page, "Forget the API key").click()
    expect(page.get_by_role("dialog")).to_be_visible()


def test_only_models_that_chat_are_offered(page, stage):
    stage.set(served_model_name=["first", "second"])
    abilities = {"embedder": [], "first": ["chat"], "second": ["chat", "images"]}
    with_status(page, lambda model: [model | {"names": [name], "abilities": can} for name, can in abilities.items()])
    page.goto(stage.url)
    expect(page.get_by_label("Model", exact=True).locator("option")).to_have_text(["first", "second"])
    expect(button(page, "Add image")).to_be_hidden()
    page.get_by_label("Model", exact=True).select_option("second")
    expect(button(page, "Add image")).to_be_visible()
    page.reload()
    assert send(page, "Hi")["model"] == "second"
    answer(page)
    button(page, "New chat").click()
    del abilities["first"], abilities["second"]
    page.reload()
    expect(page.get_by_text("No model here can chat")).to_be_visible()
    expect(page.get_by_label("Message")).to_be_hidden()


def test_images_go_as_data_urls_and_large_ones_shrink(page, stage):
    with_status(page, lambda model: [model | {"abilities": ["chat", "images"]}])
    page.goto(stage.url)
    small = page.screenshot(clip={"x": 0, "y": 0, "width": 40, "height": 30})
    pixels = bytes(3072 * 128 * 3)
    bitmap = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, 3072, 128, 1, 24) + pixels
    files = {"a.png": small, "b.png": small, "c.bmp": bitmap, "d.png": b"text"}
    with page.expect_file_chooser() as chooser:
        button(page, "Add image").click()
    chooser.value.set_files([{"name": n, "mimeType": f"image/{n[2:]}", "buffer": data} for n, data in files.items()])
    expect(page.get_by_text("cannot read d.png")).to_be_visible()
    button(page, "Remove b.png").click()
    first, second, text = send(page, "What?")["messages"][0]["content"]
    assert first["image_url"]["url"] == f"data:image/png;base64,{base64.b64encode(small).decode()}"
    assert second["image_url"]["url"].startswith("data:image/jpeg;base64,") and text["text"] == "What?"
    assert page.get_by_alt_text("c.bmp").evaluate("image => [image.naturalWidth, image.naturalHeight]") == [1536, 64]


def test_the_server_view_follows_the_load(page, stage, monkeypatch):
    matrices = (Matrices("int4, groups of 64", ("input rotated (butterfly 64)",), None, 14, 2_500_000),)
    monkeypatch.setattr(stage.engine, "info", replace(stage.engine.info, matrices=matrices, weight_bytes=3 << 29))
    page.goto(stage.url)
    page.get_by_role("link", name="Server").press("Enter")
    expect(page.get_by_role("cell")).to_have_text(["int4, groups of 64", "input rotated (butterfly 64)", "14", "2.5M"])
    expect(page.get_by_role("definition").first).to_have_text("1.5 GiB")
    monkeypatch.setattr(stage.engine, "stats", Stats(3, used_pages=32, total_prefix_queries=10, total_prefix_hits=1))
    expect(page.locator(".tile strong")).to_have_text(["0", "0", "3", "25.0%", "10.0%"])


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_nothing_overflows_a_phone(page, stage, scheme):
    stage.set(served_model_name=["an-owner/" + "long" * 20])
    wide = "w" * 90
    stage.say(f"{wide}\n```\n{wide}\n```\n|{wide}|b|\n|-|-|", stride=50)
    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme=scheme)
    page.goto(stage.url)
    send(page, wide)
    answer(page)
    overflowing = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth).map(node => node.id || 'page')"
    for control in (button(page, "Copy").last, button(page, "Settings"), page.get_by_role("link", name="Server")):
        control.click()
        assert page.locator("html, main, #scroller, #settings").evaluate_all(overflowing) == []
    red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(red) < 128) == (scheme == "dark")
