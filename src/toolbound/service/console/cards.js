// A card is one thing that needs a person. It is about one call as it was shown, and never turns into another.
// Cards are only added at the end, and one that has been dealt with is closed where it stands.
// Only `prepare` closes a card, from what the service says. It then follows the card until the verdict is final.
import { nullIfMissing, runPath } from "./api.js";
import { t } from "./language.js";
import { TURNS_BEFORE, saidAround } from "./said.js";
import { redraw } from "./screen.js";
import { verdictOn } from "./verdict.js";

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
    ...(run.cancelling ? [] : run.pending).map((call) =>
      need(call.reason === "external" ? "respond" : "approve", call, call.reason, call.hold),
    ),
    // Until the run has stopped, another instance may still have the tool and take it up.
    ...(run.reason === "api_error" ? run.stranded : []).map((call) => need("approve", { ...call, isStranded: true })),
    ...run.unsettled.map((call) => need("settle", call)),
    ...(run.reason === "api_error" ? [need("resume", null, run.failures)] : []),
  ];
}

export const isFinished = ({ verdict }) => Boolean(verdict) && verdict.tone !== "busy";

/** A run that is at work takes steps which change nothing in its view. */
const isBehind = ({ now }, run) => !now || run?.status === "running" || JSON.stringify(now) !== JSON.stringify(run);

export class Cards {
  all = [];
  #session;

  constructor(session) {
    this.#session = session;
  }

  get open() {
    return this.all.filter((card) => !card.verdict);
  }

  /** The cards that may still change. */
  get followed() {
    return this.all.filter((card) => !card.verdict?.isFinal);
  }

  clearFinished() {
    this.all = this.all.filter((card) => !isFinished(card));
  }

  /** Finds out what became of one run's cards, and returns the function that applies it. `run` is null if erased. */
  async prepare(runId, run, signal) {
    const needs = run ? needsOf(run) : [];
    const conversation = needs.length ? await this.#turns(run, signal) : null;
    for (const need of needs) {
      need.said = conversation && saidAround(need, conversation);
      need.earlier = await this.#earlierWrites(need, signal);
    }
    const own = this.followed.filter((card) => card.run.id === runId);
    const met = own.filter((card) => !needs.some((need) => need.key === card.key) && isBehind(card, run));
    const path = `${runPath(runId)}/steps`;
    const found = run && met.length ? await this.#session.api.get(path, {}, signal).catch(nullIfMissing) : null;
    return () => {
      for (const card of own) card.isBusy = card.isSending;
      // The id of an erased run may have been given to another.
      for (const card of met) this.#close(card, found && run.created === card.run.created ? run : null, found?.steps);
      for (const need of needs) {
        const card = this.followed.find(({ key }) => key === need.key) ?? this.#add(need);
        Object.assign(card, need, { verdict: null, now: null });
        // The service answers again, and the need is still there.
        if (card.isUnsure && !card.isBusy) card.problem = { message: t("Your decision has not arrived. Try again.") };
      }
    };
  }

  /** A conversation that cannot be read must not hide the card, which then says so. */
  #turns(run, signal) {
    return this.#session.runs.turnsFrom(run, TURNS_BEFORE, signal).catch(() => signal.throwIfAborted());
  }

  #add({ key }) {
    const { drafts } = this.#session;
    if (!drafts.has(key)) drafts.set(key, { text: "", edit: null, remember: false, fields: new Map() });
    this.all.push({ id: `card-${++lastNumber}`, draft: drafts.get(key) });
    return this.all.at(-1);
  }

  /** The card keeps `run` as it was shown, and `now` is the run as it is. */
  #close(card, now, steps) {
    // Until it is known whether the service took this operator's decision, the card could name the wrong person.
    if (card.isSending) return;
    // Its buttons are about to go, and the focus must neither be lost nor pass to the next card's.
    const element = document.getElementById(card.id);
    if (!card.verdict && element?.contains(document.activeElement)) element.focus({ preventScroll: true });
    const { me, drafts } = this.#session;
    const label = me.tenant ? `${me.id} of ${me.tenant}` : me.id;
    // People may share a token, so a name alone does not say that it was this operator.
    const verdict = verdictOn(card, now, steps, (by) => (card.taken && by === label ? t("you") : by));
    // The card must show the input that was decided on, and not an edit that was never taken.
    if (verdict.edit) card.call = { ...card.call, input: verdict.edit, arguments: null };
    card.draft.edit = null;
    drafts.delete(card.key);
    Object.assign(card, { verdict, now });
  }

  /** Sends the operator's decision. The card is busy until the service has been asked what came of it. */
  async act(card, route, body) {
    // A cancel is about the run, which may go on though the card has closed while the dialog was open.
    if (card.isBusy || (card.verdict && route !== "cancel")) return;
    const element = document.getElementById(card.id);
    // Safari gives no focus to a button that is tapped.
    if (!element?.contains(document.activeElement)) element?.focus({ preventScroll: true });
    Object.assign(card, { isBusy: true, isSending: true, isUnsure: false, problem: null });
    redraw();
    try {
      await this.#session.api.post(`${runPath(card.run.id)}/${route}`, { call_id: card.call?.id, ...body });
      card.taken = route;
    } catch (error) {
      const hint = t("If your decision has arrived all the same, this card will say so.");
      const isRefusal = error.status >= 400 && error.status < 500;
      card.problem = {
        message: isRefusal ? error.message : `${error.message} ${hint}`,
        detail: error.detail,
        isRefusal,
      };
      Object.assign(card, { isBusy: false, isUnsure: !isRefusal });
    }
    card.isSending = false;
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
      const alike = [...calls.values()].filter(
        (each) => each.name === call.name && tests.some((isLike) => isLike(each)),
      );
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
