// The text is the source of truth: dragging writes rules into it, and the bars show what the server reads from it.
import { element, setWidget, widgetOf } from "../dom.js";

export function curveEditor(node) {
  const presets = element("select", { title: "Replace the rules with a preset" });
  const status = element("span", { class: "wl-faint" });
  const plot = element("div", { class: "wl-curve" });
  const names = element("div", { class: "wl-curve-names wl-faint" });
  const root = element("div", {}, plot, names, element("div", { class: "wl-toolbar" }, presets, status));
  widgetOf(node, "rules").options.getMinHeight = () => 100;
  let bars = [];
  let scale = { low: 0, high: 1 };
  let drag;

  function draw(bar) {
    const place = (value) => (100 * (value - scale.low)) / (scale.high - scale.low);
    bar.fill.style.bottom = `${place(Math.min(bar.value, 0))}%`;
    bar.fill.style.height = `${place(Math.max(bar.value, 0)) - place(Math.min(bar.value, 0))}%`;
    bar.fill.classList.toggle("wl-mixed", bar.is_mixed);
  }

  function show({ report, error }) {
    root.classList.toggle("wl-stale", Boolean(error));
    status.className = error ? "wl-warning" : "wl-faint";
    status.textContent = error ?? (report?.view.curve.bars.length ? "Drag across the bars" : "Connect a model to see its blocks");
    if (!report || drag) return;
    const { curve } = report.view;
    presets.replaceChildren(...["Preset", ...curve.presets].map((name) => element("option", {}, name)));
    bars = curve.bars.map((bar) => ({ ...bar, fill: element("i") }));
    const values = bars.map((bar) => bar.value);
    scale = { low: Math.floor(Math.min(0, ...values)), high: Math.ceil(Math.max(1, ...values)) };
    plot.replaceChildren(...bars.map((bar) => element("div", {}, bar.fill)));
    bars.forEach(draw);
    const stacks = [...new Set(bars.map((bar) => bar.stack))];
    const share = (stack) => ({ flex: bars.filter((bar) => bar.stack === stack).length });
    names.replaceChildren(...stacks.map((stack) => element("span", { title: stack, style: share(stack) }, stack)));
  }

  function pointAt(event) {
    const box = plot.getBoundingClientRect();
    const within = (share) => Math.min(1, Math.max(0, share));
    const index = Math.min(bars.length - 1, Math.floor(within((event.clientX - box.left) / box.width) * bars.length));
    return { index, value: scale.low + within((box.bottom - event.clientY) / box.height) * (scale.high - scale.low) };
  }

  function move(event) {
    const point = pointAt(event);
    const from = drag?.last ?? point;
    const distance = Math.abs(point.index - from.index);
    for (let step = 0; drag && step <= distance; step++) {
      const bar = bars[from.index + step * Math.sign(point.index - from.index)];
      const value = distance ? from.value + ((point.value - from.value) * step) / distance : point.value;
      draw(Object.assign(bar, { value: Number(value.toFixed(2)), is_mixed: false, isMoved: true }));
    }
    if (drag) drag.last = point;
    if (root.classList.contains("wl-stale")) return;
    const { selector, value, is_mixed } = bars[point.index];
    status.textContent = `${selector} = ${Number(value.toFixed(4))}${is_mixed ? " on average" : ""}`;
  }

  function finish() {
    if (!drag) return;
    drag = undefined;
    const moved = bars.filter((bar) => bar.isMoved);
    const isReplaced = (line) => moved.some((bar) => line.match(/^([^=]*)=[^=#]*$/)?.[1].trim() === bar.selector);
    const kept = widgetOf(node, "rules").value.trimEnd().split("\n").filter((line) => !isReplaced(line));
    setWidget(node, "rules", [...kept, ...moved.map((bar) => `${bar.selector} = ${bar.value}`)].join("\n").trimStart());
    for (const bar of moved) bar.isMoved = false;
  }

  plot.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    event.stopPropagation();
    plot.setPointerCapture(event.pointerId);
    drag = {};
    move(event);
  });
  plot.addEventListener("pointermove", move);
  plot.addEventListener("pointerup", finish);
  plot.addEventListener("pointercancel", finish);
  presets.addEventListener("change", () => presets.selectedIndex && setWidget(node, "rules", presets.value));
  return { root, show };
}
