// The page's requests. They are those of any other client.

import { askForKey, keyHeaders } from "./key.js";

const ROOT = new URL("..", import.meta.url); // with any proxy's prefix

async function request(path, options = {}) {
  const headers = { "content-type": "application/json", ...keyHeaders() };
  const reply = await fetch(new URL(path, ROOT), { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (reply.ok) return reply;
  const error = (await reply.json().catch(() => null))?.error; // a proxy's errors are not JSON
  if (error?.code !== "invalid_api_key") throw new Error(error?.message ?? `The server answered ${reply.status}.`);
  await askForKey();
  return request(path, options);
}

export const get = async (path) => (await request(path)).json();

/** The chunks of a streamed chat. A stream that fails, is aborted or breaks off throws. */
export async function* streamChat(fields, signal) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ ...fields, stream: true, stream_options });
  const reply = await request("v1/chat/completions", { method: "POST", body, signal });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
