// ComfyUI opens a dropped model's workflow. We also keep its recipe, so that each Load can be checked against it.
import { app } from "../../scripts/app.js";
import { currentTab } from "./prompts.js";

const HEADER_BYTES = 4 * 2 ** 20; // as much as ComfyUI reads
const sources = new WeakMap(); // by tab

export const recipeSources = () => sources.get(currentTab());

export function watchDrops(changed) {
  const handleFile = app.handleFile;
  app.handleFile = async function (file, ...rest) {
    const result = await handleFile.call(this, file, ...rest);
    const tab = currentTab();
    const recipe = /\.(safetensors|sft)$/i.test(file.name) && (await recipeIn(file).catch(() => undefined));
    if (recipe) sources.set(tab, recipe.sources);
    changed();
    return result;
  };
}

async function recipeIn(file) {
  const head = await file.slice(0, HEADER_BYTES).arrayBuffer();
  const text = new TextDecoder().decode(new Uint8Array(head, 8, new DataView(head).getUint32(0, true)));
  return JSON.parse(JSON.parse(text).__metadata__.weightloom);
}
