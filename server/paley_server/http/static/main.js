// Starts the page, switches between its two views, and keeps what it knows of the server fresh.

import { get } from "./api.js";
import { focusBox } from "./chat.js";
import { byId, say } from "./dom.js";
import { offerModels } from "./models.js";
import { showServer } from "./server.js";

const POLL_MILLISECONDS = 1000;

let refreshing = false;

async function refresh() {
  if (refreshing) return;
  refreshing = true;
  try {
    const status = await get("status");
    offerModels(status.models);
    showServer(status);
    say(byId("offline"), null);
  } catch (error) {
    say(byId("offline"), `${error.message} Trying again…`);
  }
  refreshing = false;
}

function showView() {
  const view = location.hash === "#server" ? "server" : "chat";
  document.body.dataset.view = view;
  for (const link of document.querySelectorAll("nav a")) {
    const current = link.hash === `#${view}`;
    link.setAttribute("aria-current", current && "page");
    byId(link.hash.slice(1)).hidden = !current;
  }
  return refresh();
}

addEventListener("hashchange", showView);
addEventListener("focus", refresh); // the server may have been started anew with another model
setInterval(() => {
  const wanted = !byId("server").hidden || !byId("offline").hidden;
  if (wanted && !document.hidden) refresh();
}, POLL_MILLISECONDS);
showView().then(focusBox);
