// An answer as plain data, and how the chunks of a stream add up to it.

import { counted, rough } from "./numbers.js";
import { keptToken } from "./tokens.js";

// Tokens that arrive within less than this may have come in one read, which says nothing of their speed.
const SHORTEST_TIMED_SECONDS = 0.02;
const ENDINGS = { length: "cut off at the token limit", stopped: "stopped" };

/** `end` becomes the API's finish reason, "stopped" or "failed". */
export function newAnswer(model, withTokens) {
  return { model, content: "", reasoning: "", tokens: withTokens ? [] : null, end: null, error: null };
}

/** `seconds` have passed since the request was sent. */
export function addChunk(answer, { choices: [choice], usage }, seconds) {
  answer.usage = usage;
  if (!choice) return;
  answer.first ??= { seconds, count: usage.completion_tokens };
  answer.seconds = seconds;
  answer.content += choice.delta.content ?? "";
  answer.reasoning += choice.delta.reasoning ?? "";
  for (const entry of choice.logprobs?.content ?? []) answer.tokens.push(keptToken(entry));
  answer.end = choice.finish_reason;
}

export function figures({ usage, first, seconds, end }) {
  if (!first) return ENDINGS[end] ?? "";
  const span = seconds - first.seconds;
  const cached = usage.prompt_tokens_details.cached_tokens;
  const parts = [
    span >= SHORTEST_TIMED_SECONDS && `${rough((usage.completion_tokens - first.count) / span)} tokens/s`,
    counted(usage.completion_tokens, "token"),
    `first after ${first.seconds.toFixed(2)} s`,
    `prompt of ${counted(usage.prompt_tokens, "token")}${cached ? `, ${cached} cached` : ""}`,
    ENDINGS[end],
  ];
  return parts.filter(Boolean).join(" · ");
}
