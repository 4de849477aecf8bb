// The conversation: sending, streaming, stopping, and trying again.

import { addChunk, newAnswer } from "./answer.js";
import { streamChat } from "./api.js";
import { attached, setAttached } from "./attachments.js";
import { byId } from "./dom.js";
import { exchangeView } from "./exchange.js";
import { chosenModel } from "./models.js";
import { checkSettings, chosenSettings } from "./settings.js";
import { inTab } from "./store.js";

const ALTERNATIVES = 5;
const NEAR_THE_END = 40; // pixels, within which the view follows a growing answer

const box = byId("message");
const scroller = byId("scroller");
const exchanges = []; // each is {text, images, answer}
let running = null; // the AbortController of the answer under way

function show(exchange) {
  const view = exchangeView(exchange, { retry, edit });
  exchanges.push(exchange);
  byId("exchanges").append(view.node);
  scroller.scrollTop = scroller.scrollHeight;
  return view;
}

function takeLast() {
  byId("exchanges").lastChild.remove();
  const last = exchanges.pop();
  save();
  return last;
}

function save() {
  inTab.set("conversation", exchanges);
}

function userMessage({ text, images }) {
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (text) parts.push({ type: "text", text });
  return { role: "user", content: images.length ? parts : text };
}

function requestFor(question, model) {
  const { system, ...sampling } = chosenSettings();
  // A message that got no answer is left out, or whatever was refused in it would be refused again and again.
  const earlier = exchanges.filter(({ answer }) => answer.content);
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...earlier.flatMap((past) => [userMessage(past), { role: "assistant", content: past.answer.content }]),
    userMessage(question),
  ];
  const top_logprobs = model.max_logprobs < 0 ? ALTERNATIVES : Math.min(ALTERNATIVES, model.max_logprobs);
  const scores = byId("probabilities").checked && { logprobs: true, top_logprobs };
  return { model: model.name, messages, ...sampling, ...scores };
}

const mayAsk = () => !running && chosenModel() && checkSettings();

async function ask({ text, images }) {
  const request = requestFor({ text, images }, chosenModel());
  const answer = newAnswer(request.model, request.logprobs);
  const view = show({ text, images, answer });
  let frame = null;
  const paint = () => {
    const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END;
    frame = null;
    view.update();
    if (following) scroller.scrollTop = scroller.scrollHeight;
  };

  setRunning(new AbortController());
  const start = performance.now();
  try {
    for await (const chunk of streamChat(request, running.signal)) {
      addChunk(answer, chunk, (performance.now() - start) / 1000);
      frame ??= requestAnimationFrame(paint);
    }
  } catch (error) {
    answer.end = running.signal.aborted ? "stopped" : "failed";
    if (answer.end === "failed") answer.error = error.message;
  }
  setRunning(null);
  paint();
  save();
  byId("announcer").textContent = answer.content;
}

function setRunning(controller) {
  running = controller;
  byId("send").textContent = running ? "Stop" : "Send";
}

function write(text) {
  box.value = text;
  fitBox();
  focusBox();
}

function fitBox() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

/** Not on a touch screen, where the keyboard would cover the answer. */
export function focusBox() {
  if (!matchMedia("(pointer: coarse)").matches) box.focus();
}

function send() {
  const question = { text: box.value.trim() && box.value, images: attached() };
  if (!(question.text || question.images.length) || !mayAsk()) return;
  write("");
  setAttached([]);
  ask(question);
}

function retry() {
  if (!mayAsk()) return;
  ask(takeLast());
  focusBox();
}

function edit() {
  const { text, images } = takeLast();
  write([text, box.value].filter(Boolean).join("\n\n"));
  setAttached([...images, ...attached()]);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
});
box.addEventListener("input", fitBox);
box.addEventListener("keydown", (event) => {
  // While an input method composes, Enter picks a word. Safari tells of that only by the code 229.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
});
byId("new-chat").addEventListener("click", () => {
  running?.abort();
  exchanges.length = 0;
  byId("exchanges").replaceChildren();
  save();
  focusBox();
});
for (const opener of byId("openers").children) {
  opener.addEventListener("click", () => {
    write(opener.textContent);
    send();
  });
}

for (const exchange of inTab.get("conversation") ?? []) show(exchange);
