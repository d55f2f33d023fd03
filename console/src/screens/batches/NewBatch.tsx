import { api, body, type Schemas, send } from "../../api/client";
import { textOf } from "../../lib/form";
import { Code } from "../../ui/Code";
import { FormDialog } from "../../ui/Dialog";
import { Input, Select } from "../../ui/Fields";

const ROUTES = [
  "/v1/chat/completions",
  "/v1/responses",
  "/v1/messages",
  "/v1/completions",
  "/v1/embeddings",
  "/v1/rerank",
];
const WINDOWS = [
  ["24h", "24 hours"],
  ["1h", "1 hour"],
  ["7d", "7 days"],
] as const;
const EXAMPLE =
  '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", ' +
  '"body": {"model": "MODEL", "messages": [{"role": "user", "content": "Hello"}]}}';

async function start(form: FormData) {
  const file = form.get("file") as File;
  const upload = new FormData();
  upload.set("purpose", "batch");
  upload.set("file", file);
  const reply = await send(new Request("/v1/files", { method: "POST", body: upload }));
  const stored: Schemas["FileObject"] = await reply.json();
  const batch = {
    input_file_id: stored.id,
    endpoint: textOf(form, "endpoint"),
    completion_window: textOf(form, "window"),
    metadata: { name: file.name },
    output_expires_after: null,
  };
  return body(api.POST("/v1/batches", { body: batch }));
}

export function NewBatch({ onClose, onDone }: { onClose: () => void; onDone: () => void }) {
  return (
    <FormDialog
      wide
      title="New batch"
      description="The file has one request on each line, in OpenAI's batch format."
      action="Upload and start"
      submit={start}
      onClose={onClose}
      onDone={onDone}
    >
      <Input label="File" name="file" type="file" required />
      <div className="fields">
        <Select label="Route" hint="Every line's url must be this." name="endpoint" options={ROUTES} />
        <Select label="Finish within" hint="What is left by then expires." name="window" options={WINDOWS} />
      </div>
      <Code label="the example line">{EXAMPLE}</Code>
    </FormDialog>
  );
}
