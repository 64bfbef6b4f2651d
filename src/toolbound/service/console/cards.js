// A card is one thing that needs a person. It is about one call as it was shown, and never turns into another.
// Cards are only added at the end, and one that has been dealt with is closed where it stands.
import { nullIfMissing, runPath } from "./api.js";
import { t } from "./language.js";
import { redraw } from "./screen.js";
import { OUTCOMES, answeredBy, settlement } from "./words.js";

// The run's latest neighbours are searched for the write that a held call may repeat, besides all that are unsettled.
const NEIGHBOURS = 10;
let lastNumber = 0;

/** A need's `kind` is the action that meets it, as the run's `may` names it. */
function needsOf(run) {
  const need = (kind, call, ...shown) => ({
    kind,
    run,
    call,
    key: JSON.stringify([run.id, run.created, kind, call?.id, shown]),
  });
  return [
    ...run.pending.map((call) =>
      need(call.reason === "external" ? "respond" : "approve", call, call.reason, call.hold),
    ),
    // Until the run has stopped, another instance may still have the tool and take it up.
    ...(run.reason === "api_error" ? run.stranded : []).map((call) => need("approve", { ...call, isStranded: true })),
    ...run.unsettled.map((call) => need("settle", call)),
    ...(run.reason === "api_error" ? [need("resume", null, run.failures)] : []),
  ];
}

export class Cards {
  all = [];
  #session;

  constructor(session) {
    this.#session = session;
  }

  get open() {
    return this.all.filter((card) => !card.verdict);
  }

  clearClosed() {
    this.all = this.open;
  }

  /** Finds out what has become of one run's cards, and returns the function that applies it. `run` is null if erased. */
  async prepare(runId, run, signal) {
    const needs = run ? needsOf(run) : [];
    for (const need of needs) need.earlier = await this.#earlierWrites(need, signal);
    const met = this.open.filter((card) => card.run.id === runId && !needs.some((need) => need.key === card.key));
    const path = `${runPath(runId)}/steps`;
    const steps = run && met.length ? (await this.#session.api.get(path, {}, signal).catch(nullIfMissing))?.steps : [];
    return () => {
      for (const card of met) if (!card.isBusy && !card.verdict) this.#closeForOthers(card, run, steps ?? []);
      for (const need of needs) {
        const card = Object.assign(this.open.find(({ key }) => key === need.key) ?? this.#add(need), need);
        // The service answers again, and the need is still there.
        if (card.isUnsure && !card.isBusy) card.problem = t("Your decision has not arrived. Try again.");
      }
    };
  }

  #add({ key }) {
    const { drafts } = this.#session;
    if (!drafts.has(key)) drafts.set(key, { text: "", edit: null, remember: false, fields: new Map() });
    this.all.push({ id: `card-${++lastNumber}`, draft: drafts.get(key) });
    return this.all.at(-1);
  }

  #close(card, verdict) {
    // Its buttons are about to go, and the focus must neither be lost nor pass to the next card's.
    const element = document.getElementById(card.id);
    if (element?.contains(document.activeElement)) element.focus({ preventScroll: true });
    this.#session.drafts.delete(card.key);
    card.verdict = verdict;
  }

  /** The card must show the input that was decided on, and not an edit that this operator never sent. */
  #closeForOthers(card, run, steps) {
    const edit = card.kind === "approve" && lastStepOf(card.call, steps, "decision")?.input;
    if (edit) card.call = { ...card.call, input: edit, arguments: null };
    card.draft.edit = null;
    card.isClosedForOthers = true;
    this.#close(card, verdictOn(card, run, steps));
  }

  /** Sends the operator's decision. `verdict` is what the card says once the service has taken it. */
  async act(card, route, body, verdict) {
    if (card.isBusy || card.verdict) return;
    card.isBusy = true;
    redraw();
    try {
      await this.#session.api.post(`${runPath(card.run.id)}/${route}`, { call_id: card.call?.id, ...body });
      this.#close(card, verdict);
    } catch (error) {
      card.isUnsure = !(error.status >= 400 && error.status < 500);
      const hint = t("If your decision has arrived all the same, this card will say so.");
      card.problem = card.isUnsure ? `${error.message} ${hint}` : error.message;
    }
    card.isBusy = false;
    this.#session.refresh(card.run.id);
  }

  async #earlierWrites({ run, call, kind, key }, signal) {
    const tests = kind === "approve" ? (call.reasons ?? []).flatMap((reason) => LIKENESSES[reason] ?? []) : [];
    if (!tests.length) return null;
    const { api, runs } = this.#session;
    const list = async (params) => (await api.get("runs", { conversation: run.conversation, ...params }, signal)).runs;
    const lines = [...(await list({ limit: NEIGHBOURS })), ...(await list({ unsettled: true }))];
    // One that was shown stays, though it has been settled and lies further back.
    const shown = this.open.find((card) => card.key === key)?.earlier ?? [];
    lines.unshift(...shown.map((earlier) => ({ id: earlier.run.id })));
    const found = [];
    for (const line of new Map(lines.map((each) => [each.id, each])).values()) {
      const other = line.id === run.id ? run : await runs.get(line, signal);
      const calls = new Map([...(other?.calls ?? []), ...(other?.unsettled ?? [])].map((each) => [each.id, each]));
      const alike = [...calls.values()].filter((each) => each.name === call.name && tests.some((isLike) => isLike(each)));
      found.push(...alike.map((each) => ({ run: other, call: each })));
    }
    return found;
  }
}

// For a reason to hold a call: which other calls of its tool the operator must see first.
const LIKENESSES = {
  earlier_unknown: (other) => other.outcome === "unknown" || other.reason === "settled",
  repeated_write: (other) => ["ok", "unknown"].includes(other.outcome),
};

/** What someone else, or the clock, has done about a card. */
function verdictOn({ kind, call }, run, steps) {
  if (!run) return [t("The run has been erased."), "plain"];
  const answer = call?.question && stepsOf(call, steps, "answer")[call.hold - 1];
  if (answer) return answeredBy(answer);
  if (run.pending.some((each) => each.id === call?.id) && lastStepOf(call, steps)?.kind === "held") {
    return [t("It waits again. See its new card."), "wary"];
  }
  const step = call && lastStepOf(call, steps, kind === "approve" ? "decision" : null);
  if (step?.remember) return [t("Approved and remembered by {by}", step), "good"];
  if (step?.kind === "decision" && step.input) return [t("Edited and approved by {by}", step), "good"];
  if (step?.kind === "decision")
    return step.approved ? [t("Approved by {by}", step), "good"] : [t("Denied by {by}", step), "bad"];
  if (step?.kind === "settled") return [settlement(step.happened, step), "good"];
  if (step?.by) return [t("Answered by {by}", step), "good"];
  if (run.reason === "cancelled") return [t("The run was cancelled."), "plain"];
  if (!call) return [t("The run has been resumed."), "good"];
  const end = lastStepOf(call, steps);
  return end?.reason === "expired"
    ? [t("It waited too long, and has expired."), "plain"]
    : (OUTCOMES[end?.outcome] ?? OUTCOMES.not_run);
}

const lastStepOf = (call, steps, kind) => stepsOf(call, steps, kind).at(-1);

function stepsOf(call, steps, kind) {
  const innermost = (step) => (step.kind === "inside" ? innermost(step.step) : step);
  return steps.map(innermost).filter((step) => step.id === call.id && (!kind || step.kind === kind));
}
