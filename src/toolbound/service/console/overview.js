// Runs, failures and cost by the operator's own days, and where they come from.
import { barChart } from "./chart.js";
import { addDays, DATE_FIELD, isDay, offsetOn, spanning, today } from "./days.js";
import { h } from "./dom.js";
import { callerOf, count, duration, money, percent, utcDay, zone } from "./format.js";
import { t } from "./language.js";
import { empty, loading, switcher, time } from "./parts.js";
import { Poller } from "./poller.js";
import { href } from "./route.js";
import { seesOthers } from "./words.js";

const PERIODS = [7, 30, 90];
const MOST_ROWS = 8;
// A notice that is on its way is no cause for alarm.
const LATE_NOTICE_MS = 60_000;
const NO_RUNS = { runs: 0, endings: {}, calls: 0, failed_calls: 0, known_cost: 0, unpriced_runs: 0 };
const NOT_FAILURES = ["answered", "waiting", "running", "cancelled"];

const sum = (rows, figure) => rows.reduce((total, row) => total + Number(figure(row)), 0);
const failedRuns = ({ endings }) =>
  sum(Object.entries(endings), ([ending, runs]) => (NOT_FAILURES.includes(ending) ? 0 : runs));
const answered = ({ endings }) => endings.answered ?? 0;
const costOf = (row) => Number(row.known_cost);

// What a run has spent is counted only when it ends or waits.
const isPartial = (rows) => rows.some((row) => row.unpriced_runs || row.endings.running);
const hasNoCost = (rows) => !sum(rows, costOf) && isPartial(rows);

/** A sum that leaves out runs of unknown cost is only a lower bound. */
function costIn(...rows) {
  if (hasNoCost(rows)) return t("Not known");
  const cost = money(sum(rows, costOf));
  return isPartial(rows) ? t("At least {cost}", { cost }) : cost;
}

