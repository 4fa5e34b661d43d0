import { element, runsOf } from "../dom.js";

const MOST_NUMBERS = 10;
const percent = (value) => `${Number((100 * value).toPrecision(3))}%`;

export function errorMap({ blocks, kinds, errors }) {
  return heatMap(blocks, kinds, errors, (worst) => ["The same", `${percent(worst)} apart`]);
}

export function shareMap({ blocks, models, shares }) {
  const fileNames = models.map((name) => name.split("/").slice(-1)[0].replace(/\.\w+$/, ""));
  return heatMap(blocks, new Set(fileNames).size === models.length ? fileNames : models, shares, (most) => ["None", `A share of ${percent(most)}`]);
}

/** One map for each stack: its blocks from left to right, and a row for each of `kinds` that it has a value for. */
function heatMap(blocks, kinds, values, legendEnds) {
  const most = values.flat().reduce((largest, value) => Math.max(largest, Math.abs(value ?? 0)), 0);
  const columns = blocks.map((block, index) => {
    const [, stack = block, number = ""] = block.match(/^(.*)\.(\d+)$/) ?? [];
    return { block, stack, number, values: values[index] };
  });

  function cell({ block, values }, row) {
    if (values[row] === null) return element("b");
    const style = { "--heat": most && Math.abs(values[row]) / most };
    return element("i", { class: values[row] < 0 && "wl-below-zero", title: `${block} ${kinds[row]}: ${percent(values[row])}`, style });
  }

  function map([stack, members]) {
    const every = [1, 2, 5, 10, 20, 50].find((step) => members.length <= step * MOST_NUMBERS) ?? 100;
    const numbers = members.map(({ number }, index) => element("small", {}, index % every ? "" : number));
    const rows = kinds.flatMap((kind, row) =>
      members.some((column) => column.values[row] !== null)
        ? [element("span", { title: kind }, kind), ...members.map((column) => cell(column, row))]
        : [],
    );
    const title = element("strong", { title: stack }, stack);
    return element("div", { class: "wl-heat", style: { "--blocks": members.length } }, title, numbers, rows);
  }

  const [low, high] = legendEnds(most);
  const legend = element("div", { class: "wl-heat-legend" }, low, element("i"), high);
  return element("div", {}, legend, runsOf(columns, (column) => column.stack).map(map));
}
