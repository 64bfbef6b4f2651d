// All that the page knows for one signed-in user. To sign out is to drop it, so nothing is left for the next.
import { Inbox } from "./inbox.js";
import { Overview } from "./overview.js";
import { currentRoute } from "./route.js";
import { RunCache } from "./run-cache.js";
import { RunList } from "./run-list.js";
import { RunPage } from "./run-page.js";
import { redraw } from "./screen.js";

export class Session {
  /** What the operator has typed into each card, so that it outlasts a visit to another page. */
  drafts = new Map();
  /** The question that is being asked in a dialog, if any. */
  question = null;
  /** The parts that are kept up to date, by name. Each has a `poller` and a `view`. */
  panes = {};
  #isOver = false;
  #scrolls = new Map();

  constructor(api, me) {
    this.api = api;
    this.me = me;
    this.runs = new RunCache(api);
  }

  /** Shows what the address says. Another run gets a new pane at once, so the last one's buttons are gone. */
  navigate() {
    const { page, runId } = currentRoute();
    const isElsewhere = this.route && (this.route.page !== page || this.route.runId !== runId);
    if (isElsewhere) this.#scrolls.set(this.route.runId ?? this.route.page, scrollY);
    if (isElsewhere && page === "inbox") this.panes.inbox.cards.clearFinished();
    this.route = currentRoute();
    this.question = null;
    if (this.panes.run?.id !== runId) this.#keep("run", false);
    // The inbox is followed on every page, for the count in its tab.
    this.#keep("inbox", true, () => new Inbox(this));
    this.#keep("list", page === "runs", () => new RunList(this));
    this.#keep("run", runId, () => new RunPage(this, runId));
    this.#keep("overview", page === "overview", () => new Overview(this));
    this.refresh();
    if (!isElsewhere) return;
    // As on a page that has been loaded, the keyboard goes on from the start of what is new.
    document.querySelector(runId ? ".run" : "main").focus({ preventScroll: true });
    scrollTo(0, this.#scrolls.get(runId ?? page) ?? 0);
  }

  #keep(name, isWanted, make) {
    if (isWanted) {
      this.panes[name] ??= make();
    } else {
      this.panes[name]?.poller.stop();
      delete this.panes[name];
    }
  }

  /** After a change to a run, no answer that was asked for before it may be shown. */
  refresh(changedRunId) {
    if (this.#isOver) return;
    this.runs.forget(changedRunId);
    for (const pane of Object.values(this.panes)) pane.poller.now();
    redraw();
  }

  get problem() {
    return Object.values(this.panes).find((pane) => pane.poller.problem)?.poller.problem ?? this.api.delay;
  }

  end() {
    this.#isOver = true;
    for (const name of Object.keys(this.panes)) this.#keep(name, false);
  }
}
