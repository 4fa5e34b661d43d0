// All that we change in a graph that has been made is a widget's value, and only at the user's hand. Paste, undo and Unpack Subgraph
// restore wires by slot number and compare sizes, so no slot is moved or hidden, and no node is resized.
import { app } from "../../scripts/app.js";
import { after } from "./dom.js";

const STEP = 0.05;

export const widgetOf = (node, name) => node.widgets.find((widget) => widget.name === name);

export const isWired = (node, name) => node.inputs.find((input) => input.name === name)?.link != null;

/** Calls `listener` only for a real change: a Primitive calls its widget's callback whenever a prompt is made. */
export function onNewValue(node, widget, listener) {
  let last = widget.value;
  after(node, "onConfigure", () => (last = widget.value));
  after(widget, "callback", () => {
    if (!Object.is(widget.value, last)) listener();
    last = widget.value;
  });
}

/** Sets a widget's value, as one step of undo. */
export function write(node, name, value) {
  const widget = widgetOf(node, name);
  app.canvas.emitBeforeChange();
  widget.value = value;
  widget.callback?.(value);
  app.canvas.emitAfterChange();
  node.graph?.setDirtyCanvas(true, true);
}

/** Gives the arrows a coarse step without rounding what is typed. A node can declare only one number for both. */
export function separateStepFromRounding(node, widget) {
  const { precision } = widget.options;
  Object.assign(widget.options, { step2: STEP, step: 10 * STEP, round: 0 });

  function showWhole() { // in Vue, what a field shows is what it keeps
    widget.options.precision = Math.max(precision, String(widget.value).split(".")[1]?.length ?? 0);
  }

  after(widget, "callback", () => {
    widget.value = Number(Number(widget.value).toPrecision(12)); // 0.1 + 0.05 is 0.15
    showWhole();
  });
  after(node, "onConfigure", showWhole);
}

/** Holds a text box to a few lines, so that the panel below it gets the node's spare room. */
export function keepShort(node, name, height = 56) {
  Object.assign(widgetOf(node, name).options, { getMinHeight: () => height, getMaxHeight: () => height });
}
