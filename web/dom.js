/** Children that are strings become text nodes, so text from files is never read as HTML. */
export function element(tag, { class: className, style, ...properties } = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  if (className) node.className = className;
  for (const [name, value] of Object.entries(style ?? {})) node.style.setProperty(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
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

export function widgetOf(node, name) {
  return node.widgets.find((widget) => widget.name === name);
}

export function isWired(node, name) {
  return node.inputs.find((input) => input.name === name)?.link != null;
}

/** Whether `id`, as a queued graph has it, is this node's. Inside a subgraph it is a path. */
export function hasId(node, id) {
  const isInRoot = node.graph === (node.graph?.rootGraph ?? node.graph);
  return isInRoot ? String(id) === String(node.id) : String(id).endsWith(`:${node.id}`);
}

export function setWidget(node, name, value) {
  const widget = widgetOf(node, name);
  widget.value = value;
  widget.callback?.(value);
  node.graph?.setDirtyCanvas(true, true);
}

function scaled(value, units) {
  const power = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  return `${(value / 1000 ** power).toFixed(power ? 2 : 0)}${units[power]}`;
}

export const sizeText = (bytes) => scaled(bytes, [" B", " kB", " MB", " GB", " TB"]);
export const countText = (count) => scaled(count, ["", "k", "M", "B"]);
