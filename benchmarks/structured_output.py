"""Decoding speed under a JSON schema, against free decoding of as many tokens, on a running server.

paley serve HuggingFaceTB/SmolLM2-135M-Instruct --speculative-config none &
python benchmarks/structured_output.py http://127.0.0.1:8000
"""

import argparse
import time
from statistics import median

import httpx

PROMPT = [{"role": "user", "content": "List twenty invented people, as JSON."}]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "teacher", "doctor"]},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
        "active": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "hobbies", "active"],
    "additionalProperties": False,
}


def tokens_per_second(http: httpx.Client, tokens: int, choices: int, seed: int, constrained: bool) -> float:
    body = {"messages": PROMPT, "max_tokens": tokens, "n": choices, "seed": seed, "ignore_eos": True}
    if constrained:
        # Too long to finish, so both sides make the same number of tokens. The title keeps it out of the cache.
        schema = {"title": f"{time.time()}", "type": "array", "items": PERSON, "minItems": tokens // 10}
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "people", "schema": schema}}
    start = time.perf_counter()
    usage = http.post("/v1/chat/completions", json=body).raise_for_status().json()["usage"]
    seconds = time.perf_counter() - start
    if usage["completion_tokens"] != tokens * choices:
        raise SystemExit(f"asked for {tokens * choices} tokens and got {usage['completion_tokens']}")
    return tokens * choices / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    args = parser.parse_args()
    with httpx.Client(base_url=args.url, timeout=600) as http:
        for batch in args.batches:
            _, *rounds = [
                [tokens_per_second(http, args.tokens, batch, seed, constrained) for constrained in (False, True)]
                for seed in range(args.rounds + 1)
            ]
            free, bound = (median(rates) for rates in zip(*rounds, strict=True))
            kept = median(bound / free for free, bound in rounds)
            print(f"batch {batch:3}: free {free:7.1f}, schema {bound:7.1f} tokens/s, {kept:.0%} kept", flush=True)


if __name__ == "__main__":
    main()
