// ComfyUI gives a removed node's id to the next new one. So each new node also gets a mark, which it keeps through undo.
import { after } from "./dom.js";
import { idsOf } from "./prompts.js";
import { liveNodes } from "./undo.js";

let isOpening = false;

export const whileOpening = (is) => (isOpening = is);

/** The nodes of an opened workflow are left as they are, or it would count as edited. */
export function markIfNew(node) {
  const mark = () => isOpening || (node.properties.weightloom_mark = Math.random().toString(36).slice(2, 10));
  for (const event of ["onAdded", "onConfigure"]) after(node, event, mark);
}

/** For each id that our nodes have in a prompt, a text that no other node has had. */
export function currentOwners() {
  const ours = liveNodes().filter((node) => node.comfyClass?.startsWith("Weightloom"));
  const owner = (node, id) => [id, node.comfyClass, node.properties.weightloom_mark].join(" ");
  return Object.fromEntries(ours.flatMap((node) => idsOf(node).map((id) => [id, owner(node, id)])));
}
