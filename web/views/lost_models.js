import { element, redraw } from "../dom.js";

/** A notice above the graph, which lists the models that are not where the workflow has them. */
export function lostModels(useFound) {
  const root = element("div", { class: "wl-lost", role: "status", hidden: true });
  let dismissed;

  function show({ lost, edits }) {
    const found = lost.filter(([, now]) => now).length;
    const dismiss = () => {
      dismissed = JSON.stringify(lost);
      root.hidden = true;
    };
    if (!lost.length) dismissed = undefined;
    root.hidden = !lost.length || dismissed === JSON.stringify(lost);
    if (!root.isConnected) document.body.append(root);
    redraw(root, [lost, edits], () => [
      element("strong", {}, `Weightloom: ${lost.length === 1 ? "a model is" : `${lost.length} models are`} not where this workflow expects`),
      element("ul", {}, lost.map(line)),
      found && element("button", { class: "wl-main", onclick: () => useFound(edits) }, found === 1 ? "Use the found file" : `Use the ${found} found files`),
      element("button", { onclick: dismiss }, "Close"),
    ]);
  }

  return { show };
}

const line = ([name, now]) =>
  element("li", {}, name, element("div", { class: now ? "wl-found" : "wl-faint" }, now ? `Found as ${now}` : "Not found. Put it in a model folder and press R, or pick another."));
