/** A chat request as code. The key is never in it: it comes from $FABRIC_API_KEY. */

export function curl(request: object, needsKey: boolean): string {
  const json = JSON.stringify({ ...request, stream: true }, null, 2);
  return [
    `curl -N ${shellWord(`${location.origin}/v1/chat/completions`)}`,
    ...(needsKey ? ['-H "Authorization: Bearer $FABRIC_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${shellWord(withHiddenEscaped(json))}`,
  ].join(" \\\n  ");
}

export function python(request: object, needsKey: boolean): string {
  const fields = Object.entries({ ...request, stream: true }).filter(([, value]) => value !== undefined);
  return `${needsKey ? "import os\n\n" : ""}from openai import OpenAI

client = OpenAI(
    base_url="${location.origin}/v1",
    api_key=${needsKey ? 'os.environ["FABRIC_API_KEY"]' : '"none"'},
)
stream = client.chat.completions.create(
${fields.map(([name, value]) => `    ${name}=${pythonLiteral(value, "    ")},\n`).join("")})
for chunk in stream:
    if chunk.choices:
        print(chunk.choices[0].delta.content or "", end="", flush=True)`;
}

function shellWord(text: string): string {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

/** Escapes the characters that JSON leaves as they are but a reader cannot see, such as bidi overrides. */
function withHiddenEscaped(json: string): string {
  return json.replace(
    /[\u007f-\u009f\u00ad\u061c\u200b-\u200f\u2028-\u202e\u2060-\u206f\ufeff]/g,
    (character) => {
      return `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
    },
  );
}

function pythonLiteral(value: unknown, indent: string): string {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return withHiddenEscaped(JSON.stringify(value));
  const inner = `${indent}    `;
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const items = Object.entries(value).map(([name, item]) => {
    return (Array.isArray(value) ? "" : `${pythonLiteral(name, inner)}: `) + pythonLiteral(item, inner);
  });
  const line = `${open}${items.join(", ")}${close}`;
  if (line.length <= 64 && !line.includes("\n")) return line;
  return `${open}\n${items.map((item) => `${inner}${item},\n`).join("")}${indent}${close}`;
}
