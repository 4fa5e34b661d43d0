// A run that stops must not leave the reports of an earlier one looking like its own.
import { api } from "../../scripts/api.js";
import { after, hasId } from "./dom.js";

const panels = new Map();
let cached = [];

export function watchFailures(node, panel) {
  panels.set(node, panel);
  after(node, "onAdded", () => panels.set(node, panel));
  after(node, "onRemoved", () => panels.delete(node));
}

function stopped({ detail }) {
  const done = [...cached, ...detail.executed];
  for (const [node, panel] of panels) {
    const isCause = node.comfyClass === detail.node_type && hasId(node, detail.node_id);
    if (isCause && detail.exception_message) panel.showFailure(detail.exception_message.trim());
    else if (!done.some((id) => hasId(node, id))) panel.markOutdated();
  }
}

api.addEventListener("execution_cached", ({ detail }) => (cached = detail.nodes));
api.addEventListener("execution_error", stopped);
api.addEventListener("execution_interrupted", stopped);
