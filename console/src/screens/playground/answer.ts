/** One answer, as its chunks build it up. */

import type { Job } from "../../api/jobs";
import type { Chunk, Cursor } from "./stream";

export interface ToolCall {
  id: string;
  name: string;
  arguments: string;
}

/** Where one attempt's output ends and the next one's begins. */
export interface HandOver {
  field: "reasoning" | "content";
  /** In that field's text. */
  index: number;
  /** In the job's output, in bytes. */
  offset: number;
}

export interface Answer {
  role: "assistant";
  model: string;
  job?: string;
  state: "streaming" | "reconnecting" | "done" | "stopped" | "failed";
  error?: string;
  reasoning: string;
  content: string;
  toolCalls: ToolCall[];
  handOvers: HandOver[];
  cursor?: Cursor;
  usage?: Chunk["usage"];
  finishReason?: string;
  /** Seconds after it was asked for. */
  firstToken?: number;
  lastToken?: number;
}

export function newAnswer(model: string): Answer {
  return {
    role: "assistant",
    model,
    state: "streaming",
    reasoning: "",
    content: "",
    toolCalls: [],
    handOvers: [],
  };
}

export function isOpen({ state }: Answer): boolean {
  return state === "streaming" || state === "reconnecting";
}

export function withChunk(before: Answer, chunk: Chunk, cursor: Cursor, seconds: number): Answer {
  const { delta = {}, finish_reason } = chunk.choices?.[0] ?? {};
  const reasoning = delta.reasoning ?? delta.reasoning_content ?? "";
  const answer: Answer = {
    ...before,
    state: "streaming",
    cursor,
    reasoning: before.reasoning + reasoning,
    content: before.content + (delta.content ?? ""),
    usage: chunk.usage ?? before.usage,
    finishReason: finish_reason ?? before.finishReason,
  };
  if (before.cursor && before.cursor.attempt !== cursor.attempt) {
    const field = before.reasoning && !before.content ? "reasoning" : "content";
    answer.handOvers = [
      ...before.handOvers,
      { field, index: before[field].length, offset: before.cursor.offset },
    ];
  }
  for (const { index, id, function: part } of delta.tool_calls ?? []) {
    const call = answer.toolCalls[index] ?? { id: "", name: "", arguments: "" };
    answer.toolCalls = answer.toolCalls.toSpliced(index, 1, {
      id: id || call.id,
      name: call.name + (part?.name ?? ""),
      arguments: call.arguments + (part?.arguments ?? ""),
    });
  }
  if (reasoning || delta.content || delta.tool_calls?.length) {
    answer.firstToken ??= seconds;
    answer.lastToken = seconds;
  }
  return answer;
}

/** The workers on either side of a hand-over, once the job's status tells of it. */
export function workersAt({ offset }: HandOver, job: Job | undefined) {
  const setbacks = job?.setbacks ?? [];
  const left = setbacks.find(({ delivered }) => delivered >= offset);
  if (!left) return undefined;
  // An attempt in between may have failed before it wrote anything.
  const to = setbacks.find(({ delivered }) => delivered > left.delivered)?.worker ?? job?.worker;
  return { from: left.worker, to, reason: left.reason };
}
