import { useQuery } from "@tanstack/react-query";
import { POLL_MS } from "../../api/cache";
import { api, body, type Schemas } from "../../api/client";
import { sum } from "../../lib/format";

export type Overview = Schemas["Overview"];
export type Worker = Schemas["WorkerStatus"];

/** All consoles on a gateway share one reply, since a large fleet is costly to read. */
const SHARED = { "Cache-Control": "max-age=2" };

export function useOverview() {
  return useQuery({
    queryKey: ["overview"],
    queryFn: () => body(api.GET("/admin/v1/overview", { headers: SHARED })),
    refetchInterval: POLL_MS.live,
  });
}

const SAMPLE_SECONDS = 5;
/** Fewer failures than either of these are the odd bad request. */
const MANY_FAILURES = { count: 3, share: 0.2 };

/** How many requests ended and failed in the last minute, if the failures are many. */
export function manyFailures({ samples }: Overview) {
  const recent = samples.slice(-60 / SAMPLE_SECONDS);
  const total = (rate: "requests" | "failed") =>
    Math.round(SAMPLE_SECONDS * sum(recent, (sample) => sample[rate] ?? 0));
  const [ended, failed] = [total("requests"), total("failed")];
  return failed >= Math.max(MANY_FAILURES.count, MANY_FAILURES.share * ended) ? { ended, failed } : null;
}
