// A block of code, with a button that copies it. Colours go by what most languages share, not by their grammars.

import { copyButton, element } from "./dom.js";

const COMMENTS = [
  [/^(py|python3?|sh|bash|zsh|shell|ruby|rb|r|perl|ya?ml|toml|dockerfile|julia)$/, /(?<!\S)#.*/],
  [/^([jt]sx?|(java|type)script|jsonc?|c|cpp|c\+\+|csharp|java|kotlin|go|rust|swift|php)$/, /\/\/.*|\/\*[^]*?\*\//],
  [/^(sql|lua|haskell)$/, /--.*/],
];
const KEYWORDS = `and as async await break case catch class const continue def del do done elif else end enum except
  export extends false False fi finally fn for from func function if impl import in interface is lambda let match mut
  new nil None not null or package pass private pub public raise return static struct switch then throw true True try
  type use var void while with yield SELECT FROM WHERE JOIN ON GROUP ORDER BY INSERT UPDATE DELETE CREATE`;
const KINDS = {
  string: /"""[^]*?"""|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'(?!\w)|`[^`]*`/,
  number: /\b\d[\w.]*/,
  keyword: new RegExp(`\\b(?:${KEYWORDS.split(/\s+/).join("|")})\\b`),
  call: /\b[A-Za-z_]\w*(?=\()/,
};

export function codeBlock(code, language) {
  const caption = element("figcaption", {}, element("span", {}, language), copyButton(() => code));
  const text = element("code", {}, coloured(code, language.toLowerCase()));
  return element("figure", { class: "code" }, caption, element("pre", {}, text));
}

function coloured(code, language) {
  const [, comment] = COMMENTS.find(([names]) => names.test(language)) ?? [];
  if (!comment) return code;
  const kinds = Object.entries({ comment, ...KINDS });
  const pattern = new RegExp(kinds.map(([, kind]) => `(${kind.source})`).join("|"));
  // Splitting gives plain text, then a place for each kind of which one is filled, then plain text again.
  return code.split(pattern).map((text, index) => {
    const place = index % (kinds.length + 1);
    return text && place ? element("span", { class: kinds[place - 1][0] }, text) : text;
  });
}
