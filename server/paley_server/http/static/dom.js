// Builds elements. A string only ever becomes a text node, so no text is read as HTML.

export const byId = (id) => document.getElementById(id);

/** `traits` are attributes, or listeners if they are functions. Children that are false or absent are left out. */
export function element(tag, traits = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(traits)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

export const button = (label, click) => element("button", { type: "button", click }, label);

/** Shows `text` in `node`, or hides the node if there is none. The same text is not announced twice. */
export function say(node, text) {
  node.hidden = !text;
  if (node.textContent !== (text ?? "")) node.textContent = text ?? "";
}

/** A bar filled to a share from 0 to 1. Its number always stands beside it. */
export function bar(share) {
  const node = element("span", { class: "bar", "aria-hidden": true });
  node.style.setProperty("--share", share);
  return node;
}

export function copyButton(text) {
  const node = button("Copy", () => {
    // navigator.clipboard does not exist on plain HTTP, which is how a server on another machine is often reached.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text());
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    node.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    document.removeEventListener("copy", fill);
    setTimeout(() => (node.textContent = "Copy"), 1500);
  });
  return node;
}
