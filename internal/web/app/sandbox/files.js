// The files tab. It asks the guest only when the user acts, so it keeps no sandbox awake.
import { hasStatus } from "../api.js";
import { fill, h } from "../dom.js";
import { bytes, plural, relative } from "../format.js";
import { turns } from "../live.js";
import { button, iconButton } from "../parts/button.js";
import { confirmLoss } from "../parts/dialog.js";
import { searchBox } from "../parts/fields.js";
import { icon } from "../parts/icons.js";
import { empty, explain, loading } from "../parts/states.js";
import { table } from "../parts/table.js";
import { toast, toastError } from "../parts/toast.js";
import { saveFile, viewFile } from "./file-view.js";
import { enter } from "./guest.js";
/** @import { Child, FileEntry } from "../types.js" */

/** @typedef {{ path: string, isFolder: boolean, size: number }} Place */
/** @typedef {Place & { name: string, listed: FileEntry }} Entry */

const mostShown = 500;
const byName = new Intl.Collator(undefined, { numeric: true });

/** Where the user was in each sandbox. @type {Map<string, Place>} */
const places = new Map();

/** @param {string} path */
const folder = (path) => ({ path, isFolder: true, size: 0 });

/**
 * @param {string} parent
 * @param {string} name
 */
const join = (parent, name) => `${parent === "/" ? "" : parent}/${name}`;

/**
 * @param {AbortSignal} signal
 * @param {string} id
 * @param {string} path
 * @returns {Promise<Entry[]>}
 */
async function list(signal, id, path) {
  /** @type {{ entries?: FileEntry[] }} */
  const { entries = [] } = await (await enter(id, signal)).call("filesystem.Filesystem/ListDir", { path });
  return entries.map((listed) => {
    const name = String(listed.name).slice(0, 1000);
    return { name, listed, path: join(path, name), isFolder: listed.type === "FILE_TYPE_DIRECTORY", size: Number(listed.size) || 0 };
  }).sort((a, b) => Number(b.isFolder) - Number(a.isFolder) || byName.compare(a.name, b.name));
}

/**
 * @param {string} id
 * @param {Entry[]} entries
 * @param {(place: Place) => void} go
 */
function folderView(id, entries, go) {
  /** @type {import("../parts/table.js").Column<Entry>[]} */
  const columns = [
    {
      title: "Name",
      look: "lead grow",
      cell: (entry) => h("button", { className: entry.isFolder ? "entry folder" : "entry", onclick: () => go(entry) },
        icon(entry.isFolder ? "folder" : "file"), entry.name, entry.listed.symlinkTarget && h("small", "", ` → ${entry.listed.symlinkTarget}`.slice(0, 1000))),
    },
    { title: "Size", look: "dim", cell: ({ isFolder, size }) => (isFolder ? "–" : bytes(size)) },
    { title: "Mode", look: "wider dim mono", cell: ({ listed }) => String(listed.permissions ?? "").slice(0, 12) },
    { title: "Owner", look: "wide dim clip", cell: ({ listed }) => String(listed.owner ?? "").slice(0, 32) },
    { title: "Modified", look: "wide dim when", cell: ({ listed }) => relative(listed.modifiedTime) },
    { title: "", look: "controls", cell: ({ isFolder, name, path, size }) => !isFolder && iconButton("download", `Download ${name}`, () => saveFile(id, path, size)) },
  ];
  const rows = table(columns, (entry) => entry.name);
  const note = h("div");
  /** @param {string} wanted */
  function filter(wanted) {
    const matching = entries.filter(({ name }) => name.toLowerCase().includes(wanted.toLowerCase()));
    rows.show(matching.slice(0, mostShown));
    rows.element.hidden = matching.length === 0;
    fill(note,
      matching.length === 0 && (wanted ? empty("search", "No name matches", "") : empty("folder", "This folder is empty", "Drop files here to upload them.")),
      matching.length > mostShown && h("p", "note padded", `These are the first ${mostShown} of ${matching.length.toLocaleString()}. Filter to find the rest.`));
  }
  filter("");
  return { element: [rows.element, note], filter };
}

/**
 * Uploads files to a folder, after asking if that would replace any.
 * @param {string} id
 * @param {string} path
 * @param {File[]} files
 * @param {() => void} onDone
 */
