/** Calls to the gateway. Every failure becomes an `ApiError`. */

import createClient from "openapi-fetch";
import { apiKey } from "./key";
import type { components, paths } from "./schema";

export type Schemas = components["schemas"];

const READ_TIMEOUT_MS = 10_000;

export class ApiError extends Error {
  /** The HTTP status, or 0 if no reply came. */
  readonly status: number;
  /** Whether the gateway or Redis is away, so that the same call may work later. */
  readonly transient: boolean;

  constructor(message: string, response?: Response) {
    super(message);
    this.status = response?.status ?? 0;
    this.transient = !response || (this.status >= 500 && response.headers.get("X-Should-Retry") !== "false");
  }
}

/** `fetch` with the key. */
export async function send(request: Request): Promise<Response> {
  const key = apiKey.get();
  if (key && !request.headers.has("Authorization")) request.headers.set("Authorization", `Bearer ${key}`);
  const response = await fetch(request).catch(() => {
    throw new ApiError("The gateway does not answer.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? body?.message;
  throw new ApiError(
    typeof message === "string" ? message : `The reply was HTTP ${response.status}.`,
    response,
  );
}

/** Gives up on a read whose reply does not begin, so that a frozen gateway shows as old figures. */
async function sendInTime(request: Request): Promise<Response> {
  if (request.method !== "GET") return send(request);
  const patience = new AbortController();
  const timer = setTimeout(() => patience.abort(), READ_TIMEOUT_MS);
  return send(new Request(request, { signal: patience.signal })).finally(() => clearTimeout(timer));
}

export const api = createClient<paths>({ fetch: sendInTime });

/** The body of a reply. It is always there, since `send` throws for an error status. */
export async function body<T>(call: Promise<{ data?: T }>): Promise<T> {
  return (await call).data as T;
}

/** For a route that the gateway's description leaves out, since OpenAI defines it. */
export async function getJson<T>(path: string): Promise<T> {
  return (await sendInTime(new Request(path))).json();
}

/** Saves a reply as a file. A plain link could not carry the key. */
export async function download(path: string, filename: string): Promise<void> {
  const blob = await (await send(new Request(path))).blob();
  const link = document.createElement("a");
  link.href = URL.createObjectURL(blob);
  link.download = filename;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** The parameters of a route that has `{name}` in its path. */
export function named(name: string) {
  return { params: { path: { name } } };
}
