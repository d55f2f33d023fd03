"""Chat templates that leave a final assistant message open, so that a model continues it after a failover.

The templates that Ollama detects close that message, and the model then starts a new answer.
"""

CHATML = '''\
TEMPLATE """{{- range $i, $m := .Messages }}<|im_start|>{{ $m.Role }}
{{ $m.Content }}
{{- if ne (len (slice $.Messages $i)) 1 }}<|im_end|>
{{ else if ne $m.Role "assistant" }}<|im_end|>
<|im_start|>assistant
{{ end }}
{{- end }}"""
PARAMETER stop <|im_start|>
PARAMETER stop <|im_end|>
'''
"""Modelfile lines for a model that was tuned on ChatML."""

PLAIN = '''\
TEMPLATE """{{- range $i, $m := .Messages }}
{{- if eq $m.Role "user" }}Question: {{ else if eq $m.Role "assistant" }}Answer:
{{ end }}{{ $m.Content }}
{{- if ne (len (slice $.Messages $i)) 1 }}

{{ else if ne $m.Role "assistant" }}

Answer:
{{ end }}
{{- end }}"""
PARAMETER stop Question:
PARAMETER stop Answer:
'''
"""Modelfile lines for a base model, which knows no chat tokens: the chat becomes questions and answers."""

PLAIN_JINJA = """\
{%- for message in messages %}
{{- {'user': 'Question: ', 'assistant': 'Answer:\\n'}.get(message.role, '') + message.content + '\\n\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Answer:\\n' }}{% endif %}"""
"""The same format for a GGUF file's metadata. llama-server reads it there, and reopens the message itself."""
