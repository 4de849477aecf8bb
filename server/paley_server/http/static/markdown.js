// Markdown's blocks, as models write them. Text may end anywhere, since an answer is shown while it arrives.

import { codeBlock } from "./code.js";
import { element } from "./dom.js";
import { inline } from "./inline.js";

const DEEPEST = 12;
const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const ALIGNMENT = /^:?-+:?$/;

// Each reads the block that starts at a line. It gives the line after it and a function that builds it, or nothing.
const READERS = [fence, heading, rule, quote, list, table];
const sources = new WeakMap();

/** Blocks whose text has not changed are left in place, and so keep their selection, focus and scrolling. */
export function renderMarkdown(container, text) {
  const found = blocks(text.split(/\r?\n/), 0);
  found.forEach(({ source, build }, index) => {
    const old = container.children[index];
    if (old && sources.get(old) === source) return;
    const node = build();
    sources.set(node, source);
    if (old) old.replaceWith(node);
    else container.append(node);
  });
  while (container.children.length > found.length) container.lastChild.remove();
}

function blocks(lines, depth) {
  const found = [];
  for (let at = nextFilled(lines, 0); at < lines.length; ) {
    const { end, build } = special(lines, at, depth) ?? paragraph(lines, at, depth);
    found.push({ source: lines.slice(at, end).join("\n"), build });
    at = nextFilled(lines, end);
  }
  return found;
}

function special(lines, at, depth) {
  if (depth > DEEPEST) return null;
  for (const read of READERS) {
    const block = read(lines, at, depth);
    if (block) return block;
  }
  return null;
}

const nested = (lines, depth) => blocks(lines, depth + 1).map((block) => block.build());
const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, most) => line.slice(Math.min(indentOf(line), most));
const nextFilled = (lines, from) => runEnd(lines, from, (line) => !line.trim());

function runEnd(lines, from, belongs) {
  let end = from;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

function paragraph(lines, at, depth) {
  const end = runEnd(lines, at + 1, (line, index) => line.trim() && !special(lines, index, depth));
  return { end, build: () => element("p", { dir: "auto" }, inline(lines.slice(at, end).join("\n"))) };
}

function fence(lines, at) {
  const [, indent, marks, language] = lines[at].match(FENCE) ?? [];
  if (!marks) return null;
  const closing = new RegExp(`^ {0,${indent.length + 3}}${marks[0]}{${marks.length},}\\s*$`);
  const last = runEnd(lines, at + 1, (line) => !closing.test(line));
  const code = lines.slice(at + 1, last).map((line) => dedent(line, indent.length));
  return { end: last + 1, build: () => codeBlock(code.join("\n"), language) };
}

function heading(lines, at) {
  const [, marks, text] = lines[at].match(HEADING) ?? [];
  // The page's own headings rank above an answer's.
  return marks && { end: at + 1, build: () => element(`h${Math.min(marks.length + 1, 6)}`, {}, inline(text)) };
}

function rule(lines, at) {
  return RULE.test(lines[at]) && { end: at + 1, build: () => element("hr") };
}

function quote(lines, at, depth) {
  const end = runEnd(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at && { end, build: () => element("blockquote", {}, nested(inner, depth)) };
}

function list(lines, at, depth) {
  const [marker, , start] = lines[at].match(ITEM) ?? [];
  if (!marker) return null;
  const items = [];
  let end = at;
  for (let next = at; next < lines.length; next = nextFilled(lines, end)) {
    const [marker, indent, number] = lines[next].match(ITEM) ?? [];
    if (!marker || !number !== !start || RULE.test(lines[next])) break;
    end = runEnd(lines, next + 1, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const rest = lines.slice(next + 1, end);
    const margin = Math.min(marker.length, indentOf(rest.find((line) => line.trim()) ?? ""));
    items.push({ number, lines: [lines[next].slice(marker.length), ...rest.map((line) => dedent(line, margin))] });
  }
  // Items keep the numbers that the model gave them, unless it gave them all the same one.
  const numbered = items.some((item) => item.number !== start);
  const entry = (item) => element("li", numbered ? { value: item.number } : {}, nested(item.lines, depth));
  return { end, build: () => element(start ? "ol" : "ul", start ? { start } : {}, items.map(entry)) };
}

function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function table(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const columns = cells(lines[at + 1]);
  if (!columns.every((column) => ALIGNMENT.test(column))) return null;
  const end = runEnd(lines, at + 2, (line) => line.includes("|"));
  const side = (column = "") => (!column.endsWith(":") ? "left" : column.startsWith(":") ? "center" : "right");
  const row = (tag, line) => {
    const filled = cells(line).map((cell, index) => element(tag, { class: side(columns[index]) }, inline(cell)));
    return element("tr", {}, filled);
  };
  const build = () => {
    const rows = [row("th", lines[at]), ...lines.slice(at + 2, end).map((line) => row("td", line))];
    return element("div", { class: "wide" }, element("table", {}, rows));
  };
  return { end, build };
}
