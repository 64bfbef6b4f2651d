import { useChat } from "@ai-sdk/react";
import { isToolUIPart } from "ai";
import { useEffect, useState } from "react";
import { Call } from "./call.jsx";
import { Failure } from "./failure.jsx";
import { useWords } from "./words.js";

const SLOW_MS = 15_000;

/** A turn: the customer's message, and the reply or the reason why there is none. */
export function Messages({ turn, conversation }) {
  const words = useWords();
  // Draws the turn again as its reply streams in.
  useChat({ chat: turn });
  const { prompt, reply, failure } = turn;
  const parts = (message) => message.parts.map((part, place) => <Part key={part.toolCallId ?? place} {...{ part, turn }} />);
  return (
    <article id={turn.key} aria-busy={turn.isRunning}>
      <div className={reply ? "user" : "user unsent"}>{parts(prompt)}</div>
      {!reply && !failure && <p className="receipt">{words.sending}</p>}
      {!reply && failure && (
        <Failure {...failure}>
          {![403, 413, 422].includes(failure.status) && <button onClick={() => conversation.sendAgain(turn)}>{words.retry}</button>}
          <button onClick={() => conversation.remove(turn)}>{words.remove}</button>
        </Failure>
      )}
      {reply && (
        <div className="assistant">
          {parts(reply)}
          {turn.isRunning && <Working turn={turn} />}
          {reply.metadata.status === "stopped" && <Stopped turn={turn} />}
        </div>
      )}
    </article>
  );
}

function Part({ part, turn }) {
  const words = useWords();
  if (isToolUIPart(part)) return <Call {...{ part, turn }} />;
  if (part.type === "text") return <p className="text" dir="auto">{part.text}</p>;
  if (part.type === "data-joined") return <div className="user"><p className="text" dir="auto">{part.data}</p></div>;
  if (part.type !== "file") return null;
  if (part.mediaType.startsWith("image/")) return <img src={part.url} alt={words.picture} />;
  return <p className="text">{part.filename ?? words.file}</p>;
}

function Working({ turn }) {
  const words = useWords();
  const [isSlow, setSlow] = useState(false);
  useEffect(() => {
    setSlow(false);
    const timer = setTimeout(() => setSlow(true), SLOW_MS);
    return () => clearTimeout(timer);
  }, [turn.reply]);
  const isStopping = turn.isStopping || turn.reply.metadata.cancelling;
  return (
    <>
      <p className="progress">
        <span role="status">{isStopping ? words.stopping : isSlow ? words.slow : words.thinking}</span>
        {!isStopping && <button onClick={() => turn.cancel()}>{words.stop}</button>}
      </p>
      {turn.failure?.action === "stop" && <Failure {...turn.failure} />}
    </>
  );
}

function Stopped({ turn }) {
  const words = useWords();
  const { reason } = turn.reply.metadata;
  const canRetry = reason === "api_error";
  return (
    <>
      <p className="ending" role="status">
        <span>{words.stopped[reason] ?? words.stopped.other}</span>
        {canRetry && <button onClick={() => turn.retry()}>{words.retry}</button>}
      </p>
      {canRetry && turn.failure?.action === "retry" && <Failure {...turn.failure} />}
    </>
  );
}