async function upload(id, path, files, onDone) {
  const guest = await enter(id);
  /** @type {string[]} */
  const taken = [];
  for (const { name } of files) {
    await guest.call("filesystem.Filesystem/Stat", { path: join(path, name) }).then(() => taken.push(name), (error) => hasStatus(error, 404) || Promise.reject(error));
  }
  const run = async () => {
    try {
      for (const file of files) await guest.upload(join(path, file.name), file);
      toast(`Uploaded ${files.length === 1 ? files[0].name : plural(files.length, "file")}`);
    } finally {
      onDone();
    }
  };
  if (taken.length === 0) return run();
  confirmLoss(`Replace ${plural(taken.length, "file")}?`, `This folder already has ${taken.slice(0, 10).join(", ")}.`, "Replace", run);
}

/**
 * @param {AbortSignal} signal
 * @param {string} id
 */
export function filesTab(signal, id) {
  const [crumbs, tools, content] = [h("nav", { className: "crumbs mono", ariaLabel: "Path" }), h("div", "actions"), h("div", "", loading())];
  const card = h("section", { className: "card files", tabIndex: -1 }, h("header", "bar", crumbs, tools), content);
  const nextTurn = turns(signal);
  const chooser = h("input", { type: "file", multiple: true, hidden: true });
  const uploader = button("Upload", () => chooser.click(), { icon: "upload" });
  let here = places.get(id) ?? folder("");

  /** @param {FileList | null | undefined} chosen */
  async function take(chosen) {
    const [files, into] = [[...(chosen ?? [])], here];
    chooser.value = "";
    if (files.length === 0 || !into.isFolder) return;
    uploader.ariaBusy = "true";
    await upload(id, into.path, files, () => here === into && void go(into)).catch(toastError);
    uploader.ariaBusy = null;
  }

  /**
   * @param {AbortSignal} turn
   * @returns {Promise<[tools: Child, content: Child]>}
   */
  async function load(turn) {
    const { path, isFolder, size } = here;
    if (!isFolder) return [button("Download", () => saveFile(id, path, size), { icon: "download" }), await viewFile(turn, id, path)];
    const view = folderView(id, await list(turn, id, path), go);
    return [[searchBox("Filter files", "", view.filter), uploader], view.element];
  }

  /** @param {Place} place Its path is empty for where commands begin. */
  async function go(place) {
    const turn = nextTurn();
    /** @type {[tools: Child, content: Child]} */
    let loaded;
    try {
      here = place;
      if (!place.path) {
        /** @type {{ entry?: FileEntry }} */
        const { entry } = await (await enter(id, turn)).call("filesystem.Filesystem/Stat", { path: "" });
        here = folder(String(entry?.path ?? "/").slice(0, 4096));
      }
      loaded = await load(turn);
      places.set(id, here);
    } catch (error) {
      loaded = ["", empty("alert", "This cannot be read", explain(error))];
    }
    if (turn.aborted) return;
    const hadFocus = card.contains(document.activeElement);
    const names = here.path.split("/").filter(Boolean);
    fill(crumbs, ["/", ...names].map((name, i) => (i > 0 && i === names.length ? h("strong", { ariaCurrent: "location" }, name)
      : h("button", { onclick: () => go(folder(`/${names.slice(0, i).join("/")}`)) }, name))));
    fill(tools, loaded[0], iconButton("refresh", "Refresh", () => go(here)), chooser);
    fill(content, loaded[1]);
    if (hadFocus) card.focus({ preventScroll: true });
  }

  chooser.onchange = () => take(chooser.files);
  card.ondragover = (event) => {
    event.preventDefault();
    card.classList.toggle("dropping", here.isFolder);
  };
  card.ondragleave = () => card.classList.remove("dropping");
  card.ondrop = (event) => {
    event.preventDefault();
    card.classList.remove("dropping");
    if ([...(event.dataTransfer?.items ?? [])].some((item) => item.webkitGetAsEntry()?.isDirectory)) toastError("Only files can be dropped; use `hutch cp` for a folder.");
    else void take(event.dataTransfer?.files);
  };
  void go(here);
  return card;
}
