// An answer token by token, each shaded by its probability. The chosen one is shown beside its alternatives.

import { bar, element } from "./dom.js";
import { percent } from "./numbers.js";

const STEPS = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -10, ArrowDown: 10, Home: -Infinity, End: Infinity };
const HINT = "Point at a token, or use the arrow keys. The deeper its shade, the less likely it was.";

/** From the API's entry to what an answer keeps. */
export function keptToken(entry) {
  const alternatives = entry.top_logprobs.map((other) => [spelling(other), Math.exp(other.logprob)]);
  return { bytes: entry.bytes, name: spelling(entry), chance: Math.exp(entry.logprob), alternatives };
}

/** With its whitespace made visible, or in hexadecimal if it is only a part of a character. */
function spelling({ token, bytes }) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(Uint8Array.from(bytes)) || token;
    return text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥");
  } catch {
    return bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  }
}

/** Gives the view's node, and a function that shows the tokens that the list has gained. */
export function tokenView(tokens) {
  const decoder = new TextDecoder();
  const text = element("div", { class: "tokens", tabindex: 0, role: "group", "aria-label": "Tokens", dir: "auto" });
  const inspector = element("div", { class: "inspector", "aria-live": "polite" }, element("p", {}, HINT));
  let chosen = -1;

  function choose(index) {
    if (index === chosen || !tokens[index]) return;
    text.children[chosen]?.classList.remove("chosen");
    text.children[index].classList.add("chosen");
    inspector.replaceChildren(...choices(tokens[index]));
    chosen = index;
  }

  text.addEventListener("pointermove", (event) => choose([...text.children].indexOf(event.target)));
  text.addEventListener("click", (event) => choose([...text.children].indexOf(event.target)));
  text.addEventListener("keydown", (event) => {
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    choose(Math.max(0, Math.min(chosen + STEPS[event.key], text.children.length - 1)));
    text.children[chosen]?.scrollIntoView({ block: "nearest" });
  });

  function update() {
    for (const { bytes, name, chance } of tokens.slice(text.children.length)) {
      const shown = bytes.length ? decoder.decode(Uint8Array.from(bytes), { stream: true }) : name;
      const node = element("span", bytes.length ? {} : { class: "silent" }, shown);
      node.style.setProperty("--doubt", 1 - chance);
      text.append(node);
    }
  }

  return { node: element("div", {}, text, inspector), update };
}

function choices({ name, chance, alternatives }) {
  const own = alternatives.findIndex((other) => other[0] === name && other[1] === chance);
  const row = ([name, chance], isOwn) =>
    element("div", isOwn ? { class: "own" } : {}, element("code", {}, name), bar(chance), percent(chance));
  const rows = alternatives.map((other, index) => row(other, index === own));
  return own < 0 ? [...rows, row([name, chance], true)] : rows;
}
