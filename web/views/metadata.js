import { element } from "../dom.js";

const LONG = 400; // characters; a longer entry is folded, and is drawn only when it is opened

export function metadataList(entries) {
  const list = element("div", { class: "wl-metadata" }, entries.map((it) => entry(it, "")));
  const search = element("input", { type: "search", placeholder: "Search the metadata" });
  search.addEventListener("input", () => {
    const wanted = search.value.trim().toLowerCase();
    const found = entries.filter((it) => it.join(" ").toLowerCase().includes(wanted));
    list.replaceChildren(...found.map((it) => entry(it, wanted)), found.length ? "" : "No match");
  });
  return element("div", {}, search, list);
}

function entry([name, value], wanted) {
  const at = wanted ? value.toLowerCase().indexOf(wanted) : -1;
  const marked = (from, to) =>
    at < 0
      ? [value.slice(from, to)]
      : [value.slice(from, at), element("mark", {}, value.slice(at, at + wanted.length)), value.slice(at + wanted.length, to)];
  const label = element("span", { class: "wl-faint" }, `${name} `);
  if (value.length <= LONG) return element("div", {}, label, marked(0));
  const from = Math.max(0, at - 40);
  const glimpse = element("summary", {}, label, from ? "…" : "", marked(from, Math.max(at, 0) + wanted.length + 80), "…");
  const whole = element("details", {}, glimpse);
  whole.addEventListener("toggle", () => whole.append(...marked(0)), { once: true });
  return whole;
}
