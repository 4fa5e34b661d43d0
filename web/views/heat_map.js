import { element } from "../dom.js";

const percent = (error) => `${Number((100 * error).toPrecision(3))}%`;

/** Blocks run from left to right, and each layer kind has a row. */
export function heatMap({ blocks, kinds, errors }) {
  const worst = errors.flat().reduce((most, error) => Math.max(most, error ?? 0), 0);
  const cells = kinds.flatMap((kind, row) => [
    element("span", { title: kind }, kind),
    ...blocks.map((block, column) => {
      const error = errors[column][row];
      if (error === null) return element("b");
      return element("i", { title: `${block} ${kind}: ${percent(error)}`, style: { "--heat": worst && error / worst } });
    }),
  ]);
  return element(
    "div",
    {},
    element("div", { class: "wl-scroll wl-heat", style: { "--blocks": blocks.length } }, cells),
    element("div", { class: "wl-faint" }, `Blocks from left to right. Full colour is an error of ${percent(worst)}`),
  );
}
