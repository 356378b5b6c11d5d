// A request as code. Files are read by name when it runs, and the key comes from the environment.

import { address, hasKey } from "../api.js";
import { Inline, given } from "../request.js";

const OPENAI_FIELDS = ["model", "messages", "temperature", "max_tokens", "language"];
const WIDTH = 100;

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const literal = JSON.stringify; // JSON's strings and numbers are Python's too

/** JSON, on one line where that fits. `inline` spells a file. */
function spell(value, inline, indent = "") {
  if (value instanceof Inline) return inline(value);
  if (typeof value !== "object") return literal(value);
  const [list, deeper] = [Array.isArray(value), `${indent}    `];
  const items = given(value).map(([key, item]) => (list ? "" : `${literal(key)}: `) + spell(item, inline, deeper));
  const flat = items.join(", ");
  const fits = indent.length + flat.length < WIDTH && !flat.includes("\n");
  const inner = fits ? flat : `\n${deeper}${items.join(`,\n${deeper}`)}\n${indent}`;
  return list ? `[${inner}]` : `{${inner}}`;
}

export function curl({ path, fields, files, form }) {
  const start = [`curl ${quoted(address(path))}`, ...(hasKey() ? ['-H "Authorization: Bearer $MIRADA_API_KEY"'] : [])];
  const command = (...options) => [...start, ...options].join(" \\\n  ");
  if (form) {
    const options = given(fields).map(([name, value]) => `--form-string ${quoted(`${name}=${value}`)}`);
    return command(...options, `-F 'file=@-;filename=recording' < ${quoted(files[0].name)}`); // -F reads ; and , in a name
  }
  // The body is piped, since an argument cannot hold a file. JSON has no raw NUL, so that marks the files' places.
  const pieces = spell(fields, ({ prefix }) => `"${prefix}\0"`).split("\0");
  const steps = pieces.flatMap((piece, index) => [
    `printf %s ${quoted(piece)}`,
    ...(files[index] ? [`base64 < ${quoted(files[index].name)} | tr -d '\\n'`] : []),
  ]);
  return `{\n${steps.join("\n")}\n} | ${command("-H 'Content-Type: application/json' --data-binary @-")}`;
}

export function python({ fields, files, form }) {
  const inline = ({ prefix, attachment }) => `${literal(prefix)} + encoded(${literal(attachment.name)})`;
  const argument = ([name, value]) => `    ${name}=${spell(value, inline, "    ")},`;
  const extra = given(fields).filter(([name]) => !OPENAI_FIELDS.includes(name));
  const encodes = !form && files.length > 0;
  const key = hasKey() ? 'os.environ["MIRADA_API_KEY"]' : '"unused"';
  const imports = [encodes && "import base64", hasKey() && "import os", files.length && "from pathlib import Path"];
  const call = [
    `client = OpenAI(base_url=${literal(address("v1"))}, api_key=${key})`,
    `reply = client.${form ? "audio.transcriptions" : "chat.completions"}.create(`,
    form && `    file=Path(${literal(files[0].name)}),`,
    ...given(fields).filter(([name]) => OPENAI_FIELDS.includes(name)).map(argument),
    extra.length && argument(["extra_body", Object.fromEntries(extra)]),
    ")",
    `print(reply.${form ? "text" : "choices[0].message.content"})`,
  ];
  const helper = ["", "def encoded(name):", "    return base64.b64encode(Path(name).read_bytes()).decode()", ""];
  const blocks = [imports.filter(Boolean), ["from openai import OpenAI"], encodes ? helper : [], call.filter(Boolean)];
  return blocks.map((lines) => lines.join("\n")).filter(Boolean).join("\n\n");
}
