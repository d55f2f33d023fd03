import { navigate, useSearch } from "wouter/use-browser-location";

/** State that lives in the address's query, so that a link shows the same view. */
export function useParam(name: string, fallback = ""): [string, (value: string) => void] {
  const value = new URLSearchParams(useSearch()).get(name) ?? fallback;
  return [value, (next) => setParams({ [name]: next === fallback ? "" : next })];
}

/** An empty value removes its parameter. */
export function setParams(values: Record<string, string>): void {
  const url = new URL(location.href);
  for (const [name, value] of Object.entries(values)) {
    if (value) url.searchParams.set(name, value);
    else url.searchParams.delete(name);
  }
  navigate(url, { replace: true });
}

export function withQuery(path: string, query: Record<string, string>): string {
  return `${path}?${new URLSearchParams(query)}`;
}

export function jobPath(id: string): string {
  return `/requests/${encodeURIComponent(id)}`;
}
