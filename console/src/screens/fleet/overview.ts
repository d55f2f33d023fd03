import { useQuery } from "@tanstack/react-query";
import { POLL_MS } from "../../api/cache";
import { api, body, type Schemas } from "../../api/client";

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
