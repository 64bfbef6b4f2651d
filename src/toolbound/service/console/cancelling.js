// Cancelling cannot be undone, so the operator is asked first, and shown which run it is.
import { callerOf } from "./format.js";
import { t } from "./language.js";
import { redraw } from "./screen.js";

export const canCancel = (run) => run.may.includes("cancel") && !run.cancelling && !isOver(run);

const isOver = (run) => ["answered", "stopped"].includes(run.status) && run.reason !== "api_error";

/** For an operator who has asked to cancel the run. The service takes that without a word if the run has ended. */
export const lateCancel = (run) =>
  isOver(run) && run.reason !== "cancelled" && t("It was not cancelled: the run had ended first.");

export function confirmCancel(session, run) {
  return new Promise((resolve) => {
    session.question = {
      title: t("Cancel this run?"),
      subject: [callerOf(run), run.prompt.slice(0, 200)].filter(Boolean).join("\n"),
      text: t("Its waiting calls will not run, and the user gets no answer. Writes that it has made stay."),
      yes: t("Cancel the run"),
      no: t("Keep it"),
      answer(isYes) {
        session.question = null;
        redraw();
        resolve(isYes);
      },
    };
    redraw();
    document.querySelector("dialog").showModal();
  });
}
