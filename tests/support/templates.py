"""Chat templates of our own, each in the shape of a family's: what it keeps, moves and refuses."""

# ruff: noqa: E501

_CALLS = """{% for call in m.tool_calls or [] %}
{{- '\\n<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' -}}
{% endfor %}"""
_THINKER = """
{%- set asked = namespace(at=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set asked.at = loop.index %}{% endif %}{% endfor %}
{% if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{% for m in messages %}
{% if m.role in ('system', 'user') %}
{{- '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' -}}
{% elif m.role == 'tool' %}
{{- '<|im_start|>user' if loop.previtem.role != 'tool' -}}
{{- '\\n<tool_response>\\n' + m.content + '\\n</tool_response>' -}}
{{- '<|im_end|>\\n' if loop.last or loop.nextitem.role != 'tool' -}}
{% elif m.role == 'assistant' %}
{% set inline, _, said = m.content.rpartition('</think>') %}
{% set thought = (m.reasoning_content or inline.replace('<think>', '')) | trim %}
{{- '<|im_start|>assistant\\n' -}}
{{- '<think>\\n' + thought + '\\n</think>\\n\\n' if loop.index > asked.at and (KEEPS) -}}
{{- said | trim -}}
CALLS
{{- '<|im_end|>\\n' -}}
{% endif %}
{% endfor %}
{% if add_generation_prompt %}
{{- '<|im_start|>assistant\\n' + ('<think>\\n\\n</think>\\n\\n' if enable_thinking is false else OPEN) -}}
{% endif %}"""
_XML_CALLS = """{% for call in m.tool_calls or [] %}
{{- '\\n<tool_call>\\n<function=' + call.function.name + '>' -}}
{% for name, value in call.function.arguments.items() %}
{{- '<parameter=' + name + '>' + value | string + '</parameter>' -}}
{% endfor %}
{{- '</function>\\n</tool_call>' -}}
{% endfor %}"""

QWEN3 = _THINKER.replace("KEEPS", "loop.last or thought").replace("OPEN", "''")
QWEN3 = QWEN3.replace("CALLS", _CALLS)
QWEN3_5 = _THINKER.replace("KEEPS", "true").replace("OPEN", "'<think>\\n'")
QWEN3_5 = QWEN3_5.replace("CALLS", _XML_CALLS)
LLAMA3 = """{{- bos_token -}}
{% if tools %}{{ '<|head|>system<|body|>\\n\\n' + tools | tojson(indent=4) + '<|im_end|>' }}{% endif %}
{% for m in messages %}
{{- '<|head|>' + ('ipython' if m.role == 'tool' else m.role) + '<|body|>\\n\\n' -}}
{% if m.tool_calls %}
{{- m.tool_calls | map(attribute='function') | list | tojson + '<|pause|>' -}}
{% else %}
{{- (m.content | tojson if m.role == 'tool' else m.content | trim) + '<|im_end|>' -}}
{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ '<|head|>assistant<|body|>\\n\\n' }}{% endif %}"""
GEMMA = """{{- bos_token -}}
{% set has_system = messages[0].role == 'system' %}
{% set before = (messages[0].content + '\\n\\n' if has_system else '') + (tools | tojson if tools else '') %}
{% for m in messages[1 if has_system else 0:] %}
{{- '<|head|>' + ('model' if m.role == 'assistant' else 'user') + '\\n' -}}
{{- (before if loop.first else '') + m.content | trim -}}
CALLS
{{- '<|im_end|>\\n' -}}
{% endfor %}
{% if add_generation_prompt %}{{ '<|head|>model\\n' }}{% endif %}""".replace("CALLS", _CALLS)
MISTRAL = """{{- bos_token -}}
{% set asked = namespace(at=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set asked.at = loop.index %}{% endif %}{% endfor %}
{% for m in messages %}
{% if m.role == 'assistant' %}
{{- ' ' + m.content | trim -}}
{% for call in m.tool_calls or [] %}
{{- raise_exception('An id has nine characters') if call.id | length != 9 -}}
{{- '<|pause|>' + call.function | tojson + call.id -}}
{% endfor %}
{{- eos_token -}}
{% else %}
{{- '<|im_start|>' + tools | tojson if tools and loop.index == asked.at -}}
{{- '<|head|> ' + m.content + (m.tool_call_id or '') + '<|body|>' -}}
{% endif %}
{% endfor %}"""
SHAPES = {"qwen3": QWEN3, "qwen3.5": QWEN3_5, "llama3": LLAMA3, "gemma": GEMMA, "mistral": MISTRAL}


def save_tokenizer(folder, definition, template):
    """With the markers of all these templates. Returns `transformers`' own view of it."""
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer.from_str(definition)
    markers = ["<|start|>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|body|>", "<|pause|>"]
    backend.add_special_tokens(markers)
    backend.add_tokens(["<think>", "</think>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=markers[0], eos_token="<|im_end|>"
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer
