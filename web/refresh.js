// The one place that decides what a node shows. After any change it works that out anew, from the graph as it stands.
import { app } from "../../scripts/app.js";
import { after } from "./dom.js";
import { carry, checkModels, checkModelsAgain, useFound } from "./models.js";
import { currentOwners } from "./owners.js";
import { ask, currentPrompt, currentTab, filesOf, idsOf, isGone, leadingTo, parents, signature } from "./prompts.js";
import { outcomeOf } from "./runs.js";
import { lostModels } from "./views/lost_models.js";
import { onNewValue } from "./widgets.js";

const DELAY_MS = 80;
const MOST_PREVIEWS = 50;
const panels = new Map();
const previews = new Map(); // promises, by all that the answer depends on
const notice = lostModels(useFound);
let timer;
let round = 0;

export function keepUpToDate(node, panel) {
  after(node, "onAdded", () => panels.set(node, panel));
  after(node, "onRemoved", () => panels.delete(node));
  for (const event of ["onAdded", "onRemoved", "onConfigure", "onConnectionsChange"]) after(node, event, refreshSoon);
  for (const widget of node.widgets) onNewValue(node, widget, refreshSoon);
}

export function refreshSoon() {
  round++;
  clearTimeout(timer);
  timer = setTimeout(refresh, DELAY_MS);
}

/** Refreshes when a node is bypassed or muted, which ComfyUI does not always announce. */
export function watchModes() {
  let modes;
  const look = () => {
    const now = app.canvas.graph?.nodes.map((node) => node.mode).join();
    if (now !== modes) refreshSoon();
    modes = now;
  };
  for (const event of ["keyup", "click"]) window.addEventListener(event, () => setTimeout(look), true);
}

/** Drops the cached previews, for changes that signatures miss: a restarted server, or a finished run. */
export function askAgain() {
  previews.clear();
  checkModelsAgain();
  refreshSoon();
}

async function refresh() {
  const started = round;
  if (!currentTab()) return refreshSoon(); // the editor is still starting
  if (!panels.size) return showModels(checkModels({}));
  for (const panel of panels.values()) panel.replaceStalePanel();
  let whyAbsent = "Muted or bypassed.";
  const prompt = await currentPrompt().catch((error) => {
    whyAbsent = `ComfyUI cannot read this graph: ${error?.message ?? error}`;
    return {};
  });
  const files = await filesOf(prompt);
  if (round !== started) return;
  const owners = currentOwners();
  Promise.resolve(checkModels(prompt, owners, files)).then((it) => round === started && it?.models && showModels(it));
  for (const [node, panel] of panels) {
    const ids = idsOf(node);
    const id = ids.find((it) => prompt[it]);
    const outcome = outcomeOf(owners[id ?? ids[0]]);
    panel.showOutcome(outcome, Boolean(id) && outcome?.signature === signature(prompt, id, files));
    const saved = outcome?.report?.view.saved ?? [];
    Promise.all(saved.map(isGone)).then((gone) => round === started && panel.showGone(saved.filter((_, index) => gone[index]), saved.length));
    if (!panel.wantsPreview) continue;
    const answer = id ? preview(withModelOfUser(prompt, id), id, files) : { waiting: whyAbsent };
    Promise.resolve(answer).then((it) => round === started && panel.showPreview(it));
  }
}

function showModels(answer) {
  notice.show(answer);
  carry(answer.models);
  for (const [node, panel] of panels) {
    panel.showAlarms(answer.warnings.filter(([id]) => idsOf(node).includes(id)).map(([, text]) => text));
  }
}

function preview(prompt, id, files) {
  const users = prompt[id].class_type === "WeightloomSweep" ? usersOf(prompt, id) : {};
  const request = { node: id, graph: { ...users, ...leadingTo(prompt, id) } };
  const key = JSON.stringify([id, signature(prompt, id, files), users]);
  const unanswered = () => {
    previews.delete(key);
    return { waiting: "The server does not answer." };
  };
  if (!previews.has(key)) previews.set(key, ask("preview", request).then((answer) => answer ?? unanswered()));
  if (previews.size > MOST_PREVIEWS + panels.size) previews.delete(previews.keys().next().value);
  return previews.get(key);
}

const hasFields = ({ inputs }) => Object.values(inputs).some((it) => /\{[xy]\}/.test(it));

/** The nodes that a Sweep is wired to, since its values are checked against their inputs, and those with `{x}`. */
function usersOf(prompt, id) {
  const wired = ({ inputs }) => Object.entries(inputs).filter(([, it]) => Array.isArray(it) && it[0] === id);
  const users = Object.entries(prompt).filter(([, node]) => wired(node).length);
  return Object.assign(
    Object.fromEntries(users.map(([name, node]) => [name, { class_type: node.class_type, inputs: Object.fromEntries(wired(node)) }])),
    ...Object.keys(prompt).filter((name) => hasFields(prompt[name])).map((name) => leadingTo(prompt, name)),
  );
}

/** Block Weights with no model of its own is drawn for the first model of the node that it feeds. */
function withModelOfUser(prompt, id) {
  if (prompt[id].class_type !== "WeightloomBlockWeights" || prompt[id].inputs.state_dict || hasFields(prompt[id])) return prompt;
  const user = Object.values(prompt).find((node) => parents(node).includes(id));
  const model = ["base", "state_dict", "state_dict_a", "state_dict_1", "lora_1"].map((name) => user?.inputs[name]).find(Boolean);
  return model ? { ...prompt, [id]: { ...prompt[id], inputs: { ...prompt[id].inputs, state_dict: model } } } : prompt;
}
