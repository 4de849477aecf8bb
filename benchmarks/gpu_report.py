"""The results of gpu.py: which timings a failed check taints, and the table of goals."""

import json
from collections.abc import Callable
from typing import NamedTuple

ONE_STREAM = "tokens_a_second_1_streams"
# A word in the name of an operation's check, and one in the names of the kernel timings that use that operation.
TOPICS = {"attention": "attention", "cache": "attention", "sampling": "sampling", "rotation": "Hadamard"}


class Goal(NamedTuple):
    name: str
    least: float | None  # None is a figure to know, with no goal
    cases: list[str]
    figure: Callable[..., float]  # from the results of `cases`


def field(name, least, case, key):
    return Goal(name, least, [case], lambda result: result[key])


def share(name, least, case, of, key):
    return Goal(name, least, [case, of], lambda result, whole: result[key] / whole[key])


GOALS = [
    field("One stream in W4A16, tokens a second", 400, "engine: w4a16", ONE_STREAM),
    field("One stream in bfloat16, tokens a second", 170, "engine: bf16", ONE_STREAM),
    field("256 streams in bfloat16, tokens a second", 16_000, "engine: bf16", "tokens_a_second_256_streams"),
    share("One stream with online rotations, over without", 0.98, "engine: quip", "engine: w4a16", ONE_STREAM),
    field("Under arrivals in bfloat16, tokens a second", None, "engine: bf16", "tokens_a_second_under_arrivals"),
    field("One stream of a hybrid, tokens a second", None, "engine: hybrid", ONE_STREAM),
    field("One stream with experts, tokens a second", None, "engine: experts", ONE_STREAM),
    share("One stream with --batch-invariant, over without", None, "engine: invariant", "engine: w4a16", ONE_STREAM),
    field("W4A16 over cuBLAS, 16 rows", 2.5, "kernels: a layer's matmuls, 16 rows", "w4a16_speed_over_cublas"),
    field("W4A16 over cuBLAS, 512 rows", 0.75, "kernels: a layer's matmuls, 512 rows", "w4a16_speed_over_cublas"),
    field("Decode attention over copy bandwidth", 0.8, "kernels: decode attention, 16 x 8192", "of_copy_bandwidth"),
]


def taints(check, timing):
    """An engine's check concerns that engine alone. An operation's concerns every engine, and its own timings."""
    if check.startswith("check: engine "):
        return timing == f"engine: {check.split()[2]}"
    topic = next((topic for word, topic in TOPICS.items() if word in check), "")
    return timing.startswith("engine: ") or topic in timing


class Report:
    def __init__(self, folder, machine):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.machine, self.cases = folder, machine, {}

    @property
    def failed(self):
        return [name for name, result in self.cases.items() if result["ok"] is False]

    def add(self, name, result):
        doubts = [check for check, its in self.cases.items() if check.startswith("check: ") and not its["ok"]]
        if not name.startswith("check: ") and (tainted_by := [check for check in doubts if taints(check, name)]):
            result = {**result, "tainted_by": tainted_by}
        self.cases[name] = result
        print(name, json.dumps(result), flush=True)
        everything = json.dumps({**self.machine, "cases": self.cases}, indent=1)
        (self.folder / "gpu.json").write_text(everything + "\n", encoding="utf-8")
        (self.folder / "gpu.md").write_text(self.summary() + "\n", encoding="utf-8")

    def summary(self):
        passed = sum(bool(result["ok"]) for result in self.cases.values())
        unfinished = len(self.cases) - passed - len(self.failed)
        lines = [
            f"{self.machine['device']}: {passed} of {len(self.cases)} cases passed, and {unfinished} ran out of time"
        ]
        lines += [f"- failed: {name}" for name in self.failed]
        return "\n".join([*lines, "", "| Figure | Goal | Result | |", "|---|---|---|---|", *map(self._row, GOALS)])

    def _row(self, goal):
        results = [self.cases.get(name, {}) for name in goal.cases]
        if self.machine["tiny"] or not all(result.get("ok") for result in results):
            return f"| {goal.name} | {goal.least or ''} | | not measured |"
        figure = goal.figure(*results)
        verdict = "" if goal.least is None else "met" if figure >= goal.least else "missed"
        if any("tainted_by" in result for result in results):
            verdict = "tainted"
        return f"| {goal.name} | {goal.least or ''} | {figure:.5g} | {verdict} |"
