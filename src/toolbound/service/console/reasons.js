// What an approver weighs besides a call's input: what its caps have used, and where its values came from.
import { h } from "./dom.js";
import { exactly, span } from "./format.js";
import { readable } from "./json.js";
import { t } from "./language.js";
import { chip, facts, table } from "./parts.js";
import { runHref } from "./route.js";

const ORIGINS = {
  user: () => [t("The user's own words"), "good"],
  result: (source) => [t("A result of {tool}", source), "good"],
  approver: () => [t("An approver's edit"), "good"],
  default: () => [t("Its default"), "good"],
  untrusted: (source) => [
    source.tool ? t("Only an untrusted result of {tool}", source) : t("Only an untrusted prompt"),
    "bad",
  ],
  unknown: () => [t("No trusted source"), "bad"],
};

export const isRoutine = (reason) => ["approval_required", "external"].includes(reason);

export function sourcesView({ sources }) {
  // The model may have chosen a part of the name, so it is shown as a field's name is.
  const row = (source) => [readable(source.argument).slice(1, -1), chip(ORIGINS[source.origin](source))];
  return sources && h(".sources", null, table(sources.map(row)));
}

/** The caps that the call goes over come first. */
export const capsView = ({ caps }) =>
  caps && h(".caps", null, caps.toSorted((a, b) => b.is_passed - a.is_passed).map(capView));

function capView(cap) {
  const use = ({ id, amount }) =>
    h("li", null, id ? h("a", { href: runHref(id) }, id) : t("An erased run"), ` (${exactly(amount)})`);
  const rule = [
    cap.of === "function" ? t("A computed amount") : (cap.of ?? t("Calls")),
    cap.per
      ? t("for each {name}", { name: cap.per === "function" ? t("computed key") : cap.per })
      : t("for each caller"),
    cap.window ? t("within {span}", { span: span(cap.window) }) : t("for ever"),
  ];
  const standing = cap.is_passed ? [t("Over the cap"), "bad"] : [t("Within the cap"), "good"];
  const figures = [
    [t("This call"), h("strong", null, exactly(cap.amount))],
    [t("Already used"), cap.used === null ? t("Only operators see this") : exactly(cap.used)],
    [t("Limit"), exactly(cap.limit)],
    [t("Last used by"), cap.runs?.length > 0 && h("ul", null, cap.runs.map(use))],
  ];
  return h(".cap", null, h("p", null, chip(standing), " ", rule.join(" · ")), facts(figures, "fields"));
}
