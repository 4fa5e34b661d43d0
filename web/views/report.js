import { element } from "../dom.js";
import { errorMap, shareMap } from "./heat_map.js";
import { metadataList } from "./metadata.js";
import { sizeBar, tensorTree } from "./tensors.js";

/** A report's elements. Warnings come first, since the rest may be scrolled out of sight. */
export function reportView({ rows = [], warnings = [], detail = [], view = {} }) {
  const drawnBelow = [view.metadata && "Metadata", ...(view.files ?? []).map((file) => file.name)];
  const table = rows.filter(([label]) => !drawnBelow.includes(label));
  const cells = table.flatMap(([label, text]) => [element("dt", {}, label), element("dd", {}, text)]);
  return [
    ...warnings.map((warning) => element("div", { class: "wl-warning" }, warning)),
    view.files && fileTable(view.files),
    table.length && element("dl", { class: "wl-rows" }, cells),
    ...(view.parts ?? []).map(([title, part]) => foldedUntilOpened(title, () => reportView({ ...part, warnings: [] }))),
    view.sizes && sizeBar(view.sizes),
    view.heat_map && errorMap(view.heat_map),
    view.shares && shareMap(view.shares),
    view.metadata?.length && folded(`Metadata (${view.metadata.length})`, metadataList(view.metadata)),
    view.tensors && folded(`${view.tensors.length.toLocaleString("en")} tensors`, tensorTree(view.tensors)),
    !view.tensors && detail.length && folded("Detail", element("pre", {}, detail.join("\n"))),
  ];
}

/** A hash is too long for the table, so it shows when the mouse rests on a name. */
function fileTable(files) {
  const heads = ["File", "Size", "Error"].map((text) => element("span", { class: "wl-faint" }, text));
  const cells = ({ name, size, error, sha256 }) => [name, size, error].map((text) => element("span", { title: `SHA-256 ${sha256}` }, text));
  return element("div", { class: "wl-files" }, heads, files.flatMap(cells));
}

function folded(title, content) {
  return element("details", {}, element("summary", {}, title), content);
}

/** A fold that is drawn when first opened: a hundred reports of Inspect are too much to draw at once. */
function foldedUntilOpened(title, draw) {
  const details = folded(title);
  details.addEventListener("toggle", () => details.append(element("div", {}, draw())), { once: true });
  return details;
}
