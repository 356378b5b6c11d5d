// Turns a user's file into an attachment: {file, name, url, kind}, and for a chat its base64 `data`.

import { json } from "../api.js";
import { bytes } from "../format.js";
import { chatRequest, inPlainWords, wire } from "../request.js";

export const NOUNS = { image: "image", video: "clip", audio: "recording", pdf: "PDF" };

/** Throws if the file cannot be sent. */
export async function attach(file, model) {
  const limit = model.max_body_bytes * (model.task === "chat" ? 3 / 4 : 1); // base64 adds a third
  if (file.size > limit) {
    throw new Error(`${file.name}: it has ${bytes(file.size)}, and a request holds ${bytes(limit)} of files`);
  }
  const attachment = { file, name: file.name, kind: "audio" };
  if (model.task === "chat") {
    attachment.data = await base64(file);
    attachment.kind = await kindOf(attachment, model);
  }
  return { ...attachment, url: URL.createObjectURL(file) };
}

function base64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(";base64,")[1] ?? "");
    reader.onerror = () => reject(new Error(`${file.name}: it cannot be read as a file`));
    reader.readAsDataURL(file);
  });
}

/** The browser's type follows the name, which may mislead: a .webm is often sound alone. So the server decides. */
async function kindOf(attachment, model) {
  const stated = attachment.file.type.replace("application/", "").split("/")[0];
  const kinds = new Set([stated, ...model.takes].filter((kind) => Object.hasOwn(NOUNS, kind)));
  let refusal;
  for (const kind of kinds) {
    const messages = [{ role: "user", text: "", files: [{ ...attachment, kind }] }];
    const request = chatRequest(model, {}, messages);
    try {
      await json("v1/plan", wire(request));
      return kind;
    } catch (error) {
      refusal ??= new Error(inPlainWords(error, request));
      if (error.status !== 400) break;
    }
  }
  throw refusal ?? new Error(`${attachment.name}: this model takes only text`);
}
