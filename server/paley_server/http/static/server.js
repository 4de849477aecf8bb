// The view of what is loaded: a card for each model, with its live load, memory and formats.

import { bar, byId, element } from "./dom.js";
import { compact, counted, percent, size, whole } from "./numbers.js";

const SAMPLES = 60;
const LONGEST_GAP_SECONDS = 3; // over a longer one, as when the view was not shown, an average is no live rate

let shown = null; // the JSON of all that the cards show but the load
let cards = [];

export function showServer({ version, models }) {
  const fixed = JSON.stringify(models.map(({ load, ...rest }) => rest));
  if (fixed !== shown) {
    shown = fixed;
    cards = models.map(card);
    byId("cards").replaceChildren(...cards.map(({ node }) => node));
  }
  models.forEach((model, index) => cards[index].update(model.load));
  byId("version").textContent = `Paley ${version}`;
}

function card(model) {
  const tiles = element("div", { class: "tiles" });
  const state = element("span", { class: `state ${model.state}` }, model.state);
  const title = element("div", { class: "row" }, element("h2", {}, model.names[0]), state);
  const node = element("section", { class: "card" }, title, tiles, facts(model), formats(model));
  const rates = [];
  let last = null;

  function update(load) {
    const now = performance.now() / 1000;
    const rate = (total) => Math.max(0, load[total] - last.load[total]) / (now - last.time);
    if (last && now - last.time < LONGEST_GAP_SECONDS) {
      rates.push({ output: rate("total_generated_tokens"), prompt: rate("total_prompt_tokens") });
      rates.splice(0, rates.length - SAMPLES);
    } else rates.length = 0;
    last = { load, time: now };
    tiles.replaceChildren(...rateTiles(load, rates), ...queueTiles(load, model.cache_tokens));
  }

  return { node, update };
}

function tile(name, value, note, picture) {
  const parts = [element("h3", {}, name), element("strong", {}, value), picture, element("small", {}, note)];
  return element("div", { class: "tile" }, parts);
}

function rateTiles(load, rates) {
  const totals = { Output: load.total_generated_tokens, Prompt: load.total_prompt_tokens };
  return Object.entries(totals).map(([name, total]) => {
    const series = rates.map((sample) => sample[name.toLowerCase()]);
    const latest = series.length ? whole(series.at(-1)) : "–";
    return tile(`${name} tokens/s`, latest, `${whole(total)} in all`, chart(series));
  });
}

function queueTiles(load, capacity) {
  const queue = `${whole(load.waiting)} waiting, ${counted(load.total_preemptions, "preemption")}`;
  const requests = tile("Running", whole(load.running), queue);
  if (!capacity) return [requests];
  const used = load.used_cache_tokens / capacity;
  const hits = load.total_prefix_hits / (load.total_prefix_queries || 1);
  return [
    requests,
    tile("Cache in use", percent(used), `${whole(load.used_cache_tokens)} of ${whole(capacity)} tokens`, bar(used)),
    tile("Prefix hits", percent(hits), `${counted(load.total_prefix_hits, "token")} reused`, bar(hits)),
  ];
}

function chart(series) {
  const highest = Math.max(...series, 1);
  return element("span", { class: "chart", "aria-hidden": true }, series.map((value) => bar(value / highest)));
}

function facts(model) {
  const { device, kernels, dtype, model_impl, tensor_parallel_size, replicas } = model.engine;
  const rows = {
    Weights: size(model.weight_bytes),
    "Cache when full": model.cache_bytes && `${size(model.cache_bytes)}, ${model.kv_cache_dtype}`,
    Context: counted(model.max_model_len, "token"),
    Device: `${device}, ${counted(model.threads, "thread")}`,
    Kernels: `${kernels}, dtype ${dtype}`,
    "Model code": model_impl,
    "Tensor-parallel ranks": tensor_parallel_size > 1 && whole(tensor_parallel_size),
    Replicas: replicas > 1 && `${replicas}, each with this memory`,
    Abilities: model.abilities.join(", "),
    "Other names": model.names.slice(1).join(", "),
    "In attention": model.attention_transforms.join(", "),
  };
  const given = Object.entries(rows).filter(([, value]) => value);
  const pair = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return element("dl", {}, given.map(pair));
}

function formats({ matrices }) {
  const row = (tag, ...cells) =>
    element("tr", {}, cells.map((cell, index) => element(tag, { class: index < 2 ? "left" : "right" }, cell)));
  const rows = matrices.map(({ format, transforms, expanded_because, count, weights }) => {
    const stored = expanded_because ? `${format} (held as floats: ${expanded_because})` : format;
    return row("td", stored, transforms.join(", ") || "none", whole(count), compact(weights));
  });
  const head = row("th", "Format", "Transforms", "Matrices", "Parameters");
  return rows.length > 0 && element("div", { class: "wide" }, element("table", {}, head, rows));
}
