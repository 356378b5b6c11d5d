// Sends messages, and remembers those that the model answered.

import { events } from "./api.js";
import { Composer } from "./question/composer.js";
import { Cost } from "./question/cost.js";
import { announce, byId } from "./dom.js";
import { byFile, chatRequest, inPlainWords, transcriptionRequest, wire } from "./request.js";
import { Turn } from "./answer/turn.js";

export class Conversation {
  #model;
  #composer;
  #cost = new Cost();
  #history = [];
  #running = null;

  constructor(model) {
    this.#model = model;
    this.#composer = new Composer(model, () => this.#refresh());
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      this.#send();
    };
    byId("send").onclick = (event) => {
      if (!this.#running) return;
      event.preventDefault();
      if (event.detail < 2) this.#running.abort(); // a double click on Send is not a stop
    };
    addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing && !byId("by-hand").open) this.#running?.abort();
    });
    byId("clear").onclick = () => this.#clear();
    this.#refresh();
  }

  #request(message) {
    const [model, { options }] = [this.#model, this.#composer];
    if (model.task === "transcribe") return transcriptionRequest(model, options, message.files[0]);
    return chatRequest(model, options, [...this.#history, message]);
  }

  #refresh() {
    const [{ message }, chats, begun] = [this.#composer, this.#model.task === "chat", byId("conversation").firstChild];
    byId("send").textContent = this.#running ? "Stop" : chats ? "Send" : "Transcribe";
    byId("send").ariaDisabled = !this.#running && !message; // unlike `disabled`, it keeps the focus
    byId("clear").hidden = !begun || this.#running;
    byId("welcome").hidden = Boolean(begun);
    byId("question").placeholder = this.#history.length ? "Follow up" : "Ask a question";
    if (!message || !chats || this.#running) return this.#cost.clear();
    const request = this.#request(message);
    this.#cost.update(request, (plan) => this.#composer.showCosts(byFile(request.files, plan.media)));
  }

  async #send() {
    if (!(await this.#composer.complete())) return;
    const { message } = this.#composer;
    if (!message || this.#running) return;
    const [request, { plan }] = [this.#request(message), this.#cost];
    const { signal } = (this.#running = new AbortController());
    this.#composer.message = null;
    const turn = new Turn(message, request);
    this.#refresh();
    announce("Answering.");
    let answered = true;
    try {
      for await (const event of events(request.path, wire(request), signal)) turn.add(event);
      turn.finish();
      announce(turn.text || "The answer is empty.");
    } catch (error) {
      answered = signal.aborted && turn.text !== "";
      if (signal.aborted) turn.stop(plan);
      else turn.fail(inPlainWords(error, request));
      announce(signal.aborted ? "Stopped." : "");
    }
    if (answered) this.#history.push(message, { role: "assistant", text: turn.text, files: [] });
    else if (!this.#composer.message) this.#composer.message = message; // to be changed and sent again
    this.#running = null;
    this.#refresh();
  }

  #clear() {
    for (const { url } of this.#history.splice(0).flatMap((message) => message.files)) URL.revokeObjectURL(url);
    byId("conversation").replaceChildren();
    this.#composer.focus();
    this.#refresh();
  }
}
