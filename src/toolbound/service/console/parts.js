// The small pieces that several views share.
import { h } from "./dom.js";
import { count, fromNow, fullMoment } from "./format.js";
import { readable } from "./json.js";
import { t } from "./language.js";
import { adviceFor, standingOf } from "./words.js";

// The letters and marks in the blocks that Unicode keeps for scripts which are written from the right.
const LETTER = String.raw`[[\p{L}\p{M}]&&[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]]`;
const RIGHT_TO_LEFT_WORDS = new RegExp(`(${LETTER}+(?: ${LETTER}+)*)`, "v");

export const chip = ([label, tone]) => h("span.chip", { class: tone }, label);
export const standing = (run) => h("span.chips", null, standingOf(run).map(chip));
export const time = (iso, format = fromNow) => h("time", { datetime: iso, title: fullMoment(iso) }, format(iso));
export const loading = () => h("p.empty", { role: "status" }, t("Loading…"));
export const empty = (title, text) => h(".empty", null, h("strong", null, title), text && h("p", null, text));
export const button = (label, onclick, kind) => h("button", { type: "button", class: kind, onclick }, label);

/** Text of any length. What does not fit scrolls, by the keyboard too. */
export const longText = (selector, text) => h(`${selector}.long`, { tabindex: text.length > 200 && "0" }, text);

/** Pairs of a label and a value. Those without a value are left out. */
export function facts(pairs, kind = "facts") {
  const given = pairs.filter(([, value]) => value || value === 0);
  return h(
    "dl",
    { class: kind },
    given.map(([label, value]) => h("", null, h("dt", null, label), h("dd", null, value))),
  );
}

/** A call's input, whole. Each value is JSON, so that 7 and "7" differ. A long one scrolls, and so hides no other. */
export function fields(input) {
  if (!input) return h("p.dim", null, t("The service hides this input from you."));
  const pairs = Object.entries(input).map(([name, value]) => [readable(name).slice(1, -1), readable(value)]);
  const cell = (text) =>
    isLong(text) ? scrolling(inOrder(text), t("Characters in all: {n}", { n: count(text.length) })) : inOrder(text);
  const shown = pairs.map((pair) => pair.map(cell));
  return shown.length ? table(shown, pairs.flat().filter(isLong).length > 2) : h("p.dim", null, t("No input."));
}

export const isLong = (text) => text.length > 300 || text.split("\n").length > 8;

/** A phone shows no scroll bar, so a caption tells that there is more. */
const scrolling = (content, caption) =>
  h(".scrolling", null, h("", { tabindex: "0" }, content), h("p.caption", null, caption));

/** Labelled values, which scroll if they are many. */
export function table(pairs, isTall = false) {
  const all = facts(pairs, "fields");
  return isTall || pairs.length > 12 ? scrolling(all, t("Fields in all: {n}", { n: count(pairs.length) })) : all;
}

/** After a Hebrew or Arabic letter, a browser draws "12 34" as "34 12". Here only such words run from the right. */
function inOrder(text) {
  const pieces = text.split(RIGHT_TO_LEFT_WORDS).map((piece, n) => (n % 2 ? h("bdi", null, piece) : piece));
  return h("bdo", { dir: "ltr" }, pieces);
}

/** Links to the variants of one page. Each choice is its label, its address and whether it is the current one. */
export function switcher(label, choices) {
  const link = ([text, href, isCurrent]) => h("a", { href, "aria-current": isCurrent && "true" }, text);
  return h("nav.switcher", { "aria-label": label }, choices.map(link));
}

export const advice = (run) =>
  h("p.note.todo", { class: run.reason === "cancelled" ? "plain" : "bad" }, adviceFor(run));

export function failure({ error, failures }) {
  return facts(
    [
      [t("Error"), error && [error.status, error.type].filter(Boolean).join(" ")],
      [t("Message"), error?.message && longText("p", t(error.message))],
      [t("Attempts"), error?.attempts > 0 && count(error.attempts)],
      [t("Times stopped"), failures > 0 && count(failures)],
      [t("Request id"), error?.request_id],
    ],
    "fields",
  );
}