export class Overview {
  poller = new Poller((signal) => this.#load(signal), 30);
  #session;
  #loaded = null;
  #knowsZone = true;

  constructor(session) {
    this.#session = session;
  }

  get #seesTenants() {
    return seesOthers(this.#session.me) && !this.#session.me.tenant;
  }

  /** Either one `day`, or a number of `days` up to today. */
  get #choice() {
    const { day, days, tenant } = this.#session.route.params;
    const period = isDay(day) ? { day } : { days: PERIODS.find((each) => String(each) === days) ?? PERIODS[0] };
    return { ...period, tenant: (this.#seesTenants && tenant) || null };
  }

  async #load(signal) {
    const choice = this.#choice;
    const { day: last = today(), days: length = 1, tenant } = choice;
    const dates = Array.from({ length }, (_, n) => addDays(last, n + 1 - length));
    const get = (params) => this.#session.api.get("stats", { ...spanning(dates[0], last), tenant, ...params }, signal);
    const byDay = () =>
      get({ by: "day", tz: this.#knowsZone ? zone : offsetOn(last) }).catch((error) => {
        if (error.status !== 422 || !this.#knowsZone) throw error;
        this.#knowsZone = false;
        return byDay();
      });
    const [daily, tools, callers, tenants] = await Promise.all([
      byDay(),
      get({ by: "tool" }),
      get({ by: "caller" }),
      this.#seesTenants ? get({ by: "tenant", tenant: null }) : { rows: [] },
    ]);
    const days = dates.map((day) => daily.rows.find((row) => row.day === day) ?? { ...NO_RUNS, day });
    this.#loaded = {
      choice,
      days,
      tools: tools.rows,
      callers: callers.rows,
      tenants: tenants.rows,
      notice: daily.oldest_notice,
    };
  }

  view() {
    const choice = this.#choice;
    const period = (days) => [
      t("{days} days", { days }),
      href("overview", { params: { days, tenant: choice.tenant } }),
      days === choice.days,
    ];
    const isLoaded = JSON.stringify(this.#loaded?.choice) === JSON.stringify(choice);
    return [
      h(".heading", null, h("h1", null, t("Overview")), switcher(t("Period"), PERIODS.map(period)), this.#filters()),
      lateNotice(this.#loaded?.notice),
      isLoaded ? content(this.#loaded) : loading(),
    ];
  }

  #filters() {
    const { params } = this.#session.route;
    const bound = (name, label) => ({
      "aria-label": label,
      value: params[name] ?? "",
      onchange: (event) => location.replace(href("overview", { params: { ...params, [name]: event.target.value } })),
    });
    const found = this.#loaded?.tenants.map((row) => row.tenant) ?? [];
    const tenants = [...new Set([...found, this.#choice.tenant])].filter(Boolean);
    const option = (value, label = value) => h("option", { key: value, value }, label);
    return h(
      ".choices",
      null,
      h("input", { ...DATE_FIELD, ...bound("day", t("One day")), title: t("One day") }),
      tenants.length > 0 &&
        h(
          "select",
          bound("tenant", t("Tenant")),
          option("", t("All tenants")),
          tenants.map((name) => option(name)),
        ),
    );
  }
}

function lateNotice(since) {
  if (!since) return null;
  const isLate = Date.now() - new Date(since) > LATE_NOTICE_MS;
  return h(
    "p.note.undelivered",
    { class: isLate ? "bad" : "plain" },
    t("Oldest undelivered notice: "),
    time(since),
    isLate && h("span", null, t("People may not have heard of what needs them. The service's log says why.")),
  );
}

function content({ choice, days, tools, callers, tenants }) {
  if (!days.some((day) => day.runs)) return empty(t("No runs in this period"));
  const top = (rows, figure) => rows.toSorted((a, b) => figure(b) - figure(a)).slice(0, MOST_ROWS);
  const link = (page, params, label) => h("a", { href: href(page, { params }) }, label);
  // The list has the very runs that were counted.
  const runs = (params, label) =>
    link("runs", { tenant: choice.tenant, from: days[0].day, to: days.at(-1).day, ...params }, label);
  const tenant = (name) => (name ? link("overview", { ...choice, tenant: name }, name) : t("No tenant"));
  const caller = (row) =>
    row.caller ? runs({ caller: row.caller, tenant: row.tenant }, callerOf(row)) : t("No caller");
  const spent = [
    [t("Runs"), (row) => count(row.runs)],
    [t("Cost"), (row) => costIn(row)],
  ];
  return [
    h(".charts", null, charts(days)),
    h(
      ".tables",
      null,
      !choice.tenant &&
        tenants.some((row) => row.tenant) &&
        table(t("Costliest tenants"), top(tenants, costOf), [[t("Tenant"), (row) => tenant(row.tenant)], ...spent]),
      table(t("Costliest callers"), top(callers, costOf), [[t("Caller"), caller], ...spent]),
      tools.length > 0 &&
        table(
          t("Most used tools"),
          top(tools, (row) => row.calls),
          [
            [t("Tool"), (row) => runs({ tool: row.tool }, h("code", null, row.tool))],
            [t("Calls"), (row) => count(row.calls)],
            [t("Failed"), (row) => percent(row.failure_rate ?? 0)],
            ["p95", (row) => (row.p95_seconds === null ? "–" : duration(row.p95_seconds))],
          ],
        ),
    ),
    table(t("By day"), days.filter((day) => day.runs).reverse(), [
      [t("Day"), ({ day }) => link("overview", { day, tenant: choice.tenant }, utcDay(day))],
      [t("Runs"), (row) => runs({ from: row.day, to: row.day }, count(row.runs))],
      [t("Failed runs"), (row) => count(failedRuns(row))],
      [t("Failed calls"), (row) => count(row.failed_calls)],
      [t("Cost"), (row) => costIn(row)],
    ]),
  ];
}

function charts(days) {
  const [runs, cost, unpriced] = [(day) => day.runs, costOf, (day) => day.unpriced_runs].map((figure) =>
    sum(days, figure),
  );
  const failedCalls = (day) => day.failed_calls;
  const chart = (title, total, note, format, series) =>
    h(
      "section.panel.chart",
      null,
      h("h2", null, title),
      h("p.total", null, total),
      h("p.dim", null, note),
      days.length > 1 && series && barChart(title, days, series, format),
    );
  const failures = { runs: count(sum(days, failedRuns)), calls: count(sum(days, failedCalls)) };
  const costNote = unpriced
    ? t("Runs whose price is not known: {unpriced}", { unpriced: count(unpriced) })
    : !isPartial(days) && t("{cost} a run", { cost: money(cost / runs) });
  return [
    chart(t("Runs"), count(runs), t("{share} answered", { share: percent(sum(days, answered) / runs) }), count, [
      [t("Answered"), "busy", answered],
      [t("Other"), "plain", (day) => day.runs - answered(day)],
    ]),
    chart(
      t("Failures"),
      count(sum(days, failedRuns) + sum(days, failedCalls)),
      t("Runs: {runs} · Calls: {calls}", failures),
      count,
      [
        [t("Failed runs"), "bad", failedRuns],
        [t("Failed calls"), "wary", failedCalls],
      ],
    ),
    // Empty bars would say that nothing was spent.
    chart(t("Cost"), costIn(...days), costNote, money, !hasNoCost(days) && [[t("US dollars"), "good", costOf, costIn]]),
  ];
}

function table(title, rows, columns) {
  const cells = (row) =>
    columns.map(([, cell], n) => (n ? h("td", null, cell(row)) : h("th", { scope: "row" }, cell(row))));
  const head = h(
    "thead",
    null,
    h(
      "tr",
      null,
      columns.map(([label]) => h("th", { scope: "col" }, label)),
    ),
  );
  return h(
    "section.panel",
    { key: title },
    h("h2", null, title),
    h(
      "table",
      null,
      head,
      h(
        "tbody",
        null,
        rows.map((row) => h("tr", null, cells(row))),
      ),
    ),
  );
}
