// Each node has an `order` that ComfyUI works out anew when it loads a graph or makes a prompt. Undo takes a new order
// for an edit, so the next click would add a step that undoes nothing, and forget what could be redone.
import { app } from "../../scripts/app.js";

const graphs = (root, subgraphs) => [root, ...(subgraphs ?? [])];

export const rootGraph = () => app.graph.rootGraph ?? app.graph;

const liveGraphs = () => graphs(rootGraph(), rootGraph().subgraphs?.values());

export const liveNodes = () => liveGraphs().flatMap((graph) => graph.nodes);

/** Notes the nodes' orders in a saved workflow, or else in the open one. Returns a function that restores them. */
export function rememberOrders(saved) {
  const nameOf = (graph, index, node) => `${index && graph.id}:${node.id}`;
  const named = (all) => all.flatMap((graph, index) => (graph.nodes ?? []).map((node) => [nameOf(graph, index, node), node]));
  const nodes = named(saved ? graphs(saved, saved.definitions?.subgraphs) : liveGraphs());
  const orders = new Map(nodes.map(([name, node]) => [name, node.order]));
  return () => {
    if (!nodes.some(([, node]) => node.type?.startsWith?.("Weightloom"))) return;
    for (const [name, node] of named(liveGraphs())) {
      if (Number.isInteger(orders.get(name)) && node.order !== orders.get(name)) node.order = orders.get(name);
    }
  };
}
