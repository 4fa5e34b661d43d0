/** Children that are strings become text nodes, so text from files is never read as HTML. */
export function element(tag, { class: className, style, ...properties } = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  if (className) node.className = className;
  for (const [name, value] of Object.entries(style ?? {})) node.style.setProperty(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

/** Replaces the children only if `data` differs from last time, so that focus, searches and open folds stay. */
export function redraw(parent, data, draw) {
  const text = JSON.stringify(data ?? null);
  if (parent.drawn === text) return;
  parent.drawn = text;
  parent.replaceChildren(...draw().filter(Boolean));
}

/** Calls `listener` after whatever `target[name]` already does. */
export function after(target, name, listener) {
  const before = target[name];
  target[name] = function (...parameters) {
    const result = before?.apply(this, parameters);
    listener(...parameters);
    return result;
  };
}

/** Runs of neighbours with the same key, as `[key, members]`. */
export function runsOf(items, keyOf) {
  const runs = [];
  for (const item of items) {
    if (runs.at(-1)?.[0] === keyOf(item)) runs.at(-1)[1].push(item);
    else runs.push([keyOf(item), [item]]);
  }
  return runs;
}

function scaled(value, units) {
  const power = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  return `${(value / 1000 ** power).toFixed(power ? 2 : 0)}${units[power]}`;
}

export const sizeText = (bytes) => scaled(bytes, [" B", " kB", " MB", " GB", " TB"]);
export const countText = (count) => scaled(count, ["", "k", "M", "B"]);
