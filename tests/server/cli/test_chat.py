import os
import pty
import signal
import subprocess

import pytest

from benchmarks.serving import PALEY, wait_for

# A proxy or a key in the developer's environment must not take part.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("PALEY_API")} | {
    "no_proxy": "*"
}


def chat(*arguments, typed="", **environment):
    command = [*PALEY, "chat", *map(str, arguments)]
    done = subprocess.run(
        command, input=typed.encode(), capture_output=True, env=ENVIRONMENT | environment, timeout=200
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def read_until(descriptor, ending):
    data = b""
    while ending not in data:
        more = os.read(descriptor, 4096)
        assert more, data
        data += more
    return data


def test_piped_lines_are_one_conversation_and_an_answer_is_only_text(stage):
    stage.set(api_key=["key"]).say("<think>\x1b]0;a\x07</think>\x1b[2Jé\x9b\r\n\tb")
    typed = '\ufefffirst\r\n\r\n"""two\r\n\r\nlines"""\r\n/clear\r\nthird\r\n/exit\r\nnever'
    flags = ["--system-prompt", "Be brief", "--max-tokens", "99"]
    done = chat(stage.url, *flags, typed=typed, PALEY_API_KEY="key")
    assert done == (0, "\\x1b[2Jé\\x9b\n\tb\n" * 3, "\\x1b]0;a\\x07\n" * 3)
    _, second, third = (stage.tokenizer.decode(request.prompt) for request in stage.engine.requests)
    turns = [turn.removesuffix("<|im_end|>\n") for turn in second.split("<|im_start|>")[1:-1]]
    assert turns == ["system\nBe brief", "user\nfirst", "assistant\n\x1b[2Jé\x9b\r\n\tb", "user\ntwo\n\nlines"]
    assert "Be brief" in third and "first" not in third
    assert stage.engine.requests[0].params.max_tokens == 99


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "HTTP 401: The API key"),
        (["--api-key=key", "--model-name=other"], "HTTP 404: The model 'other'"),
        (["--api-key=key", "--dtype=float32"], "--dtype has no meaning for a URL"),
    ],
)
def test_a_failure_is_one_line(stage, flags, words):
    status, answers, errors = chat(stage.set(api_key=["key"]).url + "/v1/", *flags, typed="Hi\nAgain\n")
    assert (status, answers, errors.count("\n")) == (1, "", 1) and words in errors


def test_in_a_terminal_ctrl_c_stops_the_answer_and_the_chat_goes_on(stage):
    stage.say("So far")
    stage.engine.gate.clear()
    ours, theirs = pty.openpty()
    command = [*PALEY, "chat", stage.url]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=ENVIRONMENT) as process:
        os.close(theirs)
        try:
            read_until(ours, b"> ")
            os.write(ours, b"Hi\n")
            read_until(ours, b"So far")
            process.send_signal(signal.SIGINT)
            assert b"Stopped." in read_until(ours, b"> ")
            wait_for(lambda: stage.engine.aborted)
            stage.engine.gate.set()
            os.write(ours, b"Go on\n")
            read_until(ours, b"So far\r\n")
            assert "assistant\nSo far<|im_end|>" in stage.prompt()
            os.write(ours, b"/exit\n")
            assert process.wait(30) == 0
        finally:
            stage.engine.gate.set()
            process.kill()
            os.close(ours)


@pytest.mark.slow
def test_a_model_answers_as_its_server_does(server, folder):
    flags = ["--dtype=float32", "--temperature=0", "--max-tokens=12", "--extra-body.guided_regex=[a-z]{20}"]
    messages = []
    for text in ("Hi", "More"):
        messages.append({"role": "user", "content": text})
        (choice,) = server.chat(messages=messages, temperature=0, max_tokens=12, guided_regex="[a-z]{20}")["choices"]
        messages.append(choice["message"])
    status, answers, _ = chat(folder, *flags, typed="Hi\nMore\n", PALEY_API_KEY="meant for a server")
    assert (status, answers.split()) == (0, [messages[1]["content"], messages[3]["content"]])


@pytest.mark.slow
def test_ctrl_c_frees_a_local_engine_for_the_next_message(long_model):
    flags = ["--max-num-seqs=1", "--extra-body.ignore_eos=true", "--chat-template={{ messages[-1].content }}"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*PALEY, "chat", long_model, *flags], bufsize=0, **pipes) as process:
        try:
            for _ in range(2):
                process.stdin.write(b"Hi\n")
                assert process.stdout.read(1)
                process.send_signal(signal.SIGINT)
                read_until(process.stderr.fileno(), b"Stopped.\n")
                process.stdout.read(1 << 20)
            assert process.communicate(timeout=30)[1] == b"" and process.returncode == 0
        finally:
            process.kill()
