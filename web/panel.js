import { app } from "../../scripts/app.js";
import { element, redraw } from "./dom.js";
import { reportView } from "./views/report.js";

const MARGIN = 6;
const WIDTH = 380;

/** The foot of a node: an editor if it has one, then its report. It scrolls within whatever room the node has. */
export class Panel {
  wantsPreview;
  #node;
  #root;
  #editor;
  #forecast;
  #report = element("div", { class: "wl-report" });
  #alarms = element("div");
  #outcome;
  #isCurrent = false;
  #preview;

  /**
   * A new node is made `roomy` pixels taller than it must be. After that, its size is the user's.
   * One that `forecasts` shows what a run would find, for as long as it has no current report.
   */
  constructor(node, { least = 44, roomy = 70, tool, editor, previewsItsReport = false, forecasts = false }) {
    [this.#node, this.#editor] = [node, editor];
    this.#forecast = forecasts ? element("div", { class: "wl-forecast" }) : undefined;
    this.wantsPreview = previewsItsReport || forecasts || Boolean(editor);
    const content = element("div", { class: "wl-content" }, this.#alarms, tool, editor?.root, this.#forecast, this.#report);
    this.#root = element("div", { class: "wl-panel", style: { "--least": `${least}px` } }, content);
    const options = { serialize: false, hideInPanel: true, margin: MARGIN, getMinHeight: () => least + 2 * MARGIN };
    node.addDOMWidget("weightloom_panel", "weightloom_panel", this.#root, options).serialize = false;
    node.setSize([Math.max(node.size[0], WIDTH), node.computeSize()[1] + roomy]);
    this.#draw();
  }

  /** Replaces the panel of an earlier node with this id, which Vue may go on showing after an undo or a tab switch. */
  replaceStalePanel() {
    if (this.#root.isConnected || this.#node.graph !== app.canvas.graph) return;
    document.querySelector(`[data-node-id="${CSS.escape(this.#node.id)}"] .wl-panel`)?.replaceWith(this.#root);
  }

  showGone(paths, total) {
    const which = paths.length === total ? "what this run saved" : paths.map((it) => it.split("/").at(-1)).join(", ");
    this.#report.classList.toggle("wl-gone", paths.length > 0);
    this.#report.dataset.gone = `Gone, moved or deleted: ${which}.`;
  }

  /** Warnings about the node's files, which hold whether or not it has run. */
  showAlarms(texts) {
    redraw(this.#alarms, texts, () => texts.map((text) => element("div", { class: "wl-warning" }, text)));
  }

  showOutcome(outcome, isCurrent) {
    [this.#outcome, this.#isCurrent] = [outcome, isCurrent];
    this.#draw();
  }

  showPreview(answer) {
    this.#preview = answer;
    this.#editor?.show(answer);
    this.#draw();
  }

  #draw() {
    const { report, failure, waiting, isOld = false } = this.#shown();
    this.#report.classList.toggle("wl-old", isOld);
    redraw(this.#report, [report, failure, waiting], () => [
      failure && element("div", { class: "wl-warning wl-failure" }, failure),
      waiting && element("div", { class: "wl-faint" }, waiting),
      ...(report ? reportView(report) : []),
    ]);
    if (this.#forecast) this.#drawForecast(this.#isCurrent ? {} : (this.#preview ?? {}));
  }

  #drawForecast({ report, error, waiting, is_blocked }) {
    const failure = error ?? (is_blocked && waiting);
    redraw(this.#forecast, [report, failure], () => [
      failure && element("div", { class: "wl-warning" }, failure),
      ...(report ? reportView(report) : []),
    ]);
  }

  #shown() {
    const outcome = this.#outcome;
    if (this.#editor) {
      const isSaidAbove = (text) => this.#editor.root.textContent.includes(text);
      if (!outcome || (outcome.failure && isSaidAbove(outcome.failure))) return {};
      const report = outcome.report && { ...outcome.report, warnings: outcome.report.warnings.filter((it) => !isSaidAbove(it)) };
      return { ...outcome, report, isOld: !this.#isCurrent };
    }
    if (!this.wantsPreview || this.#forecast) return outcome ? { ...outcome, isOld: !this.#isCurrent } : { waiting: "No report until it has run." };
    const { report, error, waiting } = this.#preview ?? {};
    const ran = this.#isCurrent ? outcome : {};
    if (ran.failure) return { failure: ran.failure };
    return report || !ran.report ? { report, failure: error, waiting } : ran;
  }
}

/** The wheel scrolls a panel that has more to show. Anywhere else on it, it moves the graph as usual. */
export function shareTheWheel() {
  const listener = (event) => {
    const content = event.target.closest?.(".wl-content");
    if (!content) return;
    event.stopPropagation();
    const hasMore = (box) => box && box.scrollHeight > box.clientHeight;
    if ([content, event.target.closest(".wl-notes")].some(hasMore) && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    app.canvas.canvas.dispatchEvent(new WheelEvent("wheel", event));
  };
  window.addEventListener("wheel", listener, { capture: true, passive: false });
}
