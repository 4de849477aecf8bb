// Markdown within a paragraph: code, links and emphasis. Whatever is not recognized stays as it was written.

import { element } from "./dom.js";

const DEEPEST = 8;
const LINKABLE = /^(https?:\/\/|mailto:)/i;
// Spans are bounded, so that a model that repeats one mark without end cannot freeze the page.
const SPANS = new RegExp(
  [
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>.{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /(?<math>\\\(.{1,1000}?\\\)|\\\[.{1,1000}?\\\]|\$\$.{1,1000}?\$\$)/,
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<image>!)?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /<(?<bracketed>(?:https?:\/\/|mailto:)[^\s<>]{1,2000})>/,
    /\b(?<bare>https?:\/\/(?:[^\s<>()]|\([^\s<>()]{0,200}\)){1,2000}(?<![.,:;!?'"*_\]]))/,
    // No emphasis opens inside a word, which leaves 2*3*4 and x**2 alone.
    /(?<![\w*])\*\*(?<strong>\S.{0,1000}?)(?<!\s)\*\*(?!\*)/,
    /(?<![\w*])\*(?![\s*])(?<starred>(?:\*\*[^*]{1,200}\*\*|[^*]){1,1000}?)(?<!\s)\*(?!\*)/,
    /(?<!\w)_(?<underscored>[^\s_][^_]{0,1000})(?<!\s)_(?!\w)/,
    /~~(?<struck>[^\s~][^~]{0,1000})~~/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gs",
);

/** Strings and elements. */
export function inline(text, depth = 0) {
  if (depth > DEEPEST) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPANS)) {
    nodes.push(text.slice(end, match.index), span(match, depth));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span(match, depth) {
  const { code, math, escaped, image, label, target, bracketed, bare, strong, starred, underscored, struck } =
    match.groups;
  if (code) return element("code", {}, code.replace(/^ (.+) $/s, "$1"));
  if (math || escaped) return math ?? escaped;
  const href = target ?? bracketed ?? bare;
  if (!href) {
    const tag = strong ? "strong" : struck ? "del" : "em";
    return element(tag, {}, inline(strong ?? struck ?? starred ?? underscored, depth + 1));
  }
  if (!LINKABLE.test(href)) return match[0];
  // An image becomes a link: loading it would tell its host whatever the model put in the address.
  const words = label && !/https?:|mailto:/.test(label) ? inline(label, depth + 1) : label || href;
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, image && "Image: ", words);
}
