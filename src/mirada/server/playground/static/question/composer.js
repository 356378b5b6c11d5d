// The message being written: its text, files and options.

import { NOUNS, attach } from "./attachment.js";
import { announce, byId, make, set } from "../dom.js";
import { bytes, count, line } from "../format.js";
import { onFiles } from "./intake.js";
import { thumbnail } from "../thumbnails.js";
import { total, warningsOf } from "../request.js";

export class Composer {
  #model;
  #onChange;
  #chips = new Map();
  #attaching = Promise.resolve();

  constructor(model, onChange) {
    [this.#model, this.#onChange] = [model, onChange];
    const [form, question] = [byId("composer"), byId("question")];
    for (const element of form.querySelectorAll("[data-task]")) element.hidden = element.dataset.task !== model.task;
    byId("picker").multiple = model.task === "chat";
    byId("attach").hidden = model.takes.length === 0;
    form.hidden = false;
    form.oninput = (event) => event.target.type === "file" || onChange();
    form.addEventListener("invalid", () => this.#showOptions(true), true);
    byId("toggle").onclick = () => this.#showOptions(byId("options").hidden);
    question.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    };
    byId("options").onkeydown = (event) => {
      if (event.key === "Enter" && event.target.tagName === "INPUT") event.preventDefault(); // it would press Send or Stop
    };
    onFiles((files) => {
      byId("problem").textContent = "";
      this.#attaching = this.#attaching.then(() => this.#take(files));
    });
    this.focus();
  }

  /** Null while there is nothing to send. */
  get message() {
    const [text, files] = [byId("question").value.trim(), [...this.#chips.keys()]];
    return text || files.length ? { role: "user", text, files } : null;
  }

  set message(message) {
    byId("question").value = message?.text ?? "";
    byId("problem").textContent = "";
    this.#chips.clear();
    byId("attached").replaceChildren();
    message?.files.forEach((attachment) => this.#add(attachment));
  }

  get options() {
    const filled = [...byId("options").querySelectorAll("[name]")].filter((field) => field.value.trim());
    return Object.fromEntries(filled.map(({ name, type, value }) => [name, type === "number" ? +value : value]));
  }

  /** Waits for the files that are being read. False if one is refused meanwhile, since the message would lack it. */
  async complete() {
    const known = byId("problem").textContent;
    await this.#attaching;
    return byId("problem").textContent === known;
  }

  focus() {
    byId(this.#model.task === "chat" ? "question" : "attach").focus();
  }

  /** `groups` are from `byFile`. */
  showCosts(groups) {
    for (const { attachment, entries } of groups) {
      const chip = this.#chips.get(attachment);
      if (!chip) continue;
      chip.querySelector(".note").textContent = line(NOUNS[attachment.kind], count(total(entries, "tokens"), "token"));
      chip.querySelector(".warning").textContent = warningsOf(entries).join("\n");
    }
  }

  #showOptions(shown) {
    byId("options").hidden = !shown;
    byId("toggle").setAttribute("aria-expanded", shown);
  }

  async #take(files) {
    for (const file of files) {
      const waiting = make("li.chip.stale", make("span.name", file.name), make("span.note", "reading…"));
      byId("attached").append(waiting);
      try {
        if (this.#model.task === "transcribe" && this.#chips.size) {
          throw new Error(`${file.name}: one recording is transcribed at a time`);
        }
        this.#add(await attach(file, this.#model));
        announce(`Attached ${file.name}.`);
      } catch (error) {
        byId("problem").append(make("p", error.message));
      }
      waiting.remove();
    }
    this.#onChange();
  }

  #add(attachment) {
    const { name, kind, file, url } = attachment;
    const remove = set(make("button.quiet", "×"), { type: "button", ariaLabel: `Remove ${name}` });
    const about = [make("span.name", name), make("span.note", line(NOUNS[kind], bytes(file.size))), make("span.warning")];
    const chip = make("li.chip", thumbnail(attachment), make("div", ...about), remove);
    remove.onclick = () => {
      this.#chips.delete(attachment);
      URL.revokeObjectURL(url);
      chip.remove();
      this.focus();
      this.#onChange();
    };
    this.#chips.set(attachment, chip);
    byId("attached").append(chip);
  }
}
