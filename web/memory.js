// What we remember of each tab: its runs, their outcomes, and what it was opened from. It is kept through a reload.
import { app } from "../../scripts/app.js";
import { currentTab } from "./prompts.js";

const KEY = "Weightloom.memory";
const MOST_CHARACTERS = 2_000_000; // ComfyUI needs the rest of the storage

const copyOf = (value) => JSON.parse(JSON.stringify(value));
const byTab = new WeakMap();
const waiting = new Set(JSON.parse(sessionStorage.getItem(KEY) ?? "[]")); // for their tabs to be opened again

/** `outcomes` are by owner, and `jobs` by prompt id. */
export function memoryOf(tab = currentTab()) {
  const kept = [...waiting].find((it) => it.path === tab.path && it.workflowId === tab.activeState?.id);
  if (waiting.delete(kept)) byTab.set(tab, kept.memory);
  if (!byTab.has(tab)) byTab.set(tab, { outcomes: {}, jobs: {} });
  return byTab.get(tab);
}

export const restoredMemories = () => [...waiting].map((it) => it.memory);

export function keepMemories() {
  const tabs = app.extensionManager.workflow;
  tabs.$onAction?.(({ name, args: [tab], after }) => {
    if (name === "saveAs") after(({ path }) => byTab.set(tabs.getWorkflowByPath(path), copyOf({ ...memoryOf(tab), jobs: {} })));
  });
  window.addEventListener("pagehide", () => {
    const seen = tabs.openWorkflows.filter((tab) => byTab.has(tab));
    const all = seen.map((tab) => ({ path: tab.path, workflowId: tab.activeState?.id, memory: copyOf(byTab.get(tab)) }));
    all.push(...[...waiting].filter(({ path }) => tabs.openWorkflows.some((tab) => tab.path === path && !byTab.has(tab))));
    dropLargestReports(all.map((it) => it.memory.outcomes));
    sessionStorage.setItem(KEY, JSON.stringify(all));
  });
}

function dropLargestReports(groups) {
  const sized = groups.flatMap((group) => Object.keys(group).map((owner) => ({ group, owner, size: JSON.stringify(group[owner]).length })));
  let room = MOST_CHARACTERS;
  for (const { group, owner, size } of sized.sort((one, other) => one.size - other.size)) {
    if ((room -= size) < 0) delete group[owner];
  }
}
