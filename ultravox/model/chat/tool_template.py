"""The tool template that we ship, for an LLM whose own template drops tools or calls.

It is a prelude to that template. It rewrites tools, calls and results as ordinary turns, so the LLM keeps its own
turn markers. A call is one line, `@name key: value, key: value`. A value is JSON, or a bare string where that cannot
be misread: a small LLM then writes the tokens that it would write in a sentence.
"""

HEADING = "{#- ultravox tool template 1 -#}"
# The values of the template's argument `tool_listing`. A model tuned on fixed tools needs little of them, or none.
TOOL_LISTINGS = ("schemas", "arguments", "names", "none")
_PRELUDE = r"""
{%- set uv = namespace(turns=[], open=false, listing=tool_listing | default("schemas")) -%}
{%- macro uv_name(name) -%}
  {{- name if name.replace("-", "_").replace(".", "_").isidentifier() else name | tojson -}}
{%- endmacro -%}
{%- macro uv_value(value) -%}
  {%- set bare = value is string and value[:1].isalpha() and "," not in value
      and value.split() | join(" ") == value and value not in ["true", "false", "null"] -%}
  {{- value if bare else value | tojson -}}
{%- endmacro -%}
{%- macro uv_other_keywords(schema, shown) -%}
  {%- for key, value in schema.items() if key not in shown -%}
    {{- ", " ~ key ~ " " ~ value | tojson -}}
  {%- endfor -%}
{%- endmacro -%}
{%- macro uv_values(schema) -%}
  {%- if "enum" in schema -%}
    {%- for value in schema["enum"] -%}{{- uv_value(value) ~ ("" if loop.last else " | ") -}}{%- endfor -%}
  {%- else -%}
    {%- set kind = schema.get("type", "any") -%}
    {{- kind if kind is string else kind | join(" or ") -}}
    {%- if "minimum" in schema -%}{{- " from " ~ schema["minimum"] -}}{%- endif -%}
    {%- if "maximum" in schema -%}{{- " up to " ~ schema["maximum"] -}}{%- endif -%}
  {%- endif -%}
  {{- uv_other_keywords(schema, ["type", "enum", "minimum", "maximum", "description", "title"]) -}}
{%- endmacro -%}
{%- macro uv_tool(function) -%}
  {%- set parameters = function.get("parameters") or {} -%}
  {%- set properties = parameters.get("properties") or {} -%}
  {{- "@" ~ uv_name(function["name"]) -}}
  {%- if uv.listing == "arguments" -%}
    {%- for key in properties -%}{{- (" " if loop.first else ", ") ~ uv_name(key) -}}{%- endfor -%}
  {%- elif uv.listing == "schemas" -%}
    {%- if function.get("description") -%}{{- " (" ~ function["description"] ~ ")" -}}{%- endif -%}
    {{- uv_other_keywords(parameters, ["type", "properties", "required", "additionalProperties", "title"]) -}}
    {%- for key, given in properties.items() -%}
      {%- set schema = given if given is mapping else {} -%}
      {{- "\n " ~ uv_name(key) ~ (" required" if key in (parameters.get("required") or []) else "") -}}
      {{- ": " ~ uv_values(schema) -}}
      {%- if schema.get("description") -%}{{- " (" ~ schema["description"] ~ ")" -}}{%- endif -%}
    {%- endfor -%}
  {%- endif -%}
{%- endmacro -%}
{%- macro uv_listing(tools) -%}
  {{- "Call a tool as @name key: value, key: value" if uv.listing == "schemas" else "Tools:" -}}
  {%- if uv.listing != "none" -%}
    {%- for tool in tools -%}{{- "\n" ~ uv_tool(tool.get("function", tool)) -}}{%- endfor -%}
  {%- endif -%}
{%- endmacro -%}
{%- macro uv_text(content) -%}
  {%- if content is string -%}{{- content -}}
  {%- else -%}{%- for part in content or [] -%}{{- part.get("text", "") -}}{%- endfor -%}{%- endif -%}
{%- endmacro -%}
{%- macro uv_reply(message) -%}
  {%- set words = uv_text(message.get("content")) | trim -%}
  {%- for line in words.split("\n") -%}
    {{- ("\\" if line.lstrip("\\").startswith("@") else "") ~ line ~ ("" if loop.last else "\n") -}}
  {%- endfor -%}
  {%- for call in message.get("tool_calls") or [] -%}
    {%- set function = call.get("function", call) -%}
    {{- ("\n@" if words or not loop.first else "@") ~ uv_name(function["name"]) -}}
    {%- for key, value in (function.get("arguments") or {}).items() -%}
      {{- (" " if loop.first else ", ") ~ uv_name(key) ~ ": " ~ uv_value(value) -}}
    {%- endfor -%}
  {%- endfor -%}
{%- endmacro -%}
{%- if tools -%}
  {%- set uv.turns = [{"role": "LISTING_ROLE", "content": uv_listing(tools)}] -%}
  {%- set uv.open = true -%}
{%- endif -%}
{%- for message in messages -%}
  {%- set is_result = message["role"] == "tool" -%}
  {%- set role = "user" if is_result else message["role"] -%}
  {%- set text = ("Result: " if is_result else "") ~ uv_text(message.get("content")) -%}
  {%- if role == "assistant" -%}
    {%- set turn = {"role": role, "content": uv_reply(message)} -%}
    {%- if message.get("reasoning_content") -%}
      {%- set turn = dict(turn, reasoning_content=message["reasoning_content"]) -%}
    {%- endif -%}
    {%- set uv.turns = uv.turns + [turn] -%}
  {%- elif uv.open and uv.turns[-1]["role"] == role -%}
    {%- set uv.turns = uv.turns[:-1] + [{"role": role, "content": uv.turns[-1]["content"] ~ "\n\n" ~ text}] -%}
  {%- else -%}
    {%- set uv.turns = uv.turns + [{"role": role, "content": text} if is_result else message] -%}
  {%- endif -%}
  {%- set uv.open = is_result -%}
{%- endfor -%}
{%- set messages = uv.turns -%}
{%- set tools = none -%}
{#- the LLM's own template #}
"""


def with_tools(template: str, listing_role: str) -> str:
    """`template` made to carry tools, which are listed at the start of the first turn of `listing_role`."""
    return HEADING + _PRELUDE.replace("LISTING_ROLE", listing_role) + template
