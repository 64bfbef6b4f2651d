import { Chat } from "@ai-sdk/react";
import { generateId, getToolName, isToolUIPart } from "ai";
import * as service from "./service.js";

// The tools that are declared with `external="caller"`.
const BROWSER_TOOLS = {
  time_zone: () => Intl.DateTimeFormat().resolvedOptions().timeZone,
};

/**
 * One message of the customer's, and its reply.
 *
 * The SDK expects only a chat's last reply to change, but a refund may be decided many messages later. So each turn is
 * a `Chat` of its own, and a stream, an error or a click can only ever be about its own reply.
 */
export class Turn extends Chat {
  /** The customer's last action, if it did not get through: `{ action, status, callId }`. */
  failure = null;
  /** Whether the reply may be out of date, because it could not be read. */
  isBehind = false;
  isStopping = false;
  /** The id of the call whose answer is on its way to the service. */
  answering = null;
  /** The element that shows a late result, until the customer has seen it. */
  unseen = null;
  /** Resolves once all that has been asked of the turn so far is done. */
  idle = Promise.resolve();
  /** Names the turn on the page. */
  key = generateId();
  #isRefreshDue = false;
  #onChange;

  constructor(messages, onChange) {
    const sendMessages = async (options) => {
      const stream = await service.transport.sendMessages(options);
      // The service stores an answer before it responds.
      this.#set({ answering: null });
      return stream;
    };
    super({ id: service.CHAT, transport: { sendMessages }, messages });
    this.#onChange = onChange;
  }

  get prompt() {
    return this.messages[0];
  }

  /** Undefined until the service has accepted the message. */
  get reply() {
    return this.messages[1];
  }

  get isRunning() {
    return this.reply ? this.reply.metadata.status === "running" : !this.failure;
  }

  get needsAnswer() {
    return this.reply?.metadata.pending.some((call) => call.may && call.reason !== "external") ?? false;
  }

  send() {
    this.#act("send", async () => {
      await this.#stream();
      if (!this.reply) throw this.error;
    });
  }

  decide({ toolCallId, approval }, approved) {
    this.#set({ answering: toolCallId });
    // Another call may be running. Hang up on its stream, since the answer's own stream carries on from there.
    const hungUp = this.stop();
    const decide = async () => {
      await hungUp;
      const before = this.messages;
      await this.addToolApprovalResponse({ id: approval.id, approved });
      // Send it now. The SDK would hold it back until every call has an answer.
      await this.sendMessage();
      if (this.answering === toolCallId) {
        // Take the answer back, or a later request would carry it after the page has said that it failed.
        this.messages = before;
        this.answering = null;
        throw this.error;
      }
    };
    this.#act("decide", decide, toolCallId);
  }

  setUnseen(unseen) {
    this.#set({ unseen });
  }

  /** Goes on from where the model's API failed. Nothing that has been done is done again. */
  retry() {
    this.#act("retry", () => service.resume(this.reply.id));
  }

  /** The SDK's `stop` would only hang up. This does not wait in line, since it is there to end what is ahead of it. */
  async cancel() {
    this.#set({ isStopping: true, failure: null });
    try {
      await service.cancel(this.reply.id);
    } catch ({ status }) {
      this.#set({ isStopping: false, failure: { action: "stop", status } });
    }
    this.refresh();
  }

  /** Reads the reply again, and streams the rest if it is still being written. */
  refresh() {
    if (this.#isRefreshDue) return;
    this.#isRefreshDue = true;
    this.#inLine(async () => {
      this.#isRefreshDue = false;
      try {
        this.messages = [this.prompt, await service.getMessage(this.reply.id)];
        this.#set({ isBehind: false, isStopping: this.isStopping && this.isRunning });
        const isForBrowser = (call) => call.may && call.reason === "external";
        if (this.isRunning || this.reply.metadata.pending.some(isForBrowser)) {
          await this.#stream();
          // A reply that has stopped is an error to the SDK too.
          if (this.error && this.reply.metadata.status !== "stopped") throw this.error;
        }
      } catch ({ status }) {
        // Asking again does not help a customer who is signed out, or whose chat has been erased.
        this.isBehind = status !== 401 && status !== 404;
        if (this.isBehind) setTimeout(() => this.refresh(), service.retryDelay());
      }
    });
  }

  /** Sends the last message, and streams what the reply lacks, until it ends or waits for a person. */
  async #stream() {
    // An answer is in line, and must not wait for this stream to end.
    if (this.answering) return;
    await this.sendMessage();
    const isOurs = (part) => isToolUIPart(part) && part.state === "input-available" && !part.providerExecuted;
    const calls = this.error ? [] : this.reply.parts.filter((part) => isOurs(part) && getToolName(part) in BROWSER_TOOLS);
    for (const call of calls) {
      const tool = getToolName(call);
      await this.addToolOutput({ tool, toolCallId: call.toolCallId, output: await BROWSER_TOOLS[tool](call.input) });
    }
    if (calls.length) await this.#stream();
  }

  #act(action, work, callId) {
    this.#set({ failure: null });
    this.#inLine(async () => {
      try {
        await work();
      } catch (error) {
        this.failure = { action, status: error?.status, callId };
      }
      // Whatever the request seemed to do, the service has the last word.
      if (this.reply) this.refresh();
    });
  }

  /** One request at a time, so that an older copy of the reply never replaces a newer one. */
  #inLine(work) {
    this.idle = this.idle.then(work).finally(this.#onChange);
  }

  #set(fields) {
    Object.assign(this, fields);
    this.#onChange();
  }
}
