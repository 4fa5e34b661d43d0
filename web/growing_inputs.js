import { after, isWired, widgetOf } from "./dom.js";

const NUMBERS = [1, 2, 3, 4, 5, 6, 7, 8];

/** Shows one free socket after the last that is wired, and only the weights of wired sockets. */
export function growInputs(node) {
  const slotOf = (name) => node.inputs.findIndex((input) => input.name === name);
  const { type, shape } = node.inputs[slotOf("state_dict_8")];

  function update() {
    const before = node.computeSize()[1];
    const last = NUMBERS.findLast((number) => isWired(node, `state_dict_${number}`)) ?? 0;
    for (const number of NUMBERS) {
      const name = `state_dict_${number}`;
      if (number <= last + 1 && slotOf(name) < 0) node.addInput(name, type, { shape });
      if (number > last + 1 && slotOf(name) >= 0) node.removeInput(slotOf(name));
      const weight = widgetOf(node, `weight_${number}`);
      weight.hidden = weight.options.hidden = !isWired(node, name) && !isWired(node, weight.name);
    }
    node.widgets = [...node.widgets]; // the Vue renderer looks again only if the list is new
    const needed = node.computeSize()[1];
    node.setSize([node.size[0], Math.max(needed, node.size[1] + Math.min(0, needed - before))]);
    node.graph?.setDirtyCanvas(true, true);
  }

  // Later, because slots must not move while the editor is still connecting or loading them.
  const schedule = () => setTimeout(update);
  after(node, "onAdded", schedule);
  after(node, "onConfigure", schedule);
  after(node, "onConnectionsChange", schedule);
}
