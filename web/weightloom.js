// Every node works without this: the views only show reports, and write into ordinary widgets.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { watchDrops } from "./dropped.js";
import { keepMemories } from "./memory.js";
import { noteFingerprints, saveFingerprints } from "./models.js";
import { markIfNew, whileOpening } from "./owners.js";
import { Panel, shareTheWheel } from "./panel.js";
import { askAgain, keepUpToDate, refreshSoon, watchModes } from "./refresh.js";
import { watchRuns } from "./runs.js";
import { rememberOrders } from "./undo.js";
import { curveEditor } from "./views/curve.js";
import { loraPicker } from "./views/lora_picker.js";
import { stripEditor } from "./views/strip.js";
import { keepShort, separateStepFromRounding } from "./widgets.js";

const PANELS = {
  WeightloomLoad: () => ({ previewsItsReport: true, roomy: 50 }),
  WeightloomBakeLora: (node) => ({ tool: loraPicker(node), least: 70 }),
  WeightloomBlockWeights: (node) => ({ editor: curveEditor(node), least: 140, roomy: 30 }),
  WeightloomPrune: (node) => ({ editor: stripEditor(node), least: 150, roomy: 110 }),
  WeightloomSweep: () => ({ previewsItsReport: true, roomy: 60 }),
  WeightloomSave: () => ({ forecasts: true, roomy: 110 }),
  WeightloomInspect: () => ({ roomy: 300 }),
  WeightloomCompare: () => ({ roomy: 300 }),
  WeightloomFindIngredients: (node) => {
    keepShort(node, "among");
    return { roomy: 260 };
  },
};

let restoreOrders = () => {};

app.registerExtension({
  name: "Weightloom",

  init() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("weightloom.css", import.meta.url).href }));
    shareTheWheel();
    keepMemories();
    watchRuns(refreshSoon);
    watchModes();
    watchDrops(refreshSoon);
    window.addEventListener("focus", refreshSoon); // files are mended in other windows
    api.addEventListener("graphChanged", refreshSoon);
    for (const event of ["reconnected", "execution_success", "execution_error"]) api.addEventListener(event, askAgain);
  },

  setup: saveFingerprints,

  beforeConfigureGraph(workflow) {
    whileOpening(true);
    noteFingerprints(workflow);
    restoreOrders = rememberOrders(workflow);
  },

  afterConfigureGraph() {
    whileOpening(false);
    restoreOrders();
    refreshSoon();
  },

  refreshComboInNodes: askAgain,

  nodeCreated(node) {
    if (!node.comfyClass?.startsWith("Weightloom")) return;
    for (const widget of node.widgets ?? []) if (widget.type === "number" && widget.options.precision) separateStepFromRounding(node, widget);
    markIfNew(node);
    keepUpToDate(node, new Panel(node, PANELS[node.comfyClass]?.(node) ?? {}));
  },
});
