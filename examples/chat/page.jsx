import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  getToolName,
  isToolUIPart,
  lastAssistantMessageIsCompleteWithApprovalResponses as hasApprovals,
  lastAssistantMessageIsCompleteWithToolCalls as hasOutputs,
} from "ai";
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";

const api = "/assistant/v1/chat";
const id = "example";
const headers = { Authorization: `Bearer ${new URLSearchParams(location.hash.slice(1)).get("token")}` };

const transport = new DefaultChatTransport({
  api,
  headers,
  // The service has the history. Leaving it out keeps a long chat within the limit on a request's size.
  prepareSendMessagesRequest: ({ id, messages, trigger, messageId }) => ({
    body: { id, trigger, messageId, messages: [messages.find((m) => m.id === messageId) ?? messages.at(-1)] },
  }),
});

async function load() {
  const response = await fetch(`${api}/${id}/messages`, { headers });
  if (!response.ok) throw new Error(await response.text());
  return (await response.json()).messages;
}

function Chat({ stored }) {
  const [progress, setProgress] = useState({});
  const chat = useChat({
    id,
    transport,
    messages: stored,
    resume: true,
    sendAutomaticallyWhen: (chat) => hasApprovals(chat) || hasOutputs(chat),
    onData: ({ type, data }) => type === "data-progress" && setProgress((all) => ({ ...all, [data.toolCallId]: data.text })),
    onToolCall({ toolCall: { toolName, toolCallId } }) {
      if (toolName !== "time_zone") return;
      chat.addToolOutput({ tool: toolName, toolCallId, output: Intl.DateTimeFormat().resolvedOptions().timeZone });
    },
  });
  const isBusy = chat.status === "submitted" || chat.status === "streaming";
  const last = chat.messages.at(-1);

  // A reply can go on while no stream is open: an operator decides, or it ends just before the page reconnects.
  const isUnfinished = chat.messages.some(({ metadata }) => ["running", "waiting"].includes(metadata?.status));
  useEffect(() => {
    if (chat.status !== "ready" || !isUnfinished) return;
    let isCurrent = true;
    // Only news replaces the messages, or it would undo an approval that has not been sent yet.
    const standing = (messages) => JSON.stringify(messages.map((message) => message.metadata));
    function take(fresh) {
      if (!isCurrent || standing(chat.messages) === standing(fresh)) return;
      chat.setMessages(fresh);
      // Only a stream gives the browser a write to make.
      if (fresh.at(-1)?.metadata.pending.some(({ reason }) => reason === "external")) chat.resumeStream();
    }
    const timer = setInterval(() => load().then(take, console.warn), 3000);
    return () => {
      isCurrent = false;
      clearInterval(timer);
    };
  }, [chat.status, chat.messages, isUnfinished]);

  async function decide(message, part, approved) {
    await chat.addToolApprovalResponse({ id: part.approval.id, approved });
    // The SDK's rules for sending look only at the last message.
    if (message.id !== last.id) chat.sendMessage();
  }

  function send(event) {
    event.preventDefault();
    const { text, files } = event.target.elements;
    if (text.value.trim() || files.files.length) chat.sendMessage({ text: text.value, files: files.files });
    event.target.reset();
  }

  // The SDK's `stop` only hangs up. A reply's id is its run's.
  const cancel = () => fetch(`/assistant/v1/runs/${last.id}/cancel`, { method: "POST", headers });

  return (
    <>
      <h1>Shop assistant</h1>
      {chat.messages.map((message) => (
        <div key={message.id} className={message.role}>
          {message.parts.map((part, place) => (
            <Part key={place} {...{ part, isBusy }} progress={progress[part.toolCallId]} decide={(yes) => decide(message, part, yes)} />
          ))}
        </div>
      ))}
      {chat.error && (
        <p role="alert">
          {chat.error.message} <button onClick={() => chat.regenerate()}>Retry</button>
        </p>
      )}
      <form onSubmit={send}>
        <input name="text" aria-label="Message" placeholder="Where is order 7?" autoComplete="off" autoFocus />
        <input name="files" aria-label="Files" type="file" accept="image/*,.pdf,.txt" multiple />
        {chat.status === "streaming" && last.role === "assistant" && <button type="button" onClick={cancel}>Stop</button>}
        <button disabled={isBusy}>Send</button>
      </form>
    </>
  );
}

// The model writes the input, and characters that are invisible or reorder text could disguise what the user approves.
const UNSEEN = /(?! )[\p{Cc}\p{Cf}\p{Z}\p{Default_Ignorable_Code_Point}]/gu;
const spelledOut = (input) => JSON.stringify(input ?? {}).replace(UNSEEN, (each) => `\\u{${each.codePointAt(0).toString(16)}}`);

function Part({ part, progress, isBusy, decide }) {
  if (part.type === "text") return <p>{part.text}</p>;
  if (part.type === "file") return part.mediaType.startsWith("image/") ? <img src={part.url} alt="Sent picture" /> : <p>{part.filename}</p>;
  if (!isToolUIPart(part)) return null;
  const news = {
    "input-available": progress ?? "Working…",
    "approval-requested": "Shall I go ahead?",
    "approval-responded": "Noted.",
    "output-available": JSON.stringify(part.output),
    "output-error": part.errorText,
    "output-denied": "Denied.",
  };
  // Defaults and validators may change the input, and the user must see what will really run.
  const asked = (part.state === "approval-requested" && part.approval.descriptor) || {};
  return (
    <div className="call">
      <code><bdo dir="ltr">{getToolName(part)} {spelledOut(asked.arguments ?? part.input)}</bdo></code>
      {asked.cause && <small>Asking again: {asked.cause}</small>}
      <small>{news[part.state]}</small>
      {part.state === "approval-requested" && (
        <>
          <button disabled={isBusy} onClick={() => decide(true)}>Approve</button>
          <button disabled={isBusy} onClick={() => decide(false)}>Deny</button>
        </>
      )}
    </div>
  );
}

const root = createRoot(document.querySelector("main"));
load().then(
  (stored) => root.render(<Chat stored={stored} />),
  (error) => root.render(<p role="alert">Open the address that the server printed. {error.message}</p>),
);
