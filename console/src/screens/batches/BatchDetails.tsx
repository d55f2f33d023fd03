import { useQuery } from "@tanstack/react-query";
import { Download } from "lucide-react";
import { POLL_MS } from "../../api/cache";
import { api, body } from "../../api/client";
import { count, moment } from "../../lib/format";
import { Button } from "../../ui/Button";
import { Dialog } from "../../ui/Dialog";
import { Name } from "../../ui/Name";
import { Facts } from "../../ui/Page";
import { Loaded } from "../../ui/States";
import { Notice } from "../../ui/Status";
import { type Batch, BatchState, downloadsOf, Progress, titleOf } from "./batch";

const endOf = (batch: Batch) =>
  batch.completed_at ?? batch.failed_at ?? batch.expired_at ?? batch.cancelled_at;

export function BatchDetails({ id, onClose }: { id: string; onClose: () => void }) {
  const query = useQuery({
    queryKey: ["batch", id],
    queryFn: () => body(api.GET("/v1/batches/{id}", { params: { path: { id } } })),
    refetchInterval: ({ state }) => (state.data && !endOf(state.data) ? POLL_MS.live : false),
  });
  return (
    <Dialog
      wide
      title={<Name>{query.data ? titleOf(query.data) : "Batch"}</Name>}
      description={
        <code>
          <Name>{id}</Name>
        </code>
      }
      onClose={onClose}
    >
      <Loaded query={query}>
        {(batch) => (
          <>
            <div className="row">
              <BatchState batch={batch} />
              {batch.request_counts.total > 0 && <Progress batch={batch} />}
            </div>
            {batch.waiting_for && (
              <Notice tone="warn" title="Waiting">
                <Name>{batch.waiting_for}</Name>
              </Notice>
            )}
            {batch.errors && (
              <Notice tone="bad" title="What went wrong">
                <ul>
                  {batch.errors.data.map(({ line, message }) => (
                    <li key={`${line} ${message}`}>
                      {line && `Line ${line}: `}
                      <Name>{message}</Name>
                    </li>
                  ))}
                </ul>
              </Notice>
            )}
            <Facts
              facts={{
                Route: <Name>{batch.endpoint}</Name>,
                Model: <Name>{batch.model}</Name>,
                Created: moment(batch.created_at),
                [endOf(batch) ? "Ended" : "Expires"]: moment(endOf(batch) ?? batch.expires_at),
                "Input tokens": count(batch.usage.input_tokens),
                "Output tokens": count(batch.usage.output_tokens),
              }}
            />
            <div className="dialog-actions">
              {downloadsOf(batch).map(({ label, run }) => (
                <Button key={label} icon={Download} onClick={run}>
                  {label}
                </Button>
              ))}
            </div>
          </>
        )}
      </Loaded>
    </Dialog>
  );
}
