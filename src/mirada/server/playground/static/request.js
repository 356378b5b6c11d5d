// A request is {path, fields, files}. In its fields an `Inline` stands for a file, so that it can be sent or written as code.

export class Inline {
  constructor(attachment) {
    this.attachment = attachment;
    this.prefix = `data:${attachment.kind === "pdf" ? "application/pdf" : ""};base64,`;
  }

  toJSON() {
    return this.prefix + this.attachment.data;
  }
}

/** A message is {role, text, files}. */
export function chatRequest(model, { system, max_media_tokens, temperature, max_tokens }, conversation) {
  const messages = system ? [{ role: "system", text: system, files: [] }, ...conversation] : conversation;
  const fields = {
    model: model.name,
    messages: messages.map(({ role, text, files }) => ({ role, content: content(text, files) })),
    temperature,
    max_tokens,
    mm_processor_kwargs: max_media_tokens && { max_media_tokens },
  };
  return { path: "v1/chat/completions", fields, files: messages.flatMap((message) => message.files) };
}

export function transcriptionRequest(model, { language }, recording) {
  return { path: "v1/audio/transcriptions", fields: { model: model.name, language }, files: [recording], form: true };
}

function content(text, files) {
  return files.length ? [...files.map(part), ...(text ? [{ type: "text", text }] : [])] : text;
}

function part(attachment) {
  const [data, type] = [new Inline(attachment), `${attachment.kind}_url`];
  if (attachment.kind === "pdf") return { type: "file", file: { file_data: data, filename: attachment.name } };
  return { type, [type]: { url: data } };
}

export const given = (fields) => Object.entries(fields).filter(([, value]) => value !== undefined);

/** The body to send. A plan takes the same one. */
export function wire({ fields, files, form }) {
  if (!form) return { ...fields, stream: true, stream_options: { include_usage: true } };
  const body = new FormData();
  for (const [name, value] of given({ ...fields, stream: true })) body.append(name, value);
  body.append("file", files[0].file, "recording");
  return body;
}

/** The server names a file by its place in the messages. */
export function inPlainWords(error, { fields, files, form }) {
  if (form) return error.message.replace(/^file\b/, () => files[0].name);
  return error.message.replace(/^messages\[(\d+)\]\.content\[(\d+)\][\w.]*/, (place, message, index) => {
    const found = fields.messages[message]?.content[index];
    return (found?.file?.file_data ?? found?.[found.type]?.url)?.attachment.name ?? place;
  });
}

/** Pairs each file with its entries in a plan or reply. A document has one for each page, and the next starts again. */
export function byFile(files, entries) {
  const groups = [];
  entries.forEach((entry, index) => {
    if (entry.page > entries[index - 1]?.page) groups.at(-1).push(entry);
    else groups.push([entry]);
  });
  return files.map((attachment, index) => ({ attachment, entries: groups[index] ?? [] }));
}

export const total = (entries, field) => entries.reduce((sum, entry) => sum + entry[field], 0);
export const warningsOf = (entries) => [...new Set(entries.flatMap((entry) => entry.warnings))];
