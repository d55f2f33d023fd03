import { useQuery } from "@tanstack/react-query";
import { useScope } from "./account";
import { POLL_MS } from "./cache";
import { api, body, type Schemas } from "./client";

export type Job = Schemas["JobStatus"];

/** Follows a job until it ends. */
export function useJob(id: string | undefined) {
  const scope = useScope();
  return useQuery({
    queryKey: ["job", id],
    queryFn: () => body(api.GET(`${scope}/jobs/{id}`, { params: { path: { id: id as string } } })),
    enabled: ({ state }) => Boolean(id) && !state.data?.ended,
    refetchInterval: ({ state }) => (state.data ? POLL_MS.live : false),
  });
}
