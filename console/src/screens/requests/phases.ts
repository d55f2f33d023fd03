/** A job's life as a row of phases, from the times in its status. */

import type { Job } from "../../api/jobs";

export interface Phase {
  kind: "queued" | "prefill" | "decode" | "running" | "hand-over" | "retry";
  start: number;
  end: number;
  worker?: string | null;
  /** Why its attempt ended there, if that did not end the job. */
  reason?: string;
}

export function phasesOf(job: Job, now: number): Phase[] {
  const last = job.ended ?? Math.max(now, job.began ?? 0, job.first_output ?? 0, job.submitted);
  const attempts: {
    worker: string | null;
    began: number;
    ended: number;
    reason?: string;
    delivered?: number;
  }[] = [...job.setbacks];
  if (job.began && job.state !== "queued" && job.began > (attempts.at(-1)?.began ?? 0)) {
    attempts.push({ worker: job.worker, began: job.began, ended: last });
  }

  const phases: Phase[] = [];
  let waiting: Pick<Phase, "kind" | "start"> | undefined = { kind: "queued", start: job.submitted };
  for (const { worker, began, ended, reason, delivered } of attempts) {
    if (waiting) phases.push({ ...waiting, end: began });
    const first = job.streamed ? (job.first_output ?? Infinity) : undefined;
    if (first === undefined) {
      phases.push({ kind: "running", start: began, end: ended, worker, reason });
    } else if (first > ended) {
      phases.push({ kind: "prefill", start: began, end: ended, worker, reason });
    } else {
      if (first >= began) phases.push({ kind: "prefill", start: began, end: first, worker });
      phases.push({ kind: "decode", start: Math.max(first, began), end: ended, worker, reason });
    }
    waiting = reason === undefined ? undefined : { kind: delivered ? "hand-over" : "retry", start: ended };
  }
  if (waiting && (!job.ended || !attempts.length || waiting.start < last))
    phases.push({ ...waiting, end: last });
  return phases;
}
