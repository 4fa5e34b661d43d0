// Before any run, the server describes a node's input from file headers. Nothing is parsed twice, here and there.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { after, hasId } from "./dom.js";

const DELAY_MS = 120;
const watchers = new Map();
let timer;

export function watchPreview(node, show) {
  const watcher = { show, request: undefined };
  const watch = () => {
    watchers.set(node, watcher);
    schedule();
  };
  watch();
  after(node, "onAdded", watch);
  after(node, "onRemoved", () => watchers.delete(node));
  after(node, "onConfigure", schedule);
  after(node, "onConnectionsChange", schedule);
  for (const widget of node.widgets) after(widget, "callback", schedule);
}

function schedule() {
  clearTimeout(timer);
  timer = setTimeout(refresh, DELAY_MS);
}

api.addEventListener("graphChanged", schedule);

async function refresh() {
  if (!watchers.size) return;
  const { output: graph } = await app.graphToPrompt().catch(() => ({}));
  for (const [node, watcher] of graph ? watchers : []) {
    const id = idIn(graph, node);
    const request = id && JSON.stringify({ node: id, graph: leadingTo(graph, id) });
    if (request === watcher.request) continue;
    watcher.request = request;
    (request ? ask(request) : Promise.resolve({})).then((answer) => {
      if (watcher.request === request) watcher.show(answer);
    });
  }
}

async function ask(body) {
  try {
    return await (await api.fetchApi("/weightloom/preview", { method: "POST", body })).json();
  } catch {
    return { error: "The server does not answer." };
  }
}

function idIn(graph, node) {
  return node.graph && Object.keys(graph).find((id) => hasId(node, id) && graph[id].class_type === node.comfyClass);
}

const links = (node) => Object.entries(node.inputs).filter(([, value]) => Array.isArray(value));

function leadingTo(graph, id) {
  const part = { [id]: { ...graph[id], inputs: { ...modelOfUser(graph, id), ...graph[id].inputs } } };
  for (const pending = [id]; pending.length; ) {
    const { inputs } = part[pending.pop()];
    if (inputs.profile && !isSavedProfile(graph, inputs.profile[0])) delete inputs.profile; // it takes a sampler
    for (const [, [parent]] of links({ inputs })) {
      if (!graph[parent] || part[parent]) continue;
      part[parent] = { ...graph[parent], inputs: { ...graph[parent].inputs } };
      pending.push(parent);
    }
  }
  return part;
}

const isSavedProfile = (graph, id) => graph[id]?.class_type === "WeightloomLoadProfile";

/** Block Weights with no model of its own is drawn for the first model of the node that it feeds. */
function modelOfUser(graph, id) {
  if (graph[id].class_type !== "WeightloomBlockWeights") return {};
  const user = Object.values(graph).find((node) => links(node).some(([, [parent]]) => parent === id));
  const model = ["base", "state_dict", "state_dict_a", "state_dict_1"].map((name) => user?.inputs[name]).find(Boolean);
  return model ? { state_dict: model } : {};
}
