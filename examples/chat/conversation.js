import { generateId } from "ai";
import * as service from "./service.js";
import { Turn } from "./turn.js";

// Over HTTP/1.1 a browser opens six connections to a site. Each running turn holds one, and Stop needs one too.
const MOST_RUNNING = 3;

const isOpen = ({ status }) => status === "running" || status === "waiting";
const orderOf = (turn) => turn.reply?.metadata.order;
const contentOf = ({ parts }) => JSON.stringify(parts.map((part) => part.text ?? part.url));

/** The turns of the chat, kept up to date with the service. `onChange` is called whenever there is news to draw. */
export class Conversation {
  /** "connecting", "open", "lost" or "signedOut". */
  connection = "connecting";
  isLoaded = false;
  /** The cursor of the page before those that are loaded, if there is one. */
  earlier = null;
  turns = [];
  #adding = Promise.resolve();
  #following;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  get canSend() {
    return this.isLoaded && this.turns.filter((turn) => turn.isRunning).length < MOST_RUNNING;
  }

  /** Whether the turn is from before the loaded pages. It is there because something in it was waiting. */
  isEarlier(turn) {
    return this.earlier !== null && orderOf(turn) < this.earlier;
  }

  send(parts, id = generateId()) {
    this.#add([{ id, role: "user", parts }]).send();
  }

  /** The service knows a message by its id, so this is safe even if the first attempt did arrive. */
  sendAgain(turn) {
    this.remove(turn);
    this.send(turn.prompt.parts, turn.prompt.id);
  }

  remove(turn) {
    this.turns = this.turns.filter((each) => each !== turn);
    this.#onChange();
  }

  /** Loads the newest page at first, and then each time the one before. */
  async loadPage() {
    const { messages, next } = await service.getPage(this.earlier);
    for (let place = 0; place < messages.length; place += 2) {
      if (!this.#find(messages[place + 1].id)) this.#add(messages.slice(place, place + 2));
    }
    this.earlier = next;
    this.isLoaded = true;
    this.#onChange();
  }

  /** Follows the chat, and connects again whenever the connection ends. A hidden tab gives its connection up. */
  async connect() {
    this.#following?.abort();
    const { signal } = (this.#following = new AbortController());
    while (!signal.aborted && !document.hidden) {
      try {
        if (!this.isLoaded) await this.loadPage();
        await this.#follow(signal);
      } catch ({ status }) {
        if (status === 401) return this.#setConnection("signedOut");
        if (!signal.aborted) this.#setConnection("lost");
      }
      await new Promise((resolve) => setTimeout(resolve, service.retryDelay()));
    }
  }

  async #follow(signal) {
    let isBeforePages = this.earlier !== null;
    for await (const { event, run } of service.follow(signal)) {
      const turn = this.#find(run.id);
      if (event === "ready" || (turn && !this.isEarlier(turn))) isBeforePages = false;
      if (event === "ready") this.#setConnection("open");
      if (event === "gone") this.remove(turn);
      // Of the runs before the loaded pages, only those that are still open are worth fetching.
      if (event === "run" && (turn || isOpen(run) || !isBeforePages)) this.#heard(run);
    }
  }

  #heard(run) {
    const turn = this.#find(run.id);
    if (!turn) {
      // If it cannot be read, connect again to hear of it again.
      const giveUp = () => setTimeout(() => this.connect(), service.retryDelay());
      this.#adding = this.#adding.then(() => this.#addRun(run)).catch(giveUp);
    } else if (!hasEndedAs(turn.reply, run)) {
      turn.refresh();
    }
  }

  /** A run that began in another tab, or before the loaded pages. */
  async #addRun(run) {
    // It may be that of a message which this page is sending.
    await Promise.all(this.turns.filter((turn) => !turn.reply).map((turn) => turn.idle));
    if (this.#find(run.id)) return this.#heard(run);
    const messages = await Promise.all([`${run.id}.prompt`, run.id].map(service.getMessage));
    // A message can arrive although its response is lost. Then it must not stay on the page as unsent too.
    const unsent = this.turns.filter((turn) => turn.failure && !turn.reply);
    this.remove(unsent.find((turn) => contentOf(turn.prompt) === contentOf(messages[0])));
    const turn = this.#find(run.id) ?? this.#add(messages);
    if (isOpen(turn.reply.metadata)) turn.refresh();
  }

  #find(id) {
    return this.turns.find((turn) => turn.reply && turn.reply.id === id);
  }

  #add(messages) {
    const turn = new Turn(messages, this.#onChange);
    const later = this.turns.findIndex((each) => orderOf(each) > orderOf(turn));
    this.turns.splice(later < 0 ? this.turns.length : later, 0, turn);
    this.#onChange();
    return turn;
  }

  #setConnection(connection) {
    this.connection = connection;
    this.#onChange();
  }
}

/** Whether the page already shows how the run ended. A write of unknown outcome can still be settled after that. */
function hasEndedAs({ metadata, parts }, run) {
  const isUnsure = parts.some((part) => part.errorText?.startsWith("unknown"));
  const canGoOn = isOpen(run) || run.reason === "api_error";
  return metadata.status === run.status && metadata.reason === run.reason && !canGoOn && !isUnsure;
}
