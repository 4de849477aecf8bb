// Shows one message and its answer.

import { figures } from "./answer.js";
import { button, copyButton, element, say } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { counted } from "./numbers.js";
import { tokenView } from "./tokens.js";

/** Gives the node, and a function that brings it up to date with the answer. */
export function exchangeView({ text, images, answer }, { retry, edit }) {
  const pictures = images.map(({ url, name }) => element("img", { src: url, alt: name }));
  const question = element("div", { class: "question" }, pictures, text && element("p", { dir: "auto" }, text));

  const summary = element("summary");
  const thoughts = element("div", { class: "prose" });
  const reasoning = element("details", { class: "reasoning", toggle: update }, summary, thoughts);
  const content = element("div", { class: "prose content" });
  const prose = element("div", {}, reasoning, content);
  const tokens = answer.tokens && tokenView(answer.tokens);
  const problem = element("p", { class: "problem", role: "alert" });
  const numbers = element("span", { class: "figures" });

  let asTokens = Boolean(tokens);
  const switcher = button("", () => {
    asTokens = !asTokens;
    update();
  });
  const again = element("span", { class: "again" }, button("Retry", retry), button("Edit", edit));
  const actions = element("span", { class: "actions" }, tokens && switcher, copyButton(() => answer.content), again);
  const footer = element("footer", {}, numbers, actions);
  const author = element("p", { class: "author" }, answer.model);
  const reply = element("div", { class: "answer" }, author, prose, tokens?.node, problem, footer);

  function update() {
    reply.setAttribute("aria-busy", !answer.end);
    prose.hidden = asTokens;
    if (tokens) tokens.node.hidden = !asTokens;
    if (asTokens) tokens.update();
    else renderMarkdown(content, answer.content);
    if (reasoning.open) renderMarkdown(thoughts, answer.reasoning);
    reasoning.hidden = !answer.reasoning;
    const spent = counted(answer.usage?.completion_tokens_details?.reasoning_tokens ?? 0, "token");
    say(summary, answer.content || answer.end ? `Thought for ${spent}` : `Thinking… ${spent}`);
    say(switcher, asTokens ? "Show text" : "Show tokens");
    say(problem, answer.error);
    say(numbers, figures(answer));
  }

  update();
  return { node: element("article", {}, question, reply), update };
}
