import { element, sizeText } from "../dom.js";

const MOST_AT_ONCE = 200;
const byName = new Intl.Collator("en", { numeric: true }).compare;

export function sizeBar(sizes) {
  const colour = (index) => ({ "--colour": `hsl(${210 + 67 * index} 55% 55%)` });
  const label = ([component, encoding, bytes]) => `${component} ${encoding} ${sizeText(bytes)}`;
  const parts = sizes.map((size, index) => element("i", { title: label(size), style: { ...colour(index), flex: size[2] } }));
  const legend = sizes.map((size, index) => element("span", { style: colour(index) }, label(size)));
  return element("div", {}, element("div", { class: "wl-size-bar" }, parts), element("div", { class: "wl-legend" }, legend));
}

/** A searchable tree of tensors. A branch is drawn only when opened, and a search shows only its first matches. */
export function tensorTree(tensors) {
  const all = tensors.map(([key, encoding, shape, bytes]) => ({ key, encoding, shape, bytes, path: key.split(".") }));
  all.sort((one, other) => byName(one.key, other.key));
  const list = element("div", { class: "wl-tree" }, branches(all, 0));
  const search = element("input", { type: "search", placeholder: "Search names and dtypes" });
  search.addEventListener("input", () => {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const found = all.filter((it) => words.every((word) => `${it.key} ${it.encoding}`.toLowerCase().includes(word)));
    list.replaceChildren(...(words.length ? limited(found, (it) => leaf(it, 0)) : branches(all, 0)));
  });
  return element("div", {}, search, list);
}

function limited(items, draw) {
  const rest = items.length - MOST_AT_ONCE;
  const note = rest > 0 ? `${rest} more: search for them` : items.length ? "" : "No match";
  return [...items.slice(0, MOST_AT_ONCE).map(draw), element("div", { class: "wl-faint" }, note)];
}

function branches(tensors, depth) {
  const groups = new Map();
  for (const tensor of tensors) {
    if (!groups.has(tensor.path[depth])) groups.set(tensor.path[depth], []);
    groups.get(tensor.path[depth]).push(tensor);
  }
  return limited([...groups], ([name, members]) => (members.length > 1 ? branch(name, members, depth) : leaf(members[0], depth)));
}

function branch(name, members, depth) {
  const bytes = members.reduce((sum, tensor) => sum + tensor.bytes, 0);
  const node = element("details", {}, element("summary", {}, name, faint(`${members.length} tensors, ${sizeText(bytes)}`)));
  node.addEventListener("toggle", () => node.append(...branches(members, depth + 1)), { once: true });
  return node;
}

function leaf({ path, encoding, shape }, depth) {
  return element("div", { class: "wl-leaf" }, path.slice(depth).join("."), faint(`${encoding} ${shape}`));
}

const faint = (text) => element("span", { class: "wl-faint" }, text);
