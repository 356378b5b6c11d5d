"""A chat template with a place for thinking, tools, calls and their results."""

REPLY_TOKENS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]

_TURNS = r"""
{%- if tools %}{{ '<|im_start|>system\nTools: ' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {%- if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {%- for part in ([{'type': 'text', 'text': m.content}] if m.content is string else m.content) %}
        {{- part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}
    {%- endfor %}
    {%- for call in m.tool_calls %}{{ '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
""".strip()
_THOUGHTS = {
    "hybrid": r"('<think>\n\n</think>\n\n' if enable_thinking is false else '')",
    "always": r"'<think>\n'",
    "never": "''",
}


def with_tools(thinking):
    opening = r"'<|im_start|>assistant\n' + " + _THOUGHTS[thinking]
    return _TURNS + "{% if add_generation_prompt %}{{ " + opening + " }}{% endif %}"


# It has the habits of Llama 3's: one bare call a turn, and nothing of the text that stands beside it.
BARE_CALLS = r"""
{%- if tools %}{{ '<|im_start|>system\nTools: ' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {%- if 'tool_calls' in m %}
        {%- if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
        {%- set call = m.tool_calls[0].function %}
        {{- '{"name": "' + call.name + '", "parameters": ' + call.arguments | tojson + '}' }}
    {%- else %}{{ m.content | trim }}{% endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()
