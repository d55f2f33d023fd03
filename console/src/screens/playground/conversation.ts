/** The playground's chat. It lives outside React, so an answer goes on while another screen is shown. */

import { cache } from "../../api/cache";
import { apiKey } from "../../api/key";
import { createStore } from "../../lib/store";
import { notifyError } from "../../ui/Toasts";
import { type Answer, newAnswer, type ToolCall, withChunk } from "./answer";
import { cancel, follow, submit } from "./stream";

export type Prompt = { role: "user"; content: string } | { role: "tool"; content: string; call: ToolCall };
export type Turn = Prompt | Answer;

/** As they were typed. */
const NO_SETTINGS = { system: "", temperature: "", maxTokens: "", tools: "" };
export type Settings = typeof NO_SETTINGS;

export const turns = createStore<Turn[]>([]);
export const settings = createStore(NO_SETTINGS);
let reading = new AbortController();

apiKey.subscribe(() => {
  clear();
  settings.set(NO_SETTINGS);
});

export function stop(): void {
  reading.abort();
}

export function clear(): void {
  stop();
  turns.set([]);
}

/** The first call of the latest answer that has no result yet. The model cannot go on without it. */
export function unansweredCall(history: Turn[]): ToolCall | undefined {
  const at = history.findLastIndex(({ role }) => role === "assistant");
  const answer = history[at] as Answer | undefined;
  return answer?.state === "done" ? answer.toolCalls[history.length - 1 - at] : undefined;
}

export function withPrompt(history: Turn[], content: string): Turn[] {
  const call = unansweredCall(history);
  return [...history, call ? { role: "tool", content, call } : { role: "user", content }];
}

/** Undefined for none, and null for text that is not a JSON list. */
export function parseTools(text: string): unknown[] | undefined | null {
  if (!text.trim()) return undefined;
  try {
    const tools = JSON.parse(text);
    return Array.isArray(tools) ? tools : null;
  } catch {
    return null;
  }
}

export function chatRequest(
  model: string,
  history: Turn[],
  { system, temperature, maxTokens, tools }: Settings,
) {
  return {
    model,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...history.flatMap(messagesOf)],
    temperature: temperature ? Number(temperature) : undefined,
    max_tokens: maxTokens ? Number(maxTokens) : undefined,
    tools: parseTools(tools) ?? undefined,
  };
}

function messagesOf(turn: Turn): object[] {
  const { role, content } = turn;
  if (turn.role === "tool") return [{ role, content, tool_call_id: turn.call.id }];
  if (turn.role === "assistant" && turn.state === "done" && turn.toolCalls.length) {
    const tool_calls = turn.toolCalls.map(({ id, ...call }) => ({ id, type: "function", function: call }));
    return [{ role, content, tool_calls }];
  }
  return content ? [{ role, content }] : [];
}

/** Makes `history` the chat, and has the model answer it unless a tool call still needs its result. */
export async function ask(model: string, history: Turn[]): Promise<void> {
  if (unansweredCall(history)) return turns.set(history);
  reading = new AbortController();
  const { signal } = reading;
  const key = apiKey.get();
  const asked = performance.now();
  let answer = newAnswer(model);
  turns.set([...history, answer]);

  function show(next: Answer) {
    turns.set(turns.get().map((turn) => (turn === answer ? next : turn)));
    answer = next;
  }
  const reconnecting = () => show({ ...answer, state: "reconnecting" });
  const refreshJob = () => void cache.invalidateQueries({ queryKey: ["job", answer.job] });

  try {
    const job = await submit(chatRequest(model, history, settings.get()), signal, reconnecting);
    show({ ...answer, job, state: "streaming" });
    await follow(job, signal, reconnecting, (chunk, cursor) => {
      if (cursor.attempt !== answer.cursor?.attempt) refreshJob();
      show(withChunk(answer, chunk, cursor, (performance.now() - asked) / 1000));
    });
    show({ ...answer, state: "done" });
  } catch (error) {
    if (!signal.aborted) return show({ ...answer, state: "failed", error: (error as Error).message });
    show({ ...answer, state: "stopped" });
    // After a sign-out there is no key to cancel with, and the job ends when its linger time is up.
    if (answer.job && key === apiKey.get()) await cancel(answer.job).catch(notifyError);
  } finally {
    refreshJob();
  }
}
