// The settings panel. A field's name is the API's, and an empty one is not sent.

import { byId, element } from "./dom.js";
import { inBrowser } from "./store.js";

const form = byId("settings");
const opener = byId("show-settings");
const fields = [...form.elements].filter((field) => field.name);
const sliders = new Map();

/** Whether the settings can be sent. If not, the panel opens at the one that is wrong. */
export function checkSettings() {
  if (form.checkValidity()) return true;
  showSettings(true);
  return form.reportValidity();
}

export function chosenSettings() {
  const given = fields.filter((field) => field.value.trim() && !field.disabled);
  return Object.fromEntries(given.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]));
}

export function fitSettingsTo(model) {
  for (const [name, value] of Object.entries(model.defaults)) form.elements[name].placeholder = value;
  byId("effort").hidden = form.elements.reasoning_effort.disabled = !model.abilities.includes("reasoning");
  moveSliders();
}

function showSettings(shown) {
  form.hidden = !shown;
  opener.setAttribute("aria-expanded", shown);
  (shown ? fields[0] : opener).focus();
}

function moveSliders() {
  for (const [field, slider] of sliders) slider.value = field.value || field.placeholder;
}

function changed() {
  moveSliders();
  inBrowser.set("settings", Object.fromEntries(fields.map(({ name, value }) => [name, value])));
}

const saved = inBrowser.get("settings");
for (const field of fields) {
  field.value = saved?.[field.name] ?? "";
  if (!("slider" in field.dataset)) continue;
  // For a pointer. The keyboard and screen readers have the field itself.
  const traits = { type: "range", min: field.min, max: field.max, step: 0.01, tabindex: -1, "aria-hidden": true };
  const slider = element("input", { ...traits, input: () => (field.value = slider.value) });
  field.parentElement.after(slider);
  sliders.set(field, slider);
}

form.addEventListener("input", changed);
form.addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  event.stopPropagation(); // it would stop the answer too
  showSettings(false);
});
opener.addEventListener("click", () => showSettings(form.hidden));
byId("reset-settings").addEventListener("click", () => {
  form.reset();
  changed();
});
