// The text is the source of truth: dragging writes rules into it, and the bars show what the server reads from it.
import { app } from "../../../scripts/app.js";
import { after, element, redraw, runsOf } from "../dom.js";
import { isWired, widgetOf, write } from "../widgets.js";

export function curveEditor(node) {
  const presets = element("select", { title: "Replace all the rules and notes with a preset. Undo brings them back." });
  const status = element("span");
  const plot = element("div", { class: "wl-curve" });
  const names = element("div", { class: "wl-curve-names wl-faint" });
  const root = element("div", {}, plot, names, element("div", { class: "wl-toolbar" }, presets, status));
  Object.assign(widgetOf(node, "rules").options, { getMinHeight: () => 80 });
  let bars = [];
  let presetEnds = {};
  let scale = { low: 0, high: 1 };
  let isStale = false;
  let drag;
  defaultToFullStrength(node);

  const isLocked = () => isWired(node, "rules");

  function draw(bar) {
    const place = (value) => (100 * (value - scale.low)) / (scale.high - scale.low);
    bar.fill.style.bottom = `${place(Math.min(bar.value, 0))}%`;
    bar.fill.style.height = `${place(Math.max(bar.value, 0)) - place(Math.min(bar.value, 0))}%`;
    bar.fill.classList.toggle("wl-mixed", bar.is_mixed);
  }

  function hint() {
    if (!bars.length) return "Connect a model to see its blocks.";
    return isLocked() ? "`rules` is wired, so the bars only show." : "Drag across the bars.";
  }

  function show({ report, error, waiting }) {
    if (drag) return;
    isStale = Boolean(error); // the bars stay while a rule is half typed, faded
    if (!error) drawBars(report?.view.curve.bars ?? []);
    presetEnds = report?.view.curve.presets ?? presetEnds;
    redraw(presets, presetEnds, () => ["Preset", ...Object.keys(presetEnds)].map((name) => new Option(name)));
    presets.disabled = isLocked();
    root.classList.toggle("wl-stale", isStale);
    root.classList.toggle("wl-locked", isLocked());
    status.className = error ? "wl-warning" : "wl-faint";
    status.textContent = error ?? waiting ?? hint();
  }

  function drawBars(given) {
    bars = given.map((bar) => ({ ...bar, fill: element("i") }));
    const values = bars.map((bar) => bar.value);
    scale = { low: Math.floor(Math.min(0, ...values)), high: Math.ceil(Math.max(1, ...values)) };
    const width = (bar) => (isEnd(bar) ? Math.max(1, bars.length / 16) : 1);
    for (const bar of bars) {
      bar.column = element("div", { class: isEnd(bar) && "wl-end", style: { flex: width(bar) } }, bar.fill);
      draw(bar);
    }
    plot.replaceChildren(...bars.map((bar) => bar.column));
    const label = ([group, members]) => element("span", { title: group, style: { flex: members.length * width(members[0]) } }, group);
    names.replaceChildren(...runsOf(bars, (bar) => bar.group).map(label));
  }

  function pointAt(event) {
    const box = plot.getBoundingClientRect();
    const index = Math.max(0, bars.findLastIndex((bar) => bar.column.getBoundingClientRect().left <= event.clientX));
    const height = Math.min(1, Math.max(0, (box.bottom - event.clientY) / box.height));
    return { index, value: scale.low + height * (scale.high - scale.low) };
  }

  function move(event) {
    if (isStale) return;
    const point = pointAt(event);
    const from = drag?.last ?? point;
    const distance = Math.abs(point.index - from.index);
    for (let step = 0; drag && step <= distance; step++) {
      const bar = bars[from.index + step * Math.sign(point.index - from.index)];
      const value = distance ? from.value + ((point.value - from.value) * step) / distance : point.value;
      draw(Object.assign(bar, { value: Number(value.toFixed(2)), is_mixed: false }));
      drag.moved.add(bar);
    }
    if (drag) drag.last = point;
    const { selector, value, is_mixed } = bars[point.index];
    status.textContent = `${selector} = ${Number(value.toFixed(4))}${is_mixed ? " on average" : ""}`;
  }

  function finish() {
    if (!drag) return;
    const moved = bars.filter((bar) => drag.moved.has(bar));
    drag = undefined;
    const isReplaced = (line) => moved.some((bar) => line.match(/^([^=]*)=[^=#]*$/)?.[1].trim() === bar.selector);
    const kept = widgetOf(node, "rules").value.trimEnd().split("\n").filter((line) => !isReplaced(line));
    write(node, "rules", [...kept, ...moved.map(rule)].join("\n").trimStart());
  }

  /** A preset alone covers only the blocks. The layers at either end get what their neighbours do. */
  function choosePreset() {
    if (!presets.selectedIndex) return;
    const [first, last] = presetEnds[presets.value];
    const ends = bars.filter(isEnd).map(({ selector }) => rule({ selector, value: selector === "@entry" ? first : last }));
    write(node, "rules", [presets.value, ...ends].join("\n"));
    presets.selectedIndex = 0; // or choosing it again would be no change
  }

  plot.addEventListener("pointerdown", (event) => {
    if (event.button || isStale || isLocked()) return;
    event.stopPropagation();
    plot.setPointerCapture(event.pointerId);
    drag = { moved: new Set() };
    move(event);
  });
  plot.addEventListener("pointermove", move);
  plot.addEventListener("pointerleave", () => !isStale && !drag && (status.textContent = hint()));
  plot.addEventListener("pointerup", finish);
  plot.addEventListener("pointercancel", finish);
  presets.addEventListener("change", choosePreset);
  return { root, show };
}

/** A `default` of 0.5 suits a share, but would halve a LoRA wherever no rule names a block. Only a first wire changes it. */
function defaultToFullStrength(node) {
  let isFresh = true;
  let isRestoring = false; // ComfyUI wires a pasted node after it has configured it
  after(node, "onConfigure", () => {
    isRestoring = true;
    setTimeout(() => (isRestoring = false));
  });
  after(node, "onConnectionsChange", (side, slot, isConnected, link) => {
    if (side !== LiteGraph.OUTPUT || !isConnected || !link || !isFresh) return;
    isFresh = false;
    const user = node.graph?.getNodeById(link.target_id);
    const isStrength = user?.inputs[link.target_slot]?.name === "strength" || /^WeightloomMerge(Loras|Deltas)$/.test(user?.type);
    if (isStrength && !isRestoring && !app.configuringGraph && widgetOf(node, "default").value === 0.5) write(node, "default", 1);
  });
}

const isEnd = ({ selector }) => selector === "@entry" || selector === "@exit";
const rule = ({ selector, value }) => `${selector} = ${value}`;
