// `more_loras` is the source of truth: picking a LoRA adds a line to it.
import { element } from "../dom.js";
import { isWired, keepShort, widgetOf, write } from "../widgets.js";

export function loraPicker(node) {
  const prompt = () => new Option("Add another LoRA", "");
  const select = element("select", { class: "wl-wide" }, prompt());
  keepShort(node, "more_loras", 84);

  function list() {
    const [models] = LiteGraph.registered_node_types.WeightloomLoad.nodeData.input.required.checkpoint;
    const loras = isWired(node, "more_loras") ? [] : models.filter((name) => name.startsWith("loras/"));
    select.replaceChildren(prompt(), ...loras.map((name) => new Option(name.slice("loras/".length))));
  }

  for (const event of ["pointerenter", "focus"]) select.addEventListener(event, list);
  select.addEventListener("change", () => {
    write(node, "more_loras", `${widgetOf(node, "more_loras").value.trimEnd()}\n${select.value} = 1`.trimStart());
    select.selectedIndex = 0;
  });
  return select;
}
