// The choice of model, and what on the page depends on it.

import { allowImages } from "./attachments.js";
import { byId, element } from "./dom.js";
import { size, whole } from "./numbers.js";
import { fitSettingsTo } from "./settings.js";
import { inBrowser } from "./store.js";

const menu = byId("model");
let models = new Map(); // a name to its entry in /status

/** Its entry in /status, with the chosen `name`. Nothing if no model can chat. */
export const chosenModel = () => models.has(menu.value) && { ...models.get(menu.value), name: menu.value };

export function offerModels(loaded) {
  const able = loaded.filter((model) => model.abilities.includes("chat"));
  models = new Map(able.flatMap((model) => model.names.map((name) => [name, model])));
  const names = [...models.keys()];
  // Building the menu anew would close it.
  if (String(names) !== String([...menu.options].map((option) => option.value))) {
    menu.replaceChildren(...names.map((name) => element("option", { value: name }, shortName(name, names))));
    if (models.has(inBrowser.get("model"))) menu.value = inBrowser.get("model");
  }
  introduce(chosenModel());
}

/** Without its owner or folder, which is all that a narrow menu would show, unless that tells it from another. */
function shortName(name, names) {
  const tail = (path) => path.split("/").at(-1) || path;
  return names.some((other) => other !== name && tail(other) === tail(name)) ? name : tail(name);
}

function introduce(model) {
  byId("composer").hidden = byId("openers").hidden = menu.hidden = !model;
  byId("send").disabled = !model;
  byId("welcome-name").textContent = model ? model.name : "No model here can chat";
  byId("welcome-facts").textContent = model ? facts(model) : "Chat needs a generative model with a chat template.";
  if (!model) return;
  allowImages(model.abilities.includes("images"));
  fitSettingsTo(model);
}

function facts({ matrices, weight_bytes, engine, max_model_len }) {
  const memory = `${size(weight_bytes)} on ${engine.device === "cpu" ? "the CPU" : "a GPU"}`;
  return [matrices[0]?.format, memory, `context of ${whole(max_model_len)} tokens`].filter(Boolean).join(" · ");
}

menu.addEventListener("change", () => {
  inBrowser.set("model", menu.value);
  introduce(chosenModel());
});
