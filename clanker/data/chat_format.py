"""A tokenizer's chat format: its template, and the tokens that the template names.

This module imports no library, since a laptop that has only Modal reads meta.json.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from clanker.console.log import log
from clanker.errors import DamagedError
from clanker.serialization.tables import from_table, to_table
from clanker.serialization.text_files import decode

CHAT_FILE = "chat.json"
_CONFIG_FILE = "tokenizer_config.json"
_TOKENS_FILE = "special_tokens_map.json"
_TEMPLATE_FILE = "chat_template.jinja"
# What `ChatFormat.beside` reads, and so what must travel with a tokenizer.json.
CHAT_SOURCE_FILES = (CHAT_FILE, _TEMPLATE_FILE, _CONFIG_FILE, _TOKENS_FILE)
_OTHER_TOKENS = ("unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


@dataclass(frozen=True)
class ChatFormat:
    template: str
    eos_token: str | None = None
    bos_token: str | None = None
    other_tokens: dict[str, str] = field(default_factory=dict, hash=False)  # such as `pad_token`
    date: str | None = None  # for a template that writes the date: the day of prep, as ISO 8601
    arguments: dict[str, Any] | None = field(default=None, hash=False)  # such as `enable_thinking`

    @classmethod
    def beside(cls, tokenizer_file: Path) -> "ChatFormat | None":
        """From CHAT_FILE, or else from the files of `transformers`. None without a template."""
        folder = tokenizer_file.parent
        if (folder / CHAT_FILE).is_file():
            return from_table(cls, _read_table(folder / CHAT_FILE), str(folder / CHAT_FILE))
        config = _read_table(folder / _CONFIG_FILE)
        template = config.get("chat_template")
        if (path := folder / _TEMPLATE_FILE).is_file():
            template = decode(path.read_bytes(), str(path))
        elif isinstance(template, list):  # several, each with a name
            template = {each.get("name"): each.get("template") for each in template}.get("default")
        if not template:
            return None
        tokens = _named_tokens(_read_table(folder / _TOKENS_FILE)) | _named_tokens(config)
        return cls(template, tokens.pop("eos_token", None), tokens.pop("bos_token", None), tokens)

    def after_start_token(self, token: str) -> "ChatFormat":
        """The same format, with `token` before each conversation."""
        return replace(self, template="{{ bos_token }}" + self.template, bos_token=token)

    def mentions(self, name: str) -> bool:
        """Whether the template has this word, and so may read a variable or a key of that name."""
        return re.search(rf"\b{re.escape(name)}\b", self.template) is not None

    def with_arguments(self, arguments: Mapping[str, Any]) -> "ChatFormat":
        """These outrank its own. Warns of each that the template never reads."""
        for name in arguments:
            if not self.mentions(name):
                log.warning("The chat template never reads the argument %s.", name)
        return replace(self, arguments={**(self.arguments or {}), **arguments} or None)

    def to_bytes(self) -> bytes:
        """The content of CHAT_FILE."""
        return json.dumps(to_table(self), indent=1).encode() + b"\n"


CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")
# What rules 2 gave a tokenizer that had no template.
PLAIN_CHATML = ChatFormat(
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
    eos_token="<|im_end|>",
)
# The same text for plain turns. Its calls and reasoning have the tags that engines' parsers for
# Hermes and Qwen read, and no turn is rewritten later, so that a conversation stays one document.
CHATML = ChatFormat(
    r"""{% if tools %}
{{- '<|im_start|>system\n<tools>\n' -}}
{% for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
{{- '</tools><|im_end|>\n' -}}
{% endif %}
{% for message in messages %}
{{- '<|im_start|>' + message.role + '\n' -}}
{% if message.reasoning_content %}
{{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' -}}
{% endif %}
{{- message.content -}}
{% for call in message.tool_calls or [] %}
{{- '\n' if message.content or not loop.first else '' -}}
{{- '<tool_call>\n{"name": ' }}{{ call.function.name | tojson -}}
{{- ', "arguments": ' }}{{ call.function.arguments | tojson }}{{ '}\n</tool_call>' -}}
{% endfor %}
{{- '<|im_end|>\n' -}}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}""",
    eos_token="<|im_end|>",
)


def _read_table(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        table = json.loads(decode(path.read_bytes(), str(path)))
    except ValueError as error:
        raise DamagedError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(table, dict):
        raise DamagedError(f"{path} must hold a JSON object.")
    return table


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """A token is stored as its text, or as an object whose `content` is the text."""
    found = {name: config.get(name) for name in ("eos_token", "bos_token", *_OTHER_TOKENS)}
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in found.items()
        if token
    }
