// One question and its answer, on the page.

import { copyButton } from "./copy.js";
import { byId, make, set } from "../dom.js";
import { count, line, number } from "../format.js";
import { byFile } from "../request.js";
import { seen } from "./seen.js";
import { curl, python } from "./snippets.js";
import { thumbnail } from "../thumbnails.js";
import { timeBar } from "./timing.js";

const ENDINGS = { length: "The answer was cut off at the limit on tokens.", repetition: "The answer began to loop." };
const NEAR_THE_END = 80;

export class Turn {
  #request;
  #thought = set(make("p"), { dir: "auto" });
  #thinking = set(make("details.thinking", make("summary", "Thinking"), this.#thought), { hidden: true, open: true });
  #answer = set(make("p.answer"), { dir: "auto" });
  #reply = set(make("div.reply", this.#thinking, this.#answer), { ariaBusy: true });
  #last = {};
  #ending;

  constructor({ text, files }, request) {
    this.#request = request;
    const shown = files.map((file) => make("figure", preview(file), make("figcaption", file.name)));
    const said = text && set(make("p", text), { dir: "auto" });
    const question = make("div.question", make("h2.unseen", "You"), files.length && make("div.strip", ...shown), said);
    this.#reply.prepend(make("h2.unseen", "The model"));
    byId("conversation").append(make("article", question, this.#reply));
    this.#reply.scrollIntoView();
  }

  get text() {
    return this.#answer.textContent;
  }

  /** Takes an event of a chat or of a transcription. */
  add(event) {
    const { delta, finish_reason } = event.choices[0] ?? {};
    [this.#last, this.#ending] = [event, finish_reason ?? this.#ending];
    following(() => {
      if (delta?.reasoning) {
        this.#thinking.hidden = false;
        this.#thought.append(delta.reasoning);
      }
      if (delta?.content) {
        if (!this.#answer.firstChild) this.#thinking.open = false;
        this.#answer.append(this.#answer.firstChild ? delta.content : delta.content.trimStart());
      }
    });
  }

  finish() {
    const { media = [], warnings = [], usage, timings } = this.#last;
    const remarks = [ENDINGS[this.#ending], ...warnings].map((text) => text && make("p.warning", text));
    this.#close(...remarks, this.#facts(media, make("p.note.tokens", tokens(usage, timings)), timeBar(timings)));
  }

  /** The reply's own figures come with its end, so the plan's stand in. */
  stop(plan) {
    this.#close(make("p.note", "Stopped."), plan?.media.length && this.#facts(plan.media));
  }

  fail(message) {
    this.#close(set(make("p.error", message), { role: "alert" }));
  }

  #facts(media, ...rest) {
    const items = media.length && make("ul", ...byFile(this.#request.files, media).map(seen));
    return make("div.facts", items && set(items, { ariaLabel: "What the model saw" }), ...rest);
  }

  #close(...parts) {
    const actions = [
      this.text && copyButton("Copy answer", () => this.text),
      copyButton("Copy as curl", () => curl(this.#request)),
      copyButton("Copy as Python", () => python(this.#request)),
    ];
    this.#reply.ariaBusy = false;
    const end = this.#reply.offsetTop + this.#reply.offsetHeight;
    following(() => this.#reply.append(...parts.filter(Boolean), make("div.actions", ...actions)), end);
  }
}

function preview(attachment) {
  if (attachment.kind !== "audio") return thumbnail(attachment);
  return set(make("audio"), { src: attachment.url, controls: true, ariaLabel: attachment.name });
}

function tokens(usage, timings) {
  const [read, written] = [usage.prompt_tokens ?? usage.input_tokens, usage.completion_tokens ?? usage.output_tokens];
  const cached = usage.prompt_tokens_details?.cached_tokens;
  return line(
    `${count(read, "token")} read${cached ? `, ${number(cached)} of them reused` : ""}`,
    `${number(written)} written`,
    written > 1 && `${number(Math.round((written - 1) / timings.decode_time))} a second`,
  );
}

/** Keeps the end in view, unless the reader has scrolled away from it, or the text above `kept` would be lost. */
function following(change, kept = Infinity) {
  const scroller = byId("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END;
  change();
  if (atEnd) scroller.scrollTop = Math.min(scroller.scrollHeight, kept - scroller.clientHeight / 4);
}
