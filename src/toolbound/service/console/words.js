// The service's codes in an operator's words. A tone is "good", "bad", "wary", "busy" or "plain".
import { t } from "./language.js";

export const DOUBTS = {
  approval_required: t("This tool asks for approval."),
  earlier_unknown: t(
    "An earlier call of this tool has an unknown outcome. If that one took effect, this may do it twice.",
  ),
  repeated_write: t("It exactly repeats a write that the user has not been told of."),
  over_cap: t("It would go over a cap. If you approve, it runs all the same."),
  untrusted_content: t(
    "The model has read untrusted content, which may have steered it. Check that the user asked for this.",
  ),
  restored: t("The journal was restored from a backup, and this write may have been made since."),
  external: t("It was handed out, and waits for its result."),
};

export const UNTRUSTED_PROMPT = [t("Untrusted prompt"), "wary"];

export const ATTACHMENTS = { image: t("Picture"), document: t("Document") };

export const seesOthers = ({ scopes }) => scopes.includes("runs:approve") || scopes.includes("runs:read");

/** In place of `DOUBTS.earlier_unknown`, wherever that outcome may be known by now. */
export const WAS_UNKNOWN = t("When this was held, an earlier call of this tool had an unknown outcome.");

// Who did what, for a step of the timeline.
export function decidedBy(step) {
  if (!step.approved) return [t("Denied by {by}", step), "bad"];
  if (step.remember) return [t("Approved and remembered by {by}", step), "good"];
  return [step.input ? t("Edited and approved by {by}", step) : t("Approved by {by}", step), "good"];
}

export const answeredBy = (step) =>
  step.declined ? [t("Declined by {by}", step), "bad"] : [t("Answered by {by}", step), "good"];

export const respondedBy = (step) =>
  step.outcome === "ok" ? [t("Answered by {by}", step), "good"] : [t("Reported as failed by {by}", step), "bad"];

export const settledBy = (step) =>
  (step.happened ?? step.outcome === "ok")
    ? [t("Settled by {by}: it took effect", step), "good"]
    : [t("Settled by {by}: it took no effect", step), "plain"];

/** Why a write was skipped. */
export const SKIPS = {
  superseded: t("The user wrote again first, so the model decides anew."),
  earlier_denied: t("An earlier write in the same reply was not approved."),
  earlier_failed: t("An earlier write in the same reply did not succeed."),
  earlier_unknown: t("An earlier write in the same reply has an unknown outcome."),
};

/** Why the guard refused a call that had been approved. */
export const BLOCKS = {
  not_authorized: t("The application does not allow this caller to do this."),
  missing_scope: t("The caller lacks a permission that this tool needs."),
  rate_limited: t("The caller has used this tool too often."),
  quota_exceeded: t("The tool's quota is used up."),
  read_only: t("The agent may only read."),
  guard_error: t("The application's check failed. The log says why."),
};

export const OUTCOMES = {
  ok: [t("Done"), "good"],
  invalid: [t("Invalid input"), "bad"],
  denied: [t("Denied"), "plain"],
  failed: [t("Failed"), "bad"],
  unknown: [t("Outcome unknown"), "bad"],
  not_run: [t("Not run"), "plain"],
  pending: [t("Pending"), "wary"],
};

export const STATUSES = {
  answered: [t("Answered"), "good"],
  waiting: [t("Waiting"), "wary"],
  running: [t("Running"), "busy"],
  stopped: [t("Stopped"), "bad"],
};

const RAISE_LIMIT = t("The user can ask again. If it happens often, have a developer raise the limit.");
const REWORD = t("Ask the user to put the request differently.");
const SEE_CALLS = t("The timeline shows which call it was. Mend the cause, and have the user ask again.");

/** For each reason to stop: its name, and what to do next. */
export const STOPS = {
  // Only the run's `error` tells whether the API was at fault, and a line in a list has none.
  api_error: [
    t("Interrupted"),
    t("Resume it once the API is back. It goes on where it stopped, and repeats no write."),
  ],
  cancelled: [t("Cancelled"), t("Nothing more will run. The user can send a new message.")],
  unverified: [t("Answer held back"), t("The user got no answer. The timeline shows what was sent back, and why.")],
  max_rounds: [t("Out of rounds"), RAISE_LIMIT],
  deadline: [t("Out of time"), RAISE_LIMIT],
  budget: [t("Over budget"), RAISE_LIMIT],
  truncated: [t("Reply cut off"), RAISE_LIMIT],
  refused: [t("Model declined"), REWORD],
  empty: [t("Empty reply"), REWORD],
  tool_required: [t("Tool not called"), REWORD],
  repeating: [t("Going in circles"), SEE_CALLS],
  tool_failed: [t("Tool failed"), SEE_CALLS],
  protocol: [t("Malformed reply"), t("Have a developer check the model and the gateway.")],
};

// The errors that stop a run as `api_error` though the API had no part in them.
const OWN_FAULTS = { setup_error: t("Setup failed"), worker_error: t("Service failure") };

export function adviceFor({ reason, error }) {
  if (reason !== "api_error") return STOPS[reason]?.[1];
  if (Object.hasOwn(OWN_FAULTS, error?.type)) {
    return t("The service could not take it up, and its log says why. Resume it once that is mended.");
  }
  const isRefusal = error?.status >= 400 && error.status < 500 && ![408, 409, 429].includes(error.status);
  return isRefusal
    ? t(
        "The API refused the request, and will again. Have a developer check the key, the credit and the model, and then resume it.",
      )
    : STOPS.api_error[1];
}

/** For a whole run or its line in a list. No answer makes a run good while one of its writes is in doubt. */
export function standingOf(run) {
  const isInDoubt = (run.unsettled.length ?? run.unsettled) > 0;
  if (isInDoubt && run.status === "answered") return [OUTCOMES.unknown];
  const passing = run.cancelling ? t("Cancelling") : run.queued && t("Queued");
  return [passing ? [passing, "busy"] : endingOf(run), ...(isInDoubt ? [OUTCOMES.unknown] : [])];
}

export function endingOf({ status, reason, error }) {
  if (reason === "api_error" && error) return [OWN_FAULTS[error.type] ?? t("API failure"), "bad"];
  return reason ? [STOPS[reason]?.[0] ?? reason, reason === "cancelled" ? "plain" : "bad"] : STATUSES[status];
}
