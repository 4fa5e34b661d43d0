import { element } from "../dom.js";
import { heatMap } from "./heat_map.js";
import { sizeBar, tensorTree } from "./tensors.js";

const MOST_ROWS = 7;

export function reportView({ rows = [], warnings = [], detail = [], view = {} }) {
  const more = rows.slice(MOST_ROWS);
  const lines = view.tensors ? [] : detail;
  return [
    rows.length && table(rows.slice(0, MOST_ROWS)),
    ...warnings.map((warning) => element("div", { class: "wl-warning" }, warning)),
    view.sizes && sizeBar(view.sizes),
    view.heat_map && heatMap(view.heat_map),
    more.length + lines.length &&
      folded("Detail", more.length ? table(more) : "", element("pre", { class: "wl-scroll" }, lines.join("\n"))),
    view.tensors && folded(`${view.tensors.length.toLocaleString("en")} tensors`, tensorTree(view.tensors)),
  ].filter(Boolean);
}

function table(rows) {
  const cells = rows.flatMap(([label, text]) => [element("dt", {}, label), element("dd", {}, text)]);
  return element("dl", { class: "wl-rows" }, cells);
}

function folded(title, ...content) {
  return element("details", {}, element("summary", {}, title), ...content);
}
