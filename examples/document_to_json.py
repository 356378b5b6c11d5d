"""Reads an invoice, from a PDF, a TIFF or a picture, into JSON that follows a schema.

python examples/document_to_json.py invoice.pdf --pages 1-2
"""

import argparse
import json
import sys

from mirada import LLM, SamplingParams

SCHEMA = {
    "type": "object",
    "properties": {
        "seller": {"type": "string", "maxLength": 60},
        "date": {"type": "string", "format": "date"},
        "total": {"type": "string", "pattern": r"^[0-9]{1,9}\.[0-9]{2}$"},
    },
    "required": ["seller", "date", "total"],
    "additionalProperties": False,
}
# A schema limits what the model can write, but the model does not see it. The question says what is wanted.
QUESTION = "Give this invoice's seller, date and total as JSON."

parser = argparse.ArgumentParser(description="Reads an invoice into JSON.")
parser.add_argument("file")
parser.add_argument("--pages", help="as in 2-5,7; by default, all")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
arguments = parser.parse_args()

content = [{"type": "file", "file": arguments.file, "pages": arguments.pages}, QUESTION]
shape = {"json": SCHEMA, "disable_any_whitespace": True}
with LLM(arguments.model) as llm:
    params = SamplingParams(temperature=0, max_tokens=500, structured_outputs=shape)
    [output] = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
if output.outputs[0].finish_reason != "stop":
    sys.exit("The answer was cut before its JSON was complete.")
print(json.dumps({"pages": [item.get("page", 1) for item in output.media], **json.loads(output.outputs[0].text)}))
