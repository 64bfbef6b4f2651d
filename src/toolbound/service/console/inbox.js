// The first page: what needs a person, oldest first.
import { cardView } from "./card-view.js";
import { Cards, isFinished } from "./cards.js";
import { h } from "./dom.js";
import { t } from "./language.js";
import { button, empty, loading, switcher } from "./parts.js";
import { Poller } from "./poller.js";
import { href } from "./route.js";
import { redraw } from "./screen.js";

const QUEUES = {
  waiting: { label: t("Waiting calls"), filter: { status: "waiting" }, kinds: ["approve", "respond"] },
  unsettled: { label: t("Unknown writes"), filter: { unsettled: true }, kinds: ["settle"] },
  stopped: { label: t("Interrupted runs"), filter: { status: "stopped", reason: "api_error" }, kinds: ["resume"] },
};
// Each queue is counted up to PAGES × 200 runs, and so many of its oldest get cards at a time.
const PAGES = 5;
const BATCH = 20;
// A browser has six connections to a host, and a decision must not wait for one.
const AT_ONCE = 4;

export class Inbox {
  poller = new Poller((signal) => this.#load(signal), 2);
  #session;
  #most = BATCH;
  /** For each queue, how many of its runs have no cards yet, and whether it has more than were counted. */
  #rest = null;

  constructor(session) {
    this.#session = session;
    this.cards = new Cards(session);
  }

  async #load(signal) {
    const { api } = this.#session;
    const list = ({ filter }) => api.list("runs", { ...filter, limit: 200 }, signal, { pages: PAGES });
    const queues = await Promise.all(Object.values(QUEUES).map(list));
    // A run leaves its queue for a moment when one of its calls is decided. Only the run itself can close a card.
    const wanted = new Map(this.cards.followed.map(({ run }) => [run.id, { id: run.id }]));
    for (const { runs } of queues) {
      for (const [n, line] of runs.toReversed().entries())
        if (n < this.#most || wanted.has(line.id)) wanted.set(line.id, line);
    }
    const lines = [...wanted.values()].sort((a, b) => (a.created ?? "").localeCompare(b.created ?? ""));
    const results = await this.#prepareAll(lines, signal);
    signal.throwIfAborted();
    for (const { value: apply } of results) apply?.();
    const rests = queues.map(({ runs, next }) => ({
      left: runs.filter(({ id }) => !wanted.has(id)).length,
      isCut: Boolean(next),
    }));
    this.#rest = Object.fromEntries(Object.keys(QUEUES).map((name, n) => [name, rests[n]]));
    // One run that cannot be read must not hide the others.
    const failed = results.find(({ reason }) => reason);
    if (failed) throw failed.reason;
  }

  async #prepareAll(lines, signal) {
    const prepare = async (line) => this.cards.prepare(line.id, await this.#session.runs.get(line, signal), signal);
    const results = [];
    for (let start = 0; start < lines.length && !signal.aborted; start += AT_ONCE) {
      results.push(...(await Promise.allSettled(lines.slice(start, start + AT_ONCE).map(prepare))));
    }
    return results;
  }

  #count(names, { withOpen = true } = {}) {
    if (!this.#rest) return "";
    const open = this.cards.open.filter((card) => withOpen && isIn(names, card)).length;
    const total = names.reduce((sum, name) => sum + this.#rest[name].left, open);
    return total ? `${total}${names.some((name) => this.#rest[name].isCut) ? "+" : ""}` : "";
  }

  get total() {
    return this.#count(Object.keys(QUEUES));
  }

  view() {
    const chosen = Object.keys(QUEUES).find((name) => name === this.#session.route.params.only);
    const names = chosen ? [chosen] : Object.keys(QUEUES);
    const shown = this.cards.all.filter((card) => isIn(names, card));
    const left = this.#count(names, { withOpen: false });
    const choice = (only, label, count) => [
      [label, h("span.count", null, count || "0")],
      href("inbox", { params: { only } }),
      only === chosen,
    ];
    const choices = Object.entries(QUEUES).map(([name, { label }]) => choice(name, label, this.#count([name])));
    const clear = { type: "button", disabled: !shown.some(isFinished), onclick: () => this.#clear() };
    return [
      h(
        ".heading",
        null,
        h("h1", null, t("Inbox")),
        switcher(t("Kinds"), [choice(undefined, t("All"), this.total), ...choices]),
        h("button.quiet", clear, t("Clear finished")),
      ),
      h(
        ".cards",
        null,
        shown.map((card) => cardView(card, this.cards, this.#session, { withRun: true })),
      ),
      !this.#rest && loading(),
      this.#rest && !shown.length && !left && !this.poller.problem && this.#empty(),
      left &&
        h(
          "p.more",
          null,
          t("Runs not yet shown: {left}", { left }),
          button(t("Show more"), () => this.#showMore()),
        ),
    ];
  }

  #empty() {
    const { total } = this;
    return total
      ? empty(
          t("None of this kind"),
          h("a", { href: href("inbox") }, t("Show the others that wait: {total}", { total })),
        )
      : empty(
          t("Nothing needs you"),
          t("Waiting calls, unknown writes and interrupted runs appear here as they come."),
        );
  }

  #clear() {
    this.cards.clearFinished();
    document.querySelector("main").focus({ preventScroll: true });
    redraw();
  }

  #showMore() {
    this.#most += BATCH;
    this.poller.now();
  }
}

const isIn = (names, card) => names.some((name) => QUEUES[name].kinds.includes(card.kind));
