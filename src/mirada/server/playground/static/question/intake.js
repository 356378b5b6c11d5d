// The three ways that a file arrives: picked, pasted or dropped.

import { byId } from "../dom.js";

export function onFiles(take) {
  const picker = byId("picker");
  byId("attach").onclick = () => picker.click();
  picker.onchange = () => {
    take([...picker.files]);
    picker.value = ""; // or the same file could not be picked again
  };

  addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs copy text along with a picture of it.
    if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
    event.preventDefault();
    take([...files]);
  });

  const mark = (on) => document.body.classList.toggle("dropping", on);
  const withFiles = (handle) => (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    handle(event);
  };
  addEventListener("dragover", withFiles(() => mark(true)));
  addEventListener("dragleave", (event) => event.relatedTarget || mark(false));
  addEventListener("drop", withFiles((event) => (mark(false), take([...event.dataTransfer.files]))));
}
