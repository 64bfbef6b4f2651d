// A chat of the real AI SDK, without a page. Each line of input calls a method, and gets a line with the chat's state.
import { createInterface } from "node:readline";

const [release, api, id, token] = process.argv.slice(2);
const sdk = await import(release);
const headers = { Authorization: `Bearer ${token}` };
const seen = { toolCalls: [], data: [], posts: 0 };
let chat, outputs;

async function stored() {
  const { messages } = await (await fetch(`${api}/${encodeURIComponent(id)}/messages`, { headers })).json();
  return messages.length ? sdk.validateUIMessages({ messages }) : [];
}

// What `useChat` does, with a plain object in place of React's state.
async function open({ answers = {}, trim = false } = {}) {
  await chat?.stop();
  outputs = answers;
  const state = {
    status: "ready",
    messages: await stored(),
    snapshot: (value) => structuredClone(value),
    pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
    replaceMessage: (index, message) => (state.messages = state.messages.with(index, structuredClone(message))),
  };
  const prepareSendMessagesRequest = ({ id, messages, trigger, messageId }) => ({
    body: { id, trigger, messageId, messages: [messages.find((m) => m.id === messageId) ?? messages.at(-1)] },
  });
  const counting = (url, options) => ((seen.posts += options.method === "POST"), fetch(url, options));
  chat = new sdk.AbstractChat({
    id,
    state,
    transport: new sdk.DefaultChatTransport({ api, headers, fetch: counting, ...(trim && { prepareSendMessagesRequest }) }),
    sendAutomaticallyWhen: (chat) =>
      sdk.lastAssistantMessageIsCompleteWithToolCalls(chat) ||
      sdk.lastAssistantMessageIsCompleteWithApprovalResponses(chat),
    onData: (part) => seen.data.push(part),
    onToolCall({ toolCall: { toolName, toolCallId } }) {
      seen.toolCalls.push(toolName);
      if (toolName in outputs) chat.addToolOutput({ tool: toolName, toolCallId, ...outputs[toolName] });
    },
  });
}

for await (const line of createInterface({ input: process.stdin })) {
  const [method, ...args] = JSON.parse(line);
  if (method === "open") await open(...args);
  // The status does not show a reconnection until its response begins.
  else if (method === "resumeToTheEnd") await chat.resumeStream();
  else if (method !== "look") chat[method](...args);
  // What follows from a call without the network is done by then, so the status says whether a request is under way.
  await new Promise(setImmediate);
  console.log(JSON.stringify({ status: chat.status, error: chat.error?.message ?? null, messages: chat.messages, ...seen }));
}
process.exit();
