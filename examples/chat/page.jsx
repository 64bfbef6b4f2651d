import { useEffect, useRef, useState } from "react";
import { createRoot } from "react-dom/client";
import { Composer } from "./composer.jsx";
import { Conversation } from "./conversation.js";
import { Failure } from "./failure.jsx";
import { Messages } from "./messages.jsx";
import "./page.css";
import { LANGUAGES, useWords, Words } from "./words.js";

function Page({ conversation }) {
  const [words, switchLanguage, otherLanguage] = useLanguage();
  const log = useRef();
  const { turns, connection, isLoaded } = conversation;
  const trouble = words.connection[connection] ?? (turns.some((turn) => turn.isBehind) && words.connection.lost);
  // The last turn is in view anyway.
  const asking = turns.slice(0, -1).filter((turn) => turn.needsAnswer);
  const unseen = turns.find((turn) => turn.unseen)?.unseen;
  const show = (turn) => <Messages key={turn.key} turn={turn} conversation={conversation} />;

  function send(parts) {
    conversation.send(parts);
    // The log is laid out from the bottom, so this is its end.
    log.current.scrollTop = 0;
  }

  return (
    <Words value={words}>
      <header>
        <span className="logo" aria-hidden="true">壶</span>
        <h1>{words.shop} <small>{words.tagline}</small></h1>
        <button lang={otherLanguage.locale} onClick={switchLanguage}>{otherLanguage.name}</button>
      </header>
      {trouble && <p className="banner" role="alert">{trouble}</p>}
      {asking.length > 0 && (
        <button className="banner" onClick={() => document.getElementById(asking[0].key).scrollIntoView()}>
          {words.needsAnswer(asking.length)} ↑
        </button>
      )}
      {unseen && (
        <button className="banner" aria-live="polite" onClick={() => unseen.scrollIntoView({ block: "center" })}>{words.news}</button>
      )}
      {/* A click changes what is under the pointer, so the second half of a double click could land on Stop. */}
      <main ref={log} onClickCapture={(event) => event.detail > 1 && event.stopPropagation()}>
        <div role="log">
          {!isLoaded && !trouble && <p className="progress">{words.loading}</p>}
          {isLoaded && turns.length === 0 && <Welcome onSend={send} />}
          {[
            ...turns.filter((turn) => conversation.isEarlier(turn)).map(show),
            conversation.earlier && <Earlier key="earlier" load={() => conversation.loadPage()} />,
            ...turns.filter((turn) => !conversation.isEarlier(turn)).map(show),
          ]}
        </div>
      </main>
      <Composer canSend={conversation.canSend} onSend={send} />
    </Words>
  );
}

function useLanguage() {
  const [code, setCode] = useState(() => localStorage.getItem("language") ?? navigator.language);
  const [words, other] = code.startsWith("zh") ? [LANGUAGES.zh, LANGUAGES.en] : [LANGUAGES.en, LANGUAGES.zh];
  useEffect(() => {
    document.documentElement.lang = words.locale;
    document.title = words.shop;
  }, [words]);
  function switchLanguage() {
    localStorage.setItem("language", other.locale);
    setCode(other.locale);
  }
  return [words, switchLanguage, other];
}

function Welcome({ onSend }) {
  const words = useWords();
  return (
    <div className="welcome">
      <h2>{words.greeting}</h2>
      {words.suggestions.map((text) => (
        <button key={text} onClick={() => onSend([{ type: "text", text }])}>{text}</button>
      ))}
    </div>
  );
}

function Earlier({ load }) {
  const words = useWords();
  const [{ isLoading, error }, setState] = useState({});
  function onClick() {
    setState({ isLoading: true });
    load().then(() => setState({}), (error) => setState({ error }));
  }
  return (
    <div className="earlier">
      <button disabled={isLoading} onClick={onClick}>{words.earlier}</button>
      {error && <Failure action="earlier" status={error.status} />}
    </div>
  );
}

const root = createRoot(document.getElementById("page"));
const draw = () => root.render(<Page conversation={conversation} />);
const conversation = new Conversation(draw);
draw();
conversation.connect();
// A connection can die without a word while a phone sleeps or changes its network.
for (const event of ["online", "offline", "visibilitychange"]) addEventListener(event, () => conversation.connect());
