// The images that go with the next message: picked, pasted or dropped.

import { byId, element, say } from "./dom.js";

// Every request carries all of the conversation's images, so a camera's photo would soon pass the limit on a body.
const MOST_BYTES = 512 * 1024;
const LONGEST_SIDE = 1536;
const SENT_AS_THEY_ARE = ["image/png", "image/jpeg"];

let images = [];

export const attached = () => images;

export function setAttached(list) {
  images = list;
  const thumbnails = images.map((image) => {
    const click = () => {
      setAttached(images.filter((other) => other !== image));
      byId("message").focus();
    };
    const traits = { type: "button", "aria-label": `Remove ${image.name}`, click };
    return element("button", traits, element("img", { src: image.url, alt: "" }));
  });
  byId("attachments").replaceChildren(...thumbnails);
  say(byId("image-problem"), null);
}

export function allowImages(allowed) {
  byId("attach").hidden = !allowed;
}

async function add(files) {
  if (byId("attach").hidden) return say(byId("image-problem"), "This model does not read images.");
  const unread = [];
  for (const file of files) {
    const url = await dataUrl(file).catch(() => null);
    if (url) setAttached([...images, { name: file.name, url }]);
    else unread.push(file.name);
  }
  if (unread.length) say(byId("image-problem"), `This browser cannot read ${unread.join(", ")} as an image.`);
}

async function dataUrl(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size > MOST_BYTES || !SENT_AS_THEY_ARE.includes(file.type)) return asJpeg(bitmap);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}

function asJpeg(bitmap) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = element("canvas", { width, height });
  const pen = canvas.getContext("2d");
  pen.fillStyle = "white"; // what is transparent would turn black
  pen.fillRect(0, 0, width, height);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

function take(event, transfer) {
  // Office programs copy a picture of the text along with the text.
  if (!transfer.files.length || (event.type === "paste" && transfer.types.includes("text/plain"))) return;
  event.preventDefault();
  add([...transfer.files]);
}

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  add([...target.files]);
  target.value = "";
});
byId("message").addEventListener("paste", (event) => take(event, event.clipboardData));
byId("chat").addEventListener("drop", (event) => take(event, event.dataTransfer));
byId("chat").addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
