// Stacked bars, one for each day. The table of days has the same figures for those who cannot see them.
import { h } from "./dom.js";
import { count, utcDay } from "./format.js";

/** Each of the `series` is a label, a tone, the function that gives a day's figure, and perhaps one that words it. */
export function barChart(title, days, series, format) {
  const heightOf = (day) => series.reduce((total, [, , figure]) => total + figure(day), 0);
  const top = roundedUp(Math.max(...days.map(heightOf)), { isWhole: format === count });
  const said = (day, [label, , figure, words]) => `${label}: ${words ? words(day) : format(figure(day))}`;
  const bar = (day) =>
    h(
      ".day",
      { title: [utcDay(day.day), ...series.map((each) => said(day, each))].join("\n") },
      series.map(([, tone, figure]) => h("i", { class: tone, style: { height: `${(figure(day) / top) * 100}%` } })),
    );
  const labels = (kind, texts) =>
    h(
      "",
      { class: kind },
      texts.map((text) => h("span", null, text)),
    );
  const marked = [days[0], days[Math.floor(days.length / 2)], days.at(-1)];
  return [
    h(
      ".plot",
      { role: "img", "aria-label": title },
      labels(
        "scale",
        [top, top / 2, 0].map((value) => format(value)),
      ),
      h(".bars", null, days.map(bar)),
      labels(
        "dates",
        marked.map(({ day }) => utcDay(day)),
      ),
    ),
    h(
      "p.legend",
      null,
      series.map(([label, tone]) => h("span", null, h("i", { class: tone }), label)),
    ),
  ];
}

/** A round number for the top of the scale, whose half is round too. */
function roundedUp(most, { isWhole }) {
  const half = Math.max(most / 2, isWhole ? 1 : 0.0001);
  const unit = 10 ** Math.floor(Math.log10(half));
  return 2 * Math.ceil(half / unit) * unit;
}
