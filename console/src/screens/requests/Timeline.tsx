import "./timeline.css";
import type { Job } from "../../api/jobs";
import { duration } from "../../lib/format";
import { Name, Prose } from "../../ui/Name";
import { phasesOf } from "./phases";

const LABELS = {
  queued: "Queued",
  prefill: "Prefill",
  decode: "Decode",
  running: "Running",
  "hand-over": "Hand-over",
  retry: "Waiting to retry",
};

export function Timeline({ job, now }: { job: Job; now: number }) {
  const phases = phasesOf(job, now);
  const total = Math.max(0.001, ...phases.map(({ end }) => end - job.submitted));
  const share = (seconds: number) => `${Math.max(0, (seconds / total) * 100)}%`;
  return (
    <ol className="timeline" aria-label="Phases">
      {phases.map(({ kind, start, end, worker, reason }) => (
        <li key={`${kind} ${start} ${worker}`}>
          <span>
            <strong>{LABELS[kind]}</strong>
            {worker && (
              <span className="muted">
                {" on "}
                <Name>{worker}</Name>
              </span>
            )}
          </span>
          <span className="timeline-track" aria-hidden>
            <span
              data-kind={kind}
              style={{ left: share(start - job.submitted), width: share(end - start) }}
            />
          </span>
          <span className="nowrap">{duration(end - start)}</span>
          {reason && (
            <small>
              It stopped there: <Prose>{reason}</Prose>
            </small>
          )}
        </li>
      ))}
    </ol>
  );
}
