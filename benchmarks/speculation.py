"""Decode speed with and without speculation, on a task that copies from its prompt and on one that does not.

python -m benchmarks.speculation MODEL [SPECULATIVE_CONFIG]
"""

import sys
import time
from statistics import median

from paley import SamplingParams
from paley.core.engine import Engine
from paley.messages import Request
from paley.options import EngineOptions
from paley.text.tokenizer import Tokenizer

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
TASKS = {
    "copying": (f"Rename paid_count to count in this code, and change nothing else.\n\n```python\n{CODE}```", 0.0),
    "writing": ("Write a long story about a lighthouse keeper who finds a map.", 0.8),
}
ROUNDS, TOKENS = 7, 180


def decode(engine: Engine, request: Request) -> tuple[list[int], float]:
    """The answer, and its tokens a second after the first."""
    engine.submit(request)
    tokens: list[int] = []
    while not tokens:
        tokens += (token for output in engine.step() for token in output.tokens)
    first, start = len(tokens), time.perf_counter()
    while engine.busy:
        tokens += (token for output in engine.step() for token in output.tokens)
    return tokens, (len(tokens) - first) / (time.perf_counter() - start)


def main() -> None:
    model, config = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else "ngram"
    engines = [Engine(EngineOptions(model, speculative_config=given), grammars=False) for given in (config, "none")]
    tokenizer = Tokenizer.load(EngineOptions(model))
    for name, (question, temperature) in TASKS.items():
        messages = [{"role": "user", "content": question}]
        text = tokenizer.reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        rates = []
        for seed in range(ROUNDS):
            params = SamplingParams(max_tokens=TOKENS, temperature=temperature, seed=seed)
            request = Request(seed, tokenizer.encode(text, add_special_tokens=False), params, tokenizer.end_tokens)
            (guessed, fast), (plain, slow) = (decode(engine, request) for engine in engines)
            if guessed != plain:
                raise SystemExit("speculation changed the answer")
            rates.append((fast, slow, fast / slow))
        print(
            "{:8} {:6.1f} with and {:6.1f} without, tokens/s: {:.2f}x".format(
                name, *map(median, zip(*rates, strict=True))
            )
        )


if __name__ == "__main__":
    main()
