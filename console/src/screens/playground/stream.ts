/** Reads a detached job's events, and resumes after the last one whenever the connection drops. */

import { EventSourceParserStream } from "eventsource-parser/stream";
import { ApiError, send } from "../../api/client";

/** How long the job waits for a reader who has gone, and so how long the reader keeps trying. */
const LINGER_SECONDS = 60;
const RETRY_MS = 500;
/** The id of an error that ends the job. After any other error the stream can be resumed. */
const FINAL_ID = "end";

export interface Chunk {
  choices?: { delta?: Delta; finish_reason?: string | null }[];
  usage?: { prompt_tokens: number; completion_tokens: number } | null;
  error?: { message: string };
}

interface Delta {
  content?: string | null;
  reasoning?: string | null;
  reasoning_content?: string | null;
  tool_calls?: { index: number; id?: string; function?: { name?: string; arguments?: string } }[] | null;
}

/** An event's id: the attempt that wrote it, and the bytes of output up to its end. */
export interface Cursor {
  attempt: string;
  offset: number;
}

/** Submits a streamed chat and returns its job's id, without waiting for a worker. */
export function submit(request: object, signal: AbortSignal, onRetry: () => void): Promise<string> {
  const headers = {
    "Content-Type": "application/json",
    Prefer: "respond-async",
    "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-"),
    "X-Fabric-Linger": `${LINGER_SECONDS}`,
  };
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  // The call itself is never aborted: its reply has the id that stopping needs.
  return withRetries(signal, onRetry, async () => {
    const response = await send(new Request("/v1/chat/completions", { method: "POST", headers, body }));
    return (await response.json()).id;
  });
}

export function cancel(job: string): Promise<Response> {
  return send(new Request(`/v1/jobs/${job}`, { method: "DELETE" }));
}

export function follow(
  job: string,
  signal: AbortSignal,
  onRetry: () => void,
  onChunk: (chunk: Chunk, cursor: Cursor) => void,
): Promise<void> {
  const headers = new Headers();
  return withRetries(signal, onRetry, async (progressed) => {
    const response = await send(new Request(`/v1/jobs/${job}/stream`, { headers, signal }));
    if (response.status === 204 || !response.body) return;
    const events = response.body
      .pipeThrough(new TextDecoderStream())
      .pipeThrough(new EventSourceParserStream())
      .getReader();
    while (true) {
      const { value: event } = await events.read().catch(() => ({ value: undefined }));
      if (!event) throw new ApiError("The connection to the gateway was lost.");
      if (event.data === "[DONE]") return;
      const chunk: Chunk = JSON.parse(event.data);
      if (chunk.error)
        throw event.id === FINAL_ID ? new Error(chunk.error.message) : new ApiError(chunk.error.message);
      const [attempt = "", offset] = (event.id ?? "").split(".");
      headers.set("Last-Event-ID", event.id ?? "");
      progressed();
      onChunk(chunk, { attempt, offset: Number(offset) });
    }
  });
}

/** Calls `work` again after a transient error, until it has made no progress for as long as a job lingers. */
async function withRetries<T>(
  signal: AbortSignal,
  onRetry: () => void,
  work: (progressed: () => void) => Promise<T>,
): Promise<T> {
  let failingSince: number | undefined;
  while (true) {
    try {
      return await work(() => {
        failingSince = undefined;
      });
    } catch (error) {
      failingSince ??= performance.now();
      const hopeless = performance.now() - failingSince > LINGER_SECONDS * 1000;
      if (signal.aborted || hopeless || !(error instanceof ApiError && error.transient)) throw error;
    }
    onRetry();
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    signal.throwIfAborted();
  }
}
