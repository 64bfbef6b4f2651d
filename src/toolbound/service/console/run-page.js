// One run: how it stands, what it needs, and its timeline within its conversation.
import { nullIfMissing, runPath } from "./api.js";
import { canCancel, confirmCancel, lateCancel } from "./cancelling.js";
import { cardView } from "./card-view.js";
import { Cards } from "./cards.js";
import { Conversation } from "./conversation.js";
import { h } from "./dom.js";
import { callerOf, count, moment, money, tokensIn } from "./format.js";
import { t } from "./language.js";
import { advice, button, empty, facts, failure, loading, standing, time } from "./parts.js";
import { Poller } from "./poller.js";
import { href } from "./route.js";
import { timeline } from "./timeline.js";

export class RunPage {
  poller = new Poller((signal) => this.#load(signal), 2);
  #session;
  #cards;
  #conversation;
  /** Undefined until it is loaded, and null if there is no such run. */
  #run;
  #steps = [];
  #problem = null;
  #hasAskedToCancel = false;

  constructor(session, id) {
    this.id = id;
    this.#session = session;
    this.#cards = new Cards(session);
    this.#conversation = new Conversation(session.api, this.poller);
  }

  async #load(signal) {
    const get = (path) => this.#session.api.get(path, {}, signal).catch(nullIfMissing);
    const run = await get(runPath(this.id));
    const hasChanged = run && (run.status === "running" || JSON.stringify(run) !== JSON.stringify(this.#run));
    const [fresh, applyCards, applyConversation] = await Promise.all([
      hasChanged && get(`${runPath(this.id)}/steps`),
      this.#cards.prepare(this.id, run, signal),
      run && this.#conversation.prepare(run, signal),
    ]);
    signal.throwIfAborted();
    this.#run = run;
    if (fresh) this.#steps = fresh.steps;
    applyCards();
    applyConversation?.();
  }

  view() {
    const back = h("a.back", { href: href("runs", { params: this.#session.route.params }) }, t("All runs"));
    const missing = () =>
      empty(t("There is no such run."), t("It may have been erased, or your token may not reach it."));
    const content = this.#run ? this.#content(this.#run) : this.#run === null ? missing() : loading();
    return h(
      "section.run",
      { key: this.id, tabindex: "-1", "aria-label": t("Chosen run") },
      h("h1.narrow-title", null, t("Run")),
      back,
      content,
    );
  }

  #content(run) {
    // A run that was interrupted has a card, which explains it and offers to cancel it.
    const hasOwnCard = run.reason === "api_error";
    return [
      h(
        "header",
        null,
        h("h2", null, run.prompt.slice(0, 300) || t("(no text)")),
        h(
          ".line",
          null,
          standing(run),
          h("code.dim", null, run.id),
          canCancel(run) && !hasOwnCard && button(t("Cancel run"), () => this.#cancel(run), "danger"),
        ),
        h("", { role: "alert" }, this.#cancelNote(run)),
        summary(run),
      ),
      h(
        ".cards",
        null,
        this.#cards.all.map((card) => cardView(card, this.#cards, this.#session, { withRun: false })),
      ),
      run.status === "stopped" && !hasOwnCard && h(".ending", null, advice(run), run.error && failure(run)),
      h("h3", null, t("Conversation")),
      this.#conversation.view(run, timeline(run, this.#steps)),
    ];
  }

  #cancelNote(run) {
    if (run.cancelling) {
      return h(
        "p.note.busy",
        null,
        t("The run is being cancelled. A write that has started goes on, and may take effect."),
      );
    }
    const problem = canCancel(run) ? this.#problem : this.#hasAskedToCancel && lateCancel(run);
    return problem && h("p.note.bad", null, problem);
  }

  async #cancel(run) {
    if (!(await confirmCancel(this.#session, run))) return;
    this.#hasAskedToCancel = true;
    this.#problem = await this.#session.api.post(`${runPath(run.id)}/cancel`, {}).then(
      () => null,
      (error) => error.message,
    );
    this.#session.refresh(run.id);
  }
}

function summary(run) {
  const theirRuns = href("runs", { runId: run.id, params: { caller: run.caller, tenant: run.tenant } });
  return facts([
    [t("Caller"), run.caller && h("a", { href: theirRuns }, callerOf(run))],
    [t("Agent"), run.agent],
    [t("Version"), run.version],
    [t("Started"), time(run.created, moment)],
    [t("Rounds"), count(run.rounds)],
    [t("Tokens"), tokensIn(run.usage)],
    [t("Cost"), money(run.cost)],
  ]);
}
