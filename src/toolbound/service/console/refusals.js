// The service explains a refusal to a developer, in English. This says what it means for an operator.
import { t } from "./language.js";

const BY_STATUS = {
  401: t("Your token is no longer valid."),
  403: t("Your token does not allow this."),
  404: t("It has been erased, or your token does not reach it."),
  409: t("This has changed since you saw it. Look at it again before you decide."),
  413: t("That is too long to send. Shorten it."),
  429: t("The service is too busy for this now. Try again in a moment."),
  503: t("The service cannot use its records just now."),
};

// The refusals for which the status alone would give the wrong advice. A test holds these to the service's words.
const BY_WORDS = [
  [/The run is at work/, t("The run is still at work. Try again when it has ended or waits.")],
  [/There is no tool/, t("Its tool is gone. Deny the call, or have a developer restore the tool.")],
  [/a validator of its tool failed/, t("The tool could not check this input. Try again, or tell a developer.")],
  [/still has a masked part/, t("A field that you changed still has a masked part. Type all of its value.")],
  [/are screened/, t("This run belongs to another agent, whose own service must take your text.")],
];

export function refusal(status, detail) {
  const known = BY_WORDS.find(([words]) => words.test(detail));
  if (known) return known[1];
  if (BY_STATUS[status]) return BY_STATUS[status];
  if (status >= 500) return t("The service has failed. Its log says why.");
  const fields = [...new Set(detail.split("\n").map(fieldIn).filter(Boolean))].join(", ");
  return fields
    ? t("This was not accepted. Check these fields: {fields}", { fields })
    : t("This was not accepted. Check what you entered.");
}

/** A fault is listed as "- amount: expected integer", or as "- input: 'amount' is a required property". */
function fieldIn(line) {
  const [, path, missing] = line.match(/^- (.+?): (?:'(.+)' is a required property)?/) ?? [];
  return [["input", "answer", "request"].includes(path) ? null : path, missing].filter(Boolean).join(".");
}
