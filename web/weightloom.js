// Every node works without this: the views only show reports, and write into ordinary widgets.
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { watchFailures } from "./failures.js";
import { growInputs } from "./growing_inputs.js";
import { Panel } from "./panel.js";
import { watchPreview } from "./previews.js";
import { curveEditor } from "./views/curve.js";
import { stripEditor } from "./views/strip.js";

const EDITORS = { WeightloomBlockWeights: curveEditor, WeightloomPrune: stripEditor };

app.registerExtension({
  name: "Weightloom",

  init() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("weightloom.css", import.meta.url).href }));
  },

  nodeCreated(node) {
    if (!node.comfyClass?.startsWith("Weightloom")) return;
    if (node.widgets?.some((widget) => widget.name === "weight_8")) growInputs(node);

    const panel = new Panel(node);
    if (node.comfyClass === "WeightloomLoad") {
      watchPreview(node, ({ report, error }) => panel.showReport(report ?? { warnings: error ? [error] : [] }));
      return;
    }
    watchFailures(node, panel);
    if (node.comfyClass in EDITORS) {
      const editor = EDITORS[node.comfyClass](node);
      panel.addEditor(editor.root);
      watchPreview(node, editor.show);
    }
  },
});
