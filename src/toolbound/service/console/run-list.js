// The list of runs, with its search, its filters and its pages. All three are kept in the address.
import { DATE_FIELD, spanning } from "./days.js";
import { h } from "./dom.js";
import { callerOf, moment, money } from "./format.js";
import { t } from "./language.js";
import { empty, loading, standing, time } from "./parts.js";
import { Poller } from "./poller.js";
import { currentRoute, href, runHref } from "./route.js";
import { redraw } from "./screen.js";
import { OUTCOMES, seesOthers, STATUSES, STOPS } from "./words.js";

const PAGE = 50;
// The service searches a bounded stretch of the journal for each request. This many make one page.
const STRETCHES = 5;
const TYPING_SECONDS = 0.25;
const STATES = new Map([
  ["", [t("Any status"), {}]],
  ...Object.entries(STATUSES).map(([status, [label]]) => [status, [label, { status }]]),
  ["unsettled", [OUTCOMES.unknown[0], { unsettled: true }]],
  ...Object.entries(STOPS).map(([reason, [label]]) => [reason, [label, { status: "stopped", reason }]]),
]);
const PERIODS = new Map([
  ["", [t("Any time")]],
  ["1", [t("Last hour")]],
  ["24", [t("Last 24 hours")]],
  ["168", [t("Last 7 days")]],
  ["720", [t("Last 30 days")]],
  ["dates", [t("Between dates…")]],
]);
const CALLS = new Map([
  ["", [t("Any calls")]],
  ...Object.entries(OUTCOMES).map(([outcome, [label]]) => [outcome, [t("A call: {label}", { label })]]),
]);

function costOf(run) {
  if (run.status === "running") return null;
  return run.cost === null ? t("Cost not known") : money(run.cost);
}

export class RunList {
  poller = new Poller((signal) => this.#load(signal), 5);
  #session;
  #page = null;

  constructor(session) {
    this.#session = session;
  }

  get #params() {
    return this.#session.route.params;
  }

  /** The cursors that have led to this page. */
  get #trail() {
    return this.#params.pages?.match(/\d+/g) ?? [];
  }

  /** A link may give dates alone. */
  get #period() {
    const { from, to, hours = "" } = this.#params;
    return from || to ? "dates" : hours;
  }

  get #times() {
    if (this.#period === "dates") return spanning(this.#params.from, this.#params.to);
    const hours = PERIODS.has(this.#period) && Number(this.#period);
    return { since: hours && new Date(Date.now() - hours * 3600_000).toISOString() };
  }

  async #load(signal) {
    const { api } = this.#session;
    const { state = "", outcome } = this.#params;
    const asked = JSON.stringify(this.#params);
    const [q, caller, tenant, tool] = ["q", "caller", "tenant", "tool"].map((name) => this.#params[name]?.trim());
    const calls = { tool, outcome: CALLS.has(outcome) && outcome };
    const wanted = { q, tenant, ...calls, ...STATES.get(state)?.[1], ...this.#times };
    const paging = { limit: PAGE, prompts: true, cursor: this.#trail.at(-1) };
    // A whole id finds that caller alone, however old their runs are. Anything else is a part of one.
    const isWhole = caller && (await api.get("runs", { caller, tenant, limit: 1 }, signal)).runs.length > 0;
    const whose = isWhole ? { caller } : { caller_has: caller };
    const bounds = { pages: STRETCHES, enough: PAGE };
    const found = await api.list("runs", { ...wanted, ...whose, ...paging }, signal, bounds);
    this.#page = { ...found, asked };
  }

  #setFilters(changes) {
    const { runId, params } = this.#session.route;
    history.replaceState(null, "", href("runs", { runId, params: { ...params, pages: null, ...changes } }));
    this.#session.route = currentRoute();
    this.poller.later(TYPING_SECONDS);
    redraw();
  }

  view() {
    const isStale = this.#page?.asked !== JSON.stringify(this.#params);
    return h(
      "section.run-list",
      { "aria-labelledby": "runs-title" },
      h("h1", { id: "runs-title" }, t("Runs")),
      this.#filters(),
      h(".results.panel", { "aria-busy": isStale && "true" }, this.#page ? this.#rows(this.#page) : loading()),
      this.#page && this.#pager(isStale ? null : this.#page.next),
    );
  }

  #filters() {
    const { me } = this.#session;
    const bound = (name, label, others) => ({
      "aria-label": label,
      value: this.#params[name] ?? "",
      oninput: (event) => this.#setFilters({ ...others, [name]: event.target.value }),
    });
    const text = (name, label, type = "text") =>
      h("input", { ...bound(name, label), type, placeholder: label, maxlength: 255, autocomplete: "off" });
    const date = (name, label) => {
      const field = h("input", { ...DATE_FIELD, ...bound(name, label, { hours: "dates" }) });
      return h("label", null, h("span", null, label), field);
    };
    const select = (props, options) =>
      h(
        "select",
        props,
        [...options].map(([value, [words]]) => h("option", { value }, words)),
      );
    const period = { ...bound("hours", t("Period"), { from: null, to: null }), value: this.#period };
    return h(
      ".filters",
      { role: "search" },
      text("q", t("Search requests and ids"), "search"),
      h("", null, select(bound("state", t("Status")), STATES), select(period, PERIODS)),
      this.#period === "dates" && h("", null, date("from", t("First day")), date("to", t("Last day"))),
      h("", null, text("tool", t("Tool")), select(bound("outcome", t("Outcome of a call")), CALLS)),
      seesOthers(me) && h("", null, text("caller", t("Caller")), !me.tenant && text("tenant", t("Tenant"))),
    );
  }

  #rows({ runs, next }) {
    if (!runs.length)
      return empty(
        next ? t("No match so far") : t("No runs match"),
        next && t("Older runs have not been searched yet."),
      );
    const row = (run) =>
      h(
        "a.row",
        { href: runHref(run.id), "aria-current": run.id === this.#session.route.runId && "true" },
        h("span.line", null, standing(run), time(run.created, moment)),
        h("span.prompt", null, run.prompt || t("(no text)")),
        h("span.line.dim", null, h("span", null, callerOf(run)), h("span.cost", null, costOf(run))),
      );
    return h(
      "ul",
      null,
      runs.map((run) => h("li", { key: run.id }, row(run))),
    );
  }

  #pager(next) {
    const { runId, params } = this.#session.route;
    const turnTo = (trail) => () => {
      location.hash = href("runs", { runId, params: { ...params, pages: trail.join("-") } });
      document.querySelector(".results").scrollTo(0, 0);
      scrollTo(0, 0);
    };
    // Not `disabled`, which would drop the focus on the last page.
    const turn = (label, trail) =>
      h("button", { type: "button", "aria-disabled": !trail && "true", onclick: trail ? turnTo(trail) : null }, label);
    return h(
      "nav.pager",
      { "aria-label": t("Pages of runs") },
      turn(t("Newer"), this.#trail.length > 0 && this.#trail.slice(0, -1)),
      h("span.dim", { role: "status" }, t("Page {n}", { n: this.#trail.length + 1 })),
      turn(t("Older"), next && [...this.#trail, next]),
    );
  }
}
