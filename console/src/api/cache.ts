import { MutationCache, QueryCache, QueryClient, queryOptions } from "@tanstack/react-query";
import { ApiError } from "./client";
import { apiKey } from "./key";

export const POLL_MS = { live: 2000, list: 5000, settings: 30_000, usage: 60_000 };

/** Queries poll only while the tab is visible. A change refreshes whatever is on the screen. */
export const cache: QueryClient = new QueryClient({
  defaultOptions: {
    // A gateway on loopback answers even when the browser is offline.
    queries: {
      networkMode: "always",
      retry: false,
      staleTime: 1000,
      refetchInterval: ({ state }) => (state.error ? POLL_MS.list : POLL_MS.settings),
    },
    mutations: { networkMode: "always", gcTime: 0 },
  },
  queryCache: new QueryCache({
    onError(error, query) {
      const refused = error instanceof ApiError && [401, 403].includes(error.status);
      if (refused && query.queryKey[0] !== "account") void cache.invalidateQueries({ queryKey: ["account"] });
    },
  }),
  mutationCache: new MutationCache({ onSuccess: () => void cache.invalidateQueries() }),
});

apiKey.subscribe(() => cache.clear());

/**
 * A query whose polls accept a reply that the gateway has lately made for another console, which spares Redis.
 * Its first read, and one after a change, get a new reply.
 */
export function polled<T>(
  queryKey: unknown[],
  everyMs: number,
  read: (headers: Record<string, string>) => Promise<T>,
) {
  return queryOptions({
    queryKey,
    queryFn() {
      const state = cache.getQueryState(queryKey);
      const isPoll = state?.data !== undefined && !state.isInvalidated;
      return read(isPoll ? { "Cache-Control": `max-age=${Math.round((0.8 * everyMs) / 1000)}` } : {});
    },
    refetchInterval: ({ state }) => (state.error ? Math.min(everyMs, POLL_MS.list) : everyMs),
  });
}
