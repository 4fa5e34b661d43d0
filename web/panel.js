import { after, element } from "./dom.js";
import { reportView } from "./views/report.js";

const MARGIN = 6;
const WIDTH = 380;

/** The area at the foot of a node: an editor if it has one, then its report. It keeps the node tall enough. */
export class Panel {
  #node;
  #report = element("div");
  #content = element("div", { class: "wl-content" }, this.#report);
  #height = 0;

  constructor(node) {
    this.#node = node;
    const root = element("div", { class: "wl-panel" }, this.#content);
    const height = () => this.#height;
    const options = { serialize: false, margin: MARGIN, getMinHeight: height, getMaxHeight: height };
    node.addDOMWidget("weightloom_panel", "weightloom_panel", root, options).serialize = false;
    node.setSize([Math.max(node.size[0], WIDTH), node.computeSize()[1]]);

    const observer = new ResizeObserver(() => requestAnimationFrame(() => this.#fit()));
    observer.observe(this.#content);
    after(node, "onRemoved", () => observer.disconnect());
    after(node, "onAdded", () => observer.observe(this.#content));
    after(node, "onExecuted", (output) => output?.weightloom && this.showReport(output.weightloom[0]));
  }

  addEditor(editor) {
    this.#content.prepend(editor);
  }

  showReport(report) {
    this.#report.replaceChildren(...reportView(report));
    this.#report.classList.remove("wl-outdated");
  }

  showFailure(message) {
    this.showReport({});
    if (!this.#content.textContent.includes(message)) this.showReport({ warnings: [message] }); // the editor may say it
  }

  markOutdated() {
    this.#report.classList.add("wl-outdated");
  }

  #fit() {
    if (!this.#content.offsetWidth) return; // off screen or collapsed
    const height = this.#content.offsetHeight && this.#content.offsetHeight + 2 * MARGIN + 2;
    if (height === this.#height) return;
    const node = this.#node;
    const shrinkage = Math.max(0, this.#height - height);
    this.#height = height;
    node.setSize([node.size[0], Math.max(node.size[1] - shrinkage, node.computeSize()[1])]);
    node.graph?.setDirtyCanvas(true, true);
  }
}
