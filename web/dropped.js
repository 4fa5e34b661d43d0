// ComfyUI opens a dropped model's workflow. We also keep its recipe, so that each Load can be checked against it.
import { app } from "../../scripts/app.js";
import { memoryOf } from "./memory.js";
import { lastOpened } from "./models.js";

const HEADER_BYTES = 4 * 2 ** 20; // as much as ComfyUI reads
const TEXT = 8; // a type of GGUF's entries

export function watchDrops(changed) {
  const handleFile = app.handleFile;
  app.handleFile = async function (file, ...rest) {
    if (/\.gguf$/i.test(file.name)) file = await asSafetensors(file).catch(() => file);
    const openedBefore = lastOpened;
    const result = await handleFile.call(this, file, ...rest);
    const memory = memoryOf();
    if (lastOpened !== openedBefore) memory.origin = lastOpened; // it may have taken the place of an open tab
    const recipe = /\.(safetensors|sft)$/i.test(file.name) && (await recipeIn(file).catch(() => undefined));
    if (recipe) memory.origin = { record: { models: recipe.models, sources: recipe.sources }, isRecipe: true };
    changed();
    return result;
  };
}

async function recipeIn(file) {
  const head = await file.slice(0, HEADER_BYTES).arrayBuffer();
  const text = new TextDecoder().decode(new Uint8Array(head, 8, new DataView(head).getUint32(0, true)));
  return JSON.parse(JSON.parse(text).__metadata__.weightloom);
}

// ComfyUI reads no GGUF, so it gets a safetensors header with the same texts. We write those before all other entries.
async function asSafetensors(file) {
  const head = new DataView(await file.slice(0, HEADER_BYTES).arrayBuffer());
  let position = 24;
  const number = (size) => head.getUint32((position += size) - size, true);
  const text = (size = number(8)) => new TextDecoder().decode(new Uint8Array(head.buffer, (position += size) - size, size));
  const entries = [];
  for (let name = text(); number(4) === TEXT; name = text()) entries.push([name, text()]);
  if (!entries.some(([name]) => name === "prompt")) return file;
  const json = new Blob([JSON.stringify({ __metadata__: Object.fromEntries(entries) })]);
  return new File([BigUint64Array.of(BigInt(json.size)), json], file.name.replace(/gguf$/i, "safetensors"));
}
