"""Speed with and without speculation, in turns, on one stream. It stops if an answer differs.

python -m benchmarks.speculation MODEL [SPECULATIVE_CONFIG] [--tasks TASK...]
"""

import argparse
import json
import time
from statistics import median
from typing import NamedTuple

from benchmarks.structured_output import PERSON
from paley import SamplingParams
from paley.core.engine import Engine
from paley.messages import Request
from paley.options import EngineOptions
from paley.sampling.grammar import Grammar
from paley.text.prompts import chat_tokens
from paley.text.tokenizer import Tokenizer
from paley_server.pipeline.grammars.schemas import SPACING

CODE = '''def summarise_orders(orders, tax_rate):
    """Return the number of paid orders, their total with tax, and the best customer."""
    totals_by_customer = {}
    paid_count = 0
    for order in orders:
        if order["status"] != "paid":
            continue
        paid_count += 1
        amount = sum(item["price"] * item["quantity"] for item in order["items"])
        customer = order["customer"]
        totals_by_customer[customer] = totals_by_customer.get(customer, 0) + amount
    grand_total = sum(totals_by_customer.values()) * (1 + tax_rate)
    best_customer = max(totals_by_customer, key=totals_by_customer.get, default=None)
    return paid_count, round(grand_total, 2), best_customer
'''
EDIT = (
    f"```python\n{CODE}```\n\n"
    "Rewrite this function with paid_count renamed to count. Reply with the whole code and nothing else."
)
QUESTIONS = [
    "Why is the sky blue, and why are sunsets red?",
    "Write an email that asks my landlord to fix the heating.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "I have three days in Rome. What should I see?",
    "What are the pros and cons of working from home?",
]
PEOPLE = {"type": "array", "items": PERSON, "minItems": 20, "x-guidance": SPACING}


class Task(NamedTuple):
    prompts: list[str]  # the rounds take them in turn
    temperature: float
    grammar: str | None = None


TASKS = {
    "copying": Task([EDIT], 0),
    "fenced": Task([EDIT], 0, Grammar('start: "```python\\n" /[^`]+/ "```"').dumps()),
    "writing": Task(["Write a long story about a lighthouse keeper who finds a map."], 0.8),
    "chat": Task(QUESTIONS, 0),
    "warm-chat": Task(QUESTIONS, 0.7),
    "schema": Task(
        ["List twenty invented people, as JSON."], 0.8, Grammar(f"start: %json {json.dumps(PEOPLE)}").dumps()
    ),
}
TURN = 16  # tokens. The engines take turns within an answer, since a host's speed swings from second to second


def race(engines: list[Engine], request: Request) -> list[float]:
    """Each engine's tokens a second after its first."""
    answers: list[list[int]] = [[] for _ in engines]
    seconds, firsts = [0.0] * len(engines), []
    for engine, answer in zip(engines, answers, strict=True):
        engine.submit(request)
        while not answer:
            started = time.perf_counter()
            answer += (token for output in engine.step() for token in output.tokens)
        firsts.append(time.perf_counter() - started)
    # What a first step with guesses takes beyond a plain one counts: a draft model reads the prompt in it.
    seconds[0] = max(firsts[0] - firsts[1], 0)
    goal = 0
    while any(engine.busy for engine in engines):
        goal += TURN
        for number, (engine, answer) in enumerate(zip(engines, answers, strict=True)):
            started = time.perf_counter()
            while engine.busy and len(answer) < goal:
                answer += (token for output in engine.step() for token in output.tokens)
            seconds[number] += time.perf_counter() - started
    if answers[0] != answers[1]:
        raise SystemExit("speculation changed the answer")
    return [(len(answers[0]) - 1) / taken for taken in seconds]


def measure(engines: list[Engine], tokenizer: Tokenizer, name: str, rounds: int, tokens: int) -> None:
    task, rates, before = TASKS[name], [], engines[0].stats()
    for seed in range(rounds):
        prompt = chat_tokens([{"role": "user", "content": task.prompts[seed % len(task.prompts)]}], tokenizer)
        params = SamplingParams(max_tokens=tokens, temperature=task.temperature, seed=seed)
        rates.append(race(engines, Request(seed, prompt, params, tokenizer.end_tokens, grammar=task.grammar)))
    fast, slow = map(median, zip(*rates, strict=True))
    ratios, after = [guessed / plain for guessed, plain in rates], engines[0].stats()
    right = after.total_accepted_tokens - before.total_accepted_tokens
    print(
        f"{name:9} {fast:6.1f} with and {slow:6.1f} without, tokens/s: {median(ratios):.2f}x "
        f"({min(ratios):.2f} to {max(ratios):.2f}); "
        f"{right} of {after.total_draft_tokens - before.total_draft_tokens} guesses right",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("config", nargs="?", default="ngram")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    engines = [Engine(EngineOptions(args.model, speculative_config=given)) for given in (args.config, "none")]
    tokenizer = Tokenizer.load(EngineOptions(args.model))
    for name in args.tasks:
        measure(engines, tokenizer, name, args.rounds, args.tokens)


if __name__ == "__main__":
    main()
