// The API key: asking for it, keeping it in the tab, and sending it.

import { byId } from "./dom.js";
import { inTab } from "./store.js";

const dialog = byId("key-dialog");
let key = inTab.get("key");
let asking = null;

export function keyHeaders() {
  if (!key) return {};
  // A header's characters are single bytes, and the server compares the key's UTF-8.
  return { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
}

/** Resolves once a key has been entered. Calls that overlap share one question. */
export function askForKey() {
  asking ??= new Promise((resolve) => {
    byId("key-problem").hidden = !key;
    dialog.onclose = () => asking && !dialog.open && dialog.showModal(); // nothing works without a key
    dialog.onsubmit = (event) => {
      event.preventDefault();
      key = byId("key").value.trim();
      inTab.set("key", key);
      byId("forget-key").hidden = false;
      event.target.reset();
      asking = null;
      dialog.close();
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

byId("forget-key").hidden = !key;
byId("forget-key").addEventListener("click", () => {
  inTab.set("key", null);
  location.reload();
});
