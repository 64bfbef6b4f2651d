// The way in: who is signed in, and what follows when that or the address changes.
import { Api } from "./api.js";
import { isSupported } from "./json.js";
import { onKey } from "./keys.js";
import { isChinese, t } from "./language.js";
import { href, takeToken } from "./route.js";
import { redraw, show } from "./screen.js";
import { Session } from "./session.js";
import { shell, signInPage } from "./shell.js";
import { stored } from "./stored.js";

const RETRY_MS = 3000;
let api = null;
let session = null;

function drop() {
  session?.end();
  api = session = null;
  document.title = "toolbound";
}

function askForToken(problem) {
  drop();
  stored.clear();
  show(() => signInPage({ signIn, problem }));
  document.getElementById("token").focus();
}

function signOut() {
  history.replaceState(null, "", href("inbox"));
  askForToken();
}

function signIn(token) {
  // A header cannot hold anything else.
  if (!/^[ -~]+$/.test(token)) return askForToken(t("That token is not valid."));
  drop();
  if (token !== stored.get("token")) stored.clear();
  stored.set("token", token);
  const refused = () =>
    own === api && askForToken(session ? t("Your token is no longer valid.") : t("That token is not valid."));
  const own = (api = new Api(token, refused, redraw));
  show(() => signInPage({ signIn, isBusy: true, problem: own.delay?.message }));
  connect(own, signOut);
}

/** The application's own login may be enough. Signing out of that is the application's business too. */
function tryCookie() {
  const refused = () =>
    own === api && askForToken(session && t("Your login has ended. Log in again, and reload this page."));
  const own = (api = new Api(null, refused, redraw));
  show(() => own.delay && signInPage({ signIn, problem: own.delay.message }));
  connect(own, null);
}

// An outage is no reason to forget a token, so this tries until it is accepted, refused or replaced.
async function connect(own, leave) {
  const me = await own.get("me", {}).catch((error) => error);
  if (own !== api) return;
  if (me instanceof Error) {
    show(() => signInPage({ signIn, problem: `${me.message} ${t("Trying again…")}` }));
    setTimeout(() => own === api && connect(own, leave), RETRY_MS);
    return;
  }
  const opened = (session = new Session(own, me));
  show(() => []);
  opened.navigate();
  show(() => shell(opened, leave));
}

function start() {
  const token = takeToken() || stored.get("token");
  if (token) signIn(token);
  else tryCookie();
  addEventListener("hashchange", () => {
    const given = takeToken();
    if (given) signIn(given);
    else session?.navigate();
  });
  addEventListener("online", () => session?.refresh());
  addEventListener("visibilitychange", () => document.hidden || session?.refresh());
  addEventListener("keydown", (event) => session && !session.question && onKey(event));
}

document.documentElement.lang = isChinese ? "zh-Hans" : "en";
if (isSupported) start();
else show(() => t("This browser is too old to show long numbers exactly. Please update it."));
