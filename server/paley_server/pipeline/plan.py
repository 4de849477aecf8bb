"""What an answer may hold: the grammar that the engine enforces, and the parsers that read the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paley.sampling.grammar import Grammar, Thinking
from paley.text.detokenizer import TextStream
from paley.text.tokenizer import Tokenizer
from paley_server.pipeline.calls.formats import ToolFormat
from paley_server.pipeline.calls.parser import CallParser, Offer
from paley_server.pipeline.grammars.answers import answer_rule, answer_tags
from paley_server.pipeline.grammars.calls import CallRules, trigger
from paley_server.pipeline.grammars.rules import Markers, Rules, refusing
from paley_server.pipeline.reader import Reader
from paley_server.pipeline.reasoning import ReasoningFormat, ReasoningSplitter, State
from paley_server.pipeline.template import ChatTemplate
from paley_server.protocol.common import GenerationRequest
from paley_server.protocol.constraints import AnswerFormat
from paley_server.protocol.openai import ChatRequest, Function, NamedTool


@dataclass(frozen=True)
class Plan:
    build_grammar: Callable[[], str] | None  # gives `Request.grammar`. It may take seconds, or refuse the request
    tag_tokens: list[int]  # the parsers must see these, even where they are special tokens
    end_tokens: frozenset[int] = frozenset()  # beside the model's own
    new_splitter: Callable[[], ReasoningSplitter | None] = lambda: None
    new_parser: Callable[[], CallParser | None] = lambda: None

    def new_reader(self, text: TextStream) -> Reader:
        return Reader(text, self.new_splitter(), self.new_parser())


@dataclass(frozen=True)
class Wrapper:
    """The tags that some formats put around an answer, as far as the prompt leaves them to the model."""

    start: str = ""
    end: str = ""


class Planner:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._markers = Markers(tokenizer.added_tokens, tokenizer.special_tokens)

    def plan_completion(self, request: GenerationRequest) -> Plan:
        asked = request.constraint()
        build = (lambda: Grammar(self._lark(asked, Wrapper())).dumps()) if asked else None
        return Plan(build, self._markers.within(answer_tags(asked)))

    def plan_chat(self, request: ChatRequest, prompt: str) -> Plan:
        asked = request.constraint()
        functions, forced = request.callable_functions()
        reasoning, format = self._template.reasoning_format, self._template.tool_format
        offer = None
        if functions and (forced or self._template.reads_calls):
            single = request.parallel_tool_calls is False or isinstance(request.tool_choice, NamedTool)
            schemas = {function.name: function.parameters for function in reversed(functions)}
            offer = Offer(format, schemas, single, stray=reasoning.end if reasoning else "")

        continued = "".join(request.messages[-1].texts()) if request.continue_final_message else ""
        state = reasoning.state_after(prompt, continued) if reasoning else "answer"
        wrapper = Wrapper()
        if reasoning and reasoning.answer_start:
            begun = state == "answer" and (continued or prompt.rstrip().endswith(reasoning.answer_start))
            wrapper = Wrapper("" if begun else reasoning.answer_start, reasoning.answer_end)

        narrowed = len(functions) < len(request.tools or ())
        enforced = asked or (offer and (forced or narrowed or any(function.strict for function in functions)))
        thinking = None
        if reasoning and state != "answer":
            thinking = self._thinking(reasoning, state, request.thinking_token_budget, offer)
        # The parser lets a call end the reasoning only if the grammar can follow it there.
        follows = not enforced or (thinking and thinking.call_tokens) or (reasoning and reasoning.channels)
        call = offer.patterns.opening if offer and follows else None

        def build_grammar() -> str:
            return Grammar(self._lark(asked, wrapper, offer, functions, forced) if enforced else None, thinking).dumps()

        tags = [*answer_tags(asked), *(format.frames if offer else ())]
        splits = reasoning if reasoning and (thinking or reasoning.answer_end) else None
        return Plan(
            build_grammar=build_grammar if enforced or (thinking and thinking.budget is not None) else None,
            tag_tokens=self._markers.within([*tags, *(splits.tags if splits else ())]),
            end_tokens=frozenset(self._markers.within([format.end] if offer else [])),
            new_splitter=lambda: ReasoningSplitter(splits, state, call) if splits else None,
            new_parser=lambda: CallParser(offer) if offer else None,
        )

    def _lark(
        self,
        asked: AnswerFormat | None,
        wrapper: Wrapper,
        offer: Offer | None = None,
        functions: Sequence[Function] = (),
        forced: bool = False,
    ) -> str | None:
        rules = Rules(self._markers)
        options = []
        if asked:
            answer = f"{rules.literal(wrapper.start)} {answer_rule(rules, asked)}"
            with refusing(asked.param, asked.param):
                lark = rules.finish(answer)
            if not offer:
                return lark
            options += [] if forced else [answer]
        if not offer:
            return None
        with refusing("The parameters of the tools", "tools"):
            calls = CallRules(rules, offer.format, functions, forced, offer.single)
            options += _turns_with_calls(rules, calls, wrapper, free_text=not forced and not asked)
            return rules.finish(" | ".join(options))

    def _thinking(self, format: ReasoningFormat, state: State, budget: int | None, offer: Offer | None) -> Thinking:
        call_tokens = self._opener_tokens(offer.format) if offer and not format.channels else []
        start_tokens, end_tokens = self._encode(format.start), self._encode(format.end)
        return Thinking(format.start, format.end, start_tokens, end_tokens, state == "reasoning", budget, call_tokens)

    def _opener_tokens(self, format: ToolFormat) -> list[int]:
        """None unless it ends with a token of its own: another token could run past its end, into the grammar."""
        opener = trigger(format, self._markers)
        return self._encode(opener) if not format.bare and self._markers.within([opener]) else []

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


def _turns_with_calls(rules: Rules, calls: CallRules, wrapper: Wrapper, free_text: bool) -> list[str]:
    """With `free_text`, text may come before the calls or in their place."""
    if not wrapper.end:
        return [calls.text(), *calls.after_text(calls.text())] if free_text else [calls.calls()]
    start, only_calls = rules.literal(wrapper.start), calls.calls()
    direct = [only_calls] if wrapper.start else []
    if not free_text:
        return [*direct, f"{start} {rules.literal(wrapper.end)} {only_calls}"]
    text = calls.text(wrapper.end)
    return [*direct, f"{start} {text}", f"{start} {rules.text_then(text, wrapper.end)} ({only_calls})?"]
