// What has become of a card, worked out from the run and its steps as the service has them, and never from a click.
import { t } from "./language.js";
import { BLOCKS, OUTCOMES, SKIPS, answeredBy, decidedBy, respondedBy, settledBy, standingOf } from "./words.js";

const ENDS = {
  ...OUTCOMES,
  denied: [t("Blocked by a rule, and not run"), "bad"],
  not_run: [OUTCOMES.not_run[0], "wary"],
};

/**
 * `run` is null if it has been erased. `nameOf` gives the name to show for whoever took a step.
 * The verdict has a `text`, a `tone`, perhaps a `detail` and an approver's `edit`, and `isFinal` once it cannot change.
 */
export function verdictOn(card, run, steps, nameOf) {
  if (!run) return { text: t("The run has been erased."), tone: "plain", isFinal: true };
  const own = card.call && steps.map(innermost).filter((step) => step.id === card.call.id);
  const named = own?.map((step) => (step.by ? { ...step, by: nameOf(step.by) } : step));
  const { parts, ...rest } = named ? ofCall(card, run, named) : ofStop(card, run, steps);
  const said = parts.filter(Boolean);
  // The last thing that happened gives the colour, so an approval is green only once the call has succeeded.
  return { text: said.map(([text]) => text).join(" · "), tone: said.at(-1)[1], ...rest };
}

const innermost = (step) => (step.kind === "inside" ? innermost(step.step) : step);

function ofCall({ kind, call }, run, steps) {
  const { decision, isHeldAgain } = kind === "approve" ? decisionOn(call, run, steps) : {};
  const answer = call.question && steps.filter((step) => step.kind === "answer")[call.hold - 1];
  const deed = decision ? decidedBy(decision) : answer && answeredBy(answer);
  const edit = decision?.input;
  if (isHeldAgain) return { edit, parts: [deed, [t("Held again, on a new card"), "wary"]], isFinal: true };
  if (decision?.approved === false || answer?.declined) return { parts: [deed], detail: decision?.text, isFinal: true };
  const end = steps.findLast((step) => ["call", "settled"].includes(step.kind));
  if (!end || end.reason === "started") return { edit, parts: [deed, progress(call, run, end)], isFinal: false };
  // A write of unknown outcome is followed until it is settled.
  return { edit, parts: [deed, ...ending(end)], detail: detailOf(end), isFinal: end.outcome !== "unknown" };
}

/** The decision on the hold that the card shows. A call that is held again gets another card, and another decision. */
function decisionOn(call, run, steps) {
  const holds = [...steps.keys()].filter((n) => steps[n].kind === "held" && !steps[n].reasons.includes("external"));
  // A restored journal holds a call again without a step.
  const nth = Math.min(call.hold ?? Infinity, holds.length);
  const waitsAgain = run.pending.some(
    ({ id, reason, hold }) => id === call.id && reason !== "external" && hold > call.hold,
  );
  return {
    decision: steps.slice(holds[nth - 1], holds[nth]).findLast((step) => step.kind === "decision"),
    isHeldAgain: nth < holds.length || waitsAgain,
  };
}

function progress(call, run, started) {
  if (started) return [t("Running"), "busy"];
  if (run.cancelling) return [t("The run is being cancelled"), "busy"];
  const waiting = run.pending.find(({ id }) => id === call.id);
  if (waiting) return [waiting.question ? t("It has a question, on a new card") : t("Waiting for its result"), "busy"];
  if (run.status === "stopped") return [t("No result yet: the run has stopped"), "wary"];
  return [run.status === "waiting" ? t("Not run yet: it waits for another call") : t("No result yet"), "busy"];
}

/** A result is shown if a tool or a person gave it. What the library tells the model is not worded for an operator. */
function detailOf({ kind, outcome, reason, result }) {
  if (outcome === "denied") return BLOCKS[reason];
  if (outcome === "not_run") return SKIPS[reason];
  return kind === "call" && reason !== "settled" && outcome !== "unknown" ? result : null;
}

function ending(end) {
  if (end.kind === "settled" || end.reason === "settled") return [settledBy(end)];
  if (end.by) return [respondedBy(end)];
  const doubt = end.outcome === "unknown" && ENDS.unknown;
  if (end.reason === "expired") return [[t("It waited too long, and has expired"), "plain"], doubt];
  if (end.reason === "cancelled")
    return [[t("The run was cancelled"), "plain"], doubt || [ENDS[end.outcome][0], "plain"]];
  return [ENDS[end.outcome]];
}

/** The service does not record who resumed or cancelled a run, so nobody is named. */
function ofStop(card, run, steps) {
  const stops = [...steps.keys()].filter((n) => steps[n].kind === "ended" && steps[n].text.startsWith("api_error"));
  const since = steps.slice(stops[card.run.failures - 1]).map(innermost);
  const resumed = since.some((step) => step.kind === "resumed") && [t("Resumed"), "busy"];
  const calls = since.filter((step) => step.kind === "call" && step.reason !== "started");
  const detail = calls.map((call) => `${call.name}: ${OUTCOMES[call.outcome][0]}`).join(" · ");
  if (run.reason === "api_error")
    return { parts: [resumed, [t("Stopped again, on a new card"), "bad"]], detail, isFinal: true };
  const isOver = ["answered", "stopped"].includes(run.status);
  return { parts: [resumed, ...standingOf(run)], detail, isFinal: isOver && !run.unsettled.length };
}
