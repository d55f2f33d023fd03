import { notifyManager } from "@tanstack/react-query";
import { useSyncExternalStore } from "react";
import { cache } from "../api/cache";
import { moment } from "../lib/format";
import { Button } from "../ui/Button";
import { Name } from "../ui/Name";
import { Notice } from "../ui/Status";

const queries = cache.getQueryCache();
const subscribe = (changed: () => void) => queries.subscribe(notifyManager.batchCalls(changed));

/** Of the data on the screen whose last refresh failed, the oldest. */
function oldestFailed() {
  return queries
    .findAll({ type: "active", predicate: ({ state }) => state.data !== undefined && state.error !== null })
    .map(({ state }) => state)
    .sort((a, b) => a.dataUpdatedAt - b.dataUpdatedAt)[0];
}

/** Tells the styles its height, so that a screen which fills the window can make room. */
function shareHeight(banner: HTMLDivElement) {
  const observer = new ResizeObserver(() =>
    banner.parentElement?.style.setProperty("--staleness-height", `${banner.offsetHeight}px`),
  );
  observer.observe(banner);
  return () => observer.disconnect();
}

/** Says so when the figures on the screen are old. */
export function Staleness() {
  const stale = useSyncExternalStore(subscribe, oldestFailed);
  return (
    <div ref={shareHeight} className="staleness" role="status" aria-label="Connection">
      {stale && (
        <Notice
          tone="warn"
          title={`These figures are old: they are from ${moment(stale.dataUpdatedAt / 1000)}`}
          action={<Button onClick={() => cache.invalidateQueries()}>Try now</Button>}
        >
          <Name>{stale.error?.message}</Name>
        </Notice>
      )}
    </div>
  );
}
