// `keep` is the source of truth: a click writes it, and the strips show what the server reads from it.
import { countText, element, redraw, runsOf, sizeText } from "../dom.js";
import { isWired, keepShort, widgetOf, write } from "../widgets.js";

export function stripEditor(node) {
  const [notes, strips, totals] = [element("div", { class: "wl-notes" }), element("div"), element("div", { class: "wl-totals" })];
  const root = element("div", {}, strips, totals, notes);
  keepShort(node, "keep");
  let view;

  function whyLocked() {
    if (isWired(node, "keep")) return "`keep` is wired, so the blocks only show.";
    if (view.listed) return "`as_listed` is on, so type the order into `keep`.";
    return view.stands_for === null && "Mend or empty `keep` to click the blocks.";
  }

  function show({ report, error, waiting }) {
    view = structuredClone(report?.view.strips);
    const stacks = view?.stacks ?? [];
    const outline = stacks.map(({ name, blocks }) => [name, blocks.map((block) => block.number)]);
    redraw(strips, outline, () => outline.flatMap(strip));
    root.classList.toggle("wl-stale", view?.stands_for === null);
    totals.textContent = view?.left ? totalsText(view) : "";
    notes.replaceChildren(
      ...[error, ...(report?.warnings ?? [])].filter(Boolean).map((text) => element("div", { class: "wl-warning" }, text)),
      element("div", { class: "wl-faint" }, waiting ?? view?.waiting, stacks.length > 0 && whyLocked()),
    );
    update();
  }

  function strip([name, numbers], stack) {
    const button = (number, block) => element("button", { onclick: () => toggle(view.stacks[stack], block) }, String(number));
    return [element("div", { class: "wl-faint wl-stack" }, name), element("div", { class: "wl-strip" }, numbers.map(button))];
  }

  /** Updates the buttons in place, since one of them may have the keyboard's focus. */
  function update() {
    const blocks = view?.stacks.flatMap((stack) => stack.blocks) ?? [];
    const most = Math.max(0, ...blocks.map((block) => block.influence ?? 0));
    strips.querySelectorAll("button").forEach((button, index) => {
      const { is_kept, bytes, influence } = blocks[index];
      button.ariaPressed = is_kept;
      button.disabled = Boolean(whyLocked());
      button.title = sizeText(bytes) + (influence === null ? "" : `, influence ${influence.toPrecision(2)}`);
      button.style.setProperty("--influence", most ? Math.sqrt((influence ?? 0) / most) : 0);
    });
  }

  function toggle(stack, index) {
    if (view.stands_for !== widgetOf(node, "keep").value) return; // what was just typed has not been read yet
    const block = stack.blocks[index];
    if (!stack.blocks.some((other) => other.is_kept !== (other === block))) return; // a stack keeps at least one
    block.is_kept = !block.is_kept;
    const pruned = view.stacks.filter(({ blocks }) => blocks.some((it) => !it.is_kept));
    const line = ({ name, blocks }) => (view.needs_names ? `${name}: ` : "") + rangesText(blocks);
    view.stands_for = (pruned.length ? pruned : [stack]).map(line).join("\n");
    write(node, "keep", view.stands_for);
    update();
  }

  return { root, show };
}

function totalsText({ stacks, listed, parameters, left }) {
  const blocks = stacks.flatMap((stack) => stack.blocks);
  if (listed) return `${listed} blocks, ${countText(left.parameters)} parameters, ${sizeText(left.bytes)}`;
  const counted = blocks.length ? `${blocks.filter((block) => block.is_kept).length} of ${blocks.length} blocks, ` : "";
  return `${counted}${countText(left.parameters)} of ${countText(parameters)} parameters, ${sizeText(left.bytes)}`;
}

function rangesText(blocks) {
  const kept = blocks.filter((block) => block.is_kept).map((block) => block.number);
  const runs = runsOf(kept, (number) => number - kept.indexOf(number));
  return runs.map(([, run]) => (run.length > 1 ? `${run[0]}-${run.at(-1)}` : run[0])).join(",");
}
