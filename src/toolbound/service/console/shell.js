// What surrounds the pages: the bar, the notice of an outage, the dialog, and the form for signing in.
import { h } from "./dom.js";
import { zone } from "./format.js";
import { t } from "./language.js";
import { button, empty } from "./parts.js";
import { href } from "./route.js";
import { seesOthers } from "./words.js";

const TABS = { inbox: t("Inbox"), runs: t("Runs"), overview: t("Overview") };
const brand = (tag) =>
  h(`${tag}.brand`, null, h("img", { src: "console/icon.svg", alt: "" }), h("span", null, "toolbound"));

export function shell(session, signOut) {
  const { route, panes, problem } = session;
  const waiting = panes.inbox.total;
  document.title = `${waiting ? `(${waiting}) ` : ""}${TABS[route.page]} · toolbound`;
  const tab = ([page, label]) =>
    h(
      "a",
      { href: href(page), "aria-current": page === route.page && "page" },
      label,
      page === "inbox" && waiting && h("span.count", null, waiting),
    );
  return [
    h(
      "header.bar",
      null,
      button(t("Skip to content"), () => document.querySelector("main").focus(), "skip"),
      brand("span"),
      h("nav.tabs", { "aria-label": t("Pages") }, Object.entries(TABS).map(tab)),
      identity(session.me, signOut),
    ),
    h("main", { key: route.page, class: `${route.page}-page`, tabindex: "-1" }, content(session)),
    footer(),
    // It floats, so that nothing moves when it comes or goes.
    h(
      ".outage",
      { role: "alert" },
      problem && h("p", null, problem.message, " ", t("What you see may be out of date. Trying again…")),
    ),
    session.question && dialog(session.question),
  ];
}

function content({ route, panes }) {
  if (route.page !== "runs") return panes[route.page].view();
  return [
    panes.list.view(),
    panes.run?.view() ??
      h(".run.unchosen", null, empty(t("Choose a run"), t("It is shown here, within its conversation."))),
  ];
}

function identity(me, signOut) {
  const reach = seesOthers(me) ? (me.tenant ?? t("All tenants")) : t("Own runs only");
  const isReader = seesOthers(me) && !["runs:approve", "runs:confirm"].some((scope) => me.scopes.includes(scope));
  return h(
    ".identity",
    null,
    h("p", null, h("strong", null, me.id), h("span.dim", null, reach, isReader && ` · ${t("Read only")}`)),
    signOut && button(t("Sign out"), signOut, "quiet"),
  );
}

function footer() {
  const hint = (keys, text) =>
    h(
      "span.hint",
      null,
      keys.map((key) => h("kbd", null, key)),
      text,
    );
  return h(
    "footer",
    null,
    hint(["j", "k"], t("Next, previous")),
    hint(["/"], t("Search")),
    hint(["1", "2", "3"], t("Pages")),
    h("span.zone", null, t("Times are in {zone}", { zone })),
  );
}

function dialog({ title, subject, text, yes, no, answer }) {
  const close = (isYes) => (event) => {
    event.target.closest("dialog").close();
    answer(isYes);
  };
  return h(
    "dialog",
    { "aria-labelledby": "question", oncancel: close(false) },
    h("h2", { id: "question" }, title),
    h("blockquote", null, subject),
    h("p", null, text),
    h(
      ".buttons",
      null,
      button(no, close(false)),
      button(yes, (event) => event.detail < 2 && close(true)(event), "danger"),
    ),
  );
}

export function signInPage({ signIn, problem, isBusy }) {
  const onsubmit = (event) => {
    event.preventDefault();
    const token = event.target.elements.token.value.trim();
    event.target.reset();
    signIn(token);
  };
  const field = {
    id: "token",
    type: "password",
    autocomplete: "off",
    required: true,
    "aria-describedby": "token-help",
  };
  const form = h(
    "form.panel",
    { onsubmit },
    brand("h1"),
    h("label", { for: "token" }, t("Token")),
    h("input", field),
    h("p.dim", { id: "token-help" }, t("It is kept in this tab only, until you sign out or close it.")),
    h("", { role: "alert" }, problem && h("p.note.bad", null, problem)),
    h("button.primary", null, isBusy ? t("Signing in…") : t("Sign in")),
  );
  return h("main.sign-in", null, form);
}
