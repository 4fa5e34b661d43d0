// A workflow carries its models' fingerprints, as a saved model's recipe does. By them, the server finds renamed files.
import { app } from "../../scripts/app.js";
import { memoryOf } from "./memory.js";
import { ask, currentTab, MODEL_INPUTS, parents } from "./prompts.js";
import { liveNodes, rootGraph } from "./undo.js";
import { write } from "./widgets.js";

const FORMAT = 1;
let carried; // by the open workflow
let last = {};
export let lastOpened;

export function noteFingerprints(workflow) {
  carried = workflow.weightloom;
  lastOpened = { record: carried };
}

/** They go beside the graph's own entries, where undo does not look. */
export function saveFingerprints() {
  const { serialize } = rootGraph();
  rootGraph().serialize = function (...options) {
    return { ...serialize.apply(this, options), ...(carried && { weightloom: carried }) };
  };
}

export function carry(models) {
  carried = Object.keys(models).length ? { format: FORMAT, models } : undefined;
  const activeState = currentTab().activeState;
  if (activeState?.id === rootGraph().id) activeState.weightloom = carried; // this is what Ctrl+S writes
}

/** The server's comparison of the models with those that the tab was opened with. */
export function checkModels(prompt, owners, files) {
  const graph = namingModels(prompt);
  if (!Object.keys(graph).length) return { lost: [], edits: [], warnings: [], models: {} };
  const origin = (memoryOf().origin ??= { record: currentTab().activeState?.weightloom });
  if (!origin.graph) Object.assign(origin, { graph, owners });
  const before = Object.fromEntries(Object.entries(origin.graph).filter(([id]) => origin.owners[id] === owners[id]));
  const request = { graph, before, record: origin.record, is_recipe: origin.isRecipe };
  const key = JSON.stringify([request, files]);
  if (key !== last.key) last = { key, answer: ask("models", { ...request, carried }) };
  return last.answer;
}

export function checkModelsAgain() {
  last = {};
}

/** Goes by a widget's text and not by its node, since a Primitive or a subgraph may hold the same value. */
export function useFound(edits) {
  const texts = new Map(edits);
  app.canvas.emitBeforeChange();
  const ours = liveNodes().filter((node) => node.subgraph || /^(Weightloom(Load|Sweep|BakeLora)|Primitive)/.test(node.type));
  const changes = ours.flatMap((node) => (node.widgets ?? []).map(({ name, value }) => [node, name, texts.get(value)]));
  for (const [node, name, text] of changes) if (text) write(node, name, text);
  app.canvas.emitAfterChange();
}

/** The inputs that name models, and the nodes that are wired into those. */
function namingModels(prompt) {
  const graph = {};
  for (const [id, { class_type, inputs }] of Object.entries(prompt)) {
    const name = MODEL_INPUTS[class_type];
    if (!inputs[name]) continue;
    graph[id] = { class_type, inputs: { [name]: inputs[name] } };
    for (const parent of parents(graph[id])) graph[parent] = { class_type: prompt[parent].class_type, inputs: prompt[parent].inputs };
  }
  return graph;
}
