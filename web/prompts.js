// A prompt is the graph as the server gets it: `{id: {class_type, inputs}}`, without muted and bypassed nodes.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { rememberOrders, rootGraph } from "./undo.js";

export const MODEL_INPUTS = { WeightloomLoad: "checkpoint", WeightloomLoadProfile: "file", WeightloomBakeLora: "more_loras" };

export const currentTab = () => app.extensionManager.workflow.activeWorkflow;

export const parents = ({ inputs }) => Object.values(inputs).filter(Array.isArray).map(([id]) => id);

const isOurs = (node) => node.class_type?.startsWith("Weightloom");

// Some widgets work out their value when a prompt is made: they take a photo, upload a render, or choose from `{a|b}`.
// Only a run may set them working. Until one of them is edited, we take it to give what it gave the last run.
const lastGiven = new Map();

export async function currentPrompt() {
  const { prompt, skipped } = await plainPrompt();
  for (const { id, name, key } of skipped) if (lastGiven.has(key)) prompt[id].inputs[name] = lastGiven.get(key);
  return prompt;
}

export async function noteWhatWidgetsGave(sent) {
  if (!Object.values(sent).some(isOurs)) return;
  for (const { id, name, key } of (await plainPrompt()).skipped) if (sent[id]) lastGiven.set(key, sent[id].inputs[name]);
}

/** The prompt without calling any `serializeValue`. `graphToPrompt` then never waits, so no run can come between. */
async function plainPrompt() {
  const nodes = rootGraph().nodes.flatMap((node) => node.getInnerNodes?.(new Map()) ?? node);
  const widgets = nodes.flatMap(({ id, widgets = [] }) => widgets.map((widget) => ({ id, widget, work: widget.serializeValue })));
  const working = widgets.filter(({ work }) => work);
  const restoreOrders = rememberOrders();
  let made;
  try {
    for (const { widget } of working) widget.serializeValue = undefined;
    made = app.graphToPrompt();
  } finally {
    for (const { widget, work } of working) widget.serializeValue = work;
  }
  const { output: prompt } = await made.finally(restoreOrders);
  const skipped = working
    .filter(({ id }) => prompt[id] && !isOurs(prompt[id]))
    .map(({ id, widget: { name } }) => ({ id, name, key: JSON.stringify([id, name, prompt[id].inputs[name]]) }));
  return { prompt, skipped };
}

/** A node's ids in a prompt. Inside a subgraph they are paths, one for each use of the subgraph. */
export function idsOf(node, graph = rootGraph()) {
  if (node.graph === graph) return [String(node.id)];
  const uses = graph.nodes.filter((it) => it.subgraph);
  return uses.flatMap((use) => idsOf(node, use.subgraph).map((path) => `${use.id}:${path}`));
}

/** The node and all that leads to it, without titles. */
export function leadingTo(prompt, id) {
  const part = {};
  for (const pending = [id]; pending.length; ) {
    const next = pending.pop();
    if (part[next] || !prompt[next]) continue;
    const inputs = Object.entries(prompt[next].inputs).sort(([one], [other]) => (one < other ? -1 : 1));
    part[next] = { class_type: prompt[next].class_type, inputs: Object.fromEntries(inputs) };
    pending.push(...parents(part[next]));
  }
  return part;
}

/** Everything that a node's result depends on. What was shown for another signature is old. */
export function signature(prompt, id, files) {
  const part = leadingTo(prompt, id);
  return JSON.stringify([part, Object.values(modelNames(part)).flat().map((text) => files?.[text])]);
}

function modelNames(prompt) {
  const texts = (...types) => Object.values(prompt)
    .filter((node) => types.includes(node.class_type))
    .map((node) => node.inputs[MODEL_INPUTS[node.class_type]])
    .filter((text) => text && typeof text === "string");
  return { names: texts("WeightloomLoad", "WeightloomLoadProfile"), lists: texts("WeightloomBakeLora") };
}

/** For each model in the prompt, a text that changes with its files. Nothing, if the server does not answer. */
export async function filesOf(prompt) {
  const request = modelNames(prompt);
  return Object.values(request).flat().length ? (await ask("files", request))?.files : {};
}

/** Whether the server says that a file in the output folder is missing. No drop-down need list the file. */
export async function isGone(path) {
  const folders = path.split("/");
  const query = new URLSearchParams({ filename: folders.pop(), subfolder: folders.join("/") });
  const response = await api.fetchApi(`/view?${query}`, { method: "HEAD", cache: "no-store" }).catch(() => undefined);
  return response?.status === 404;
}

export const ask = (route, request) => answerTo(`/weightloom/${route}`, { method: "POST", body: JSON.stringify(request) });

export async function answerTo(route, options) {
  try {
    return await (await api.fetchApi(route, options)).json();
  } catch {
    return undefined;
  }
}
