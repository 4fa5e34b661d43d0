import { after, countText, element, isWired, setWidget, sizeText, widgetOf } from "../dom.js";

/** The blocks of a stack, to click. It writes `keep` and `stack`, and follows them when they are typed. */
export function stripEditor(node) {
  const root = element("div");
  let strip;
  let measured;
  let refusal;

  function draw() {
    const stack = strip.stacks.find((it) => it.name === strip.chosen);
    const choices = strip.stacks.map((it) => new Option(`${it.name} (${it.blocks.length})`, it.name, false, it === stack));
    const menu = element("select", { title: "The stack to prune" }, stack ? [] : [new Option("Choose a stack")], choices);
    menu.addEventListener("change", () => {
      setWidget(node, "stack", menu.value);
      setWidget(node, "keep", "");
    });
    root.replaceChildren(...(strip.stacks.length > 1 ? [menu] : []), ...(stack ? blocksOf(stack) : []));
    if (refusal) root.append(element("div", { class: "wl-warning" }, refusal));
  }

  function blocksOf({ blocks }) {
    const listed = parseRanges(widgetOf(node, "keep").value);
    const isKept = ({ number }) =>
      listed.length ? listed.some(([low, high]) => low <= number && number <= high) : !strip.picked || strip.picked.includes(number);
    const most = Math.max(0, ...Object.values(strip.influence));
    const buttons = blocks.map((block) => {
      const influence = strip.influence[block.number];
      const title = sizeText(block.bytes) + (influence === undefined ? "" : `, influence ${influence.toPrecision(2)}`);
      const style = { "--influence": most ? Math.sqrt((influence ?? 0) / most) : 0 };
      const button = element("button", { title, style }, String(block.number));
      button.ariaPressed = isKept(block);
      button.addEventListener("click", () => {
        const kept = blocks.filter((other) => isKept(other) !== (other === block));
        if (kept.length) setWidget(node, "keep", rangesText(kept.map((it) => it.number)));
        draw();
      });
      return button;
    });
    const left = (field) => blocks.reduce((sum, block) => sum - (isKept(block) ? 0 : block[field]), strip[field]);
    const totals =
      `${blocks.filter(isKept).length} of ${blocks.length} blocks, ` +
      `${countText(left("parameters"))} of ${countText(strip.parameters)} parameters, ${sizeText(left("bytes"))}`;
    return [element("div", { class: "wl-strip" }, buttons), element("div", { class: "wl-totals" }, !refusal && totals)];
  }

  function show({ report }) {
    const fresh = report?.view.strip;
    refusal = report?.warnings?.[0];
    // A profile that comes from a sampler is known only from the last run. It holds while the model stays the same.
    const isSameModel = fresh && fresh.chosen === measured?.chosen && fresh.parameters === measured.parameters;
    const isUnmeasured = isSameModel && !Object.keys(fresh.influence).length && isWired(node, "profile");
    strip = isUnmeasured ? { ...fresh, influence: measured.influence, picked: measured.picked } : fresh;
    if (strip) draw();
    else root.replaceChildren();
  }

  after(node, "onExecuted", (output) => {
    measured = output?.weightloom?.[0].view.strip;
    if (measured) show({ report: { view: { strip: measured } } });
  });
  return { root, show };
}

function parseRanges(text) {
  return [...text.matchAll(/(\d+)(?:\s*[-–]\s*(\d+))?/g)].map(([, low, high]) => [Number(low), Number(high ?? low)]);
}

function rangesText(numbers) {
  const starts = numbers.filter((number) => !numbers.includes(number - 1));
  const ends = numbers.filter((number) => !numbers.includes(number + 1));
  return starts.map((start, index) => (start === ends[index] ? start : `${start}-${ends[index]}`)).join(",");
}
