import type { Job } from "../../api/jobs";
import { Badge } from "../../ui/Status";

export const STATES = {
  queued: { tone: "warn", label: "Queued" },
  running: { tone: "info", label: "Running" },
  done: { tone: "good", label: "Done" },
  failed: { tone: "bad", label: "Failed" },
  cancelled: { tone: "neutral", label: "Cancelled" },
} as const;

export function JobState({ job }: { job: Job }) {
  return <Badge tone={STATES[job.state].tone}>{STATES[job.state].label}</Badge>;
}
