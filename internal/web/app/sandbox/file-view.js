// Shows and saves a guest's file. Its bytes become text, pixels or a download,
// and never a document.
import { h } from "../dom.js";
import { bytes } from "../format.js";
import { empty } from "../parts/states.js";
import { enter, readAtMost } from "./guest.js";

const [mostText, mostImage, mostDownload] = [512 << 10, 16 << 20, 1 << 30];
const mostLines = 10_000;

/** @param {Blob} blob */
async function picture(blob) {
  const bitmap = await createImageBitmap(blob);
  const scale = Math.min(1, 4096 / Math.max(bitmap.width, bitmap.height));
  const canvas = h("canvas", {
    width: Math.ceil(bitmap.width * scale), height: Math.ceil(bitmap.height * scale), role: "img", ariaLabel: `An image of ${bitmap.width} by ${bitmap.height}`,
  });
  canvas.getContext("2d")?.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  return h("div", "image", canvas);
}

/** @param {Uint8Array} data */
function decode(data) {
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[data.subarray(0, 2).join()] ?? "utf-8";
  const text = new TextDecoder(encoding).decode(data);
  return text.includes("\0") ? undefined : text;
}

/**
 * @param {AbortSignal} signal
 * @param {string} id
 * @param {string} path
 */
export async function viewFile(signal, id, path) {
  const isImage = /\.(png|jpe?g|gif|webp|avif|bmp|ico)$/i.test(path);
  const { blob, whole } = await readAtMost(await (await enter(id, signal)).download(path), isImage ? mostImage : mostText);
  if (blob.size === 0) return empty("file", "This file is empty", "");
  const image = isImage && whole && (await picture(blob).catch(() => undefined));
  if (image) return image;
  const text = decode(new Uint8Array(await blob.slice(0, mostText).arrayBuffer()));
  if (text === undefined) return empty("file", "This file cannot be shown", "It is not text or a small image. Download it instead.");
  const lines = text.replace(/\r?\n$/, "").split(/\r?\n/);
  const shown = lines.slice(0, mostLines);
  return [
    h("div", { className: "source", tabIndex: 0, role: "region", ariaLabel: "Contents" },
      h("pre", { className: "numbers", ariaHidden: "true" }, shown.map((_, i) => i + 1).join("\n")), h("pre", "", shown.join("\n"))),
    (!whole || blob.size > mostText || lines.length > mostLines) && h("p", "note padded", "Only the beginning is shown. Download the file for the rest."),
  ];
}

/**
 * @param {string} id
 * @param {string} path
 * @param {number} size As the guest listed it.
 */
export async function saveFile(id, path, size) {
  const tooLarge = new Error(`The dashboard downloads up to ${bytes(mostDownload)}; use \`hutch cp\` for this file.`);
  if (size > mostDownload) throw tooLarge;
  const { blob, whole } = await readAtMost(await (await enter(id)).download(path), mostDownload);
  if (!whole) throw tooLarge;
  const href = URL.createObjectURL(blob);
  h("a", { href, download: path.slice(path.lastIndexOf("/") + 1) }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}
