import { element, runsOf } from "../dom.js";

const MOST_NUMBERS = 10;
const percent = (error) => `${Number((100 * error).toPrecision(3))}%`;

/** One map for each stack: its blocks from left to right, and a row for each kind of layer that it has. */
export function heatMap({ blocks, kinds, errors }) {
  const worst = errors.flat().reduce((most, error) => Math.max(most, error ?? 0), 0);
  const columns = blocks.map((block, index) => {
    const [, stack = block, number = ""] = block.match(/^(.*)\.(\d+)$/) ?? [];
    return { block, stack, number, errors: errors[index] };
  });

  function cell({ block, errors }, row) {
    if (errors[row] === null) return element("b");
    return element("i", { title: `${block} ${kinds[row]}: ${percent(errors[row])}`, style: { "--heat": worst && errors[row] / worst } });
  }

  function map([stack, members]) {
    const every = [1, 2, 5, 10, 20, 50].find((step) => members.length <= step * MOST_NUMBERS) ?? 100;
    const numbers = members.map(({ number }, index) => element("small", {}, index % every ? "" : number));
    const rows = kinds.flatMap((kind, row) =>
      members.some((column) => column.errors[row] !== null)
        ? [element("span", { title: kind }, kind), ...members.map((column) => cell(column, row))]
        : [],
    );
    const title = element("strong", { title: stack }, stack);
    return element("div", { class: "wl-heat", style: { "--blocks": members.length } }, title, numbers, rows);
  }

  const legend = element("div", { class: "wl-heat-legend" }, "The same", element("i"), `${percent(worst)} apart`);
  return element("div", {}, legend, runsOf(columns, (column) => column.stack).map(map));
}
