/** What the list of batches and one batch's details both show. */

import { api, download, type Schemas } from "../../api/client";
import { count, NONE } from "../../lib/format";
import { FormDialog } from "../../ui/Dialog";
import { Name } from "../../ui/Name";
import { Badge, Bar, type Tone } from "../../ui/Status";
import { notifyError } from "../../ui/Toasts";

export type Batch = Schemas["BatchObject"];

const STATES: Record<Batch["status"], [Tone, string]> = {
  validating: ["info", "Validating"],
  in_progress: ["info", "In progress"],
  finalizing: ["info", "Finalizing"],
  completed: ["good", "Completed"],
  failed: ["bad", "Failed"],
  expired: ["warn", "Expired"],
  cancelling: ["warn", "Cancelling"],
  cancelled: ["neutral", "Cancelled"],
};

export const titleOf = (batch: Batch) => batch.metadata?.name || batch.id;
export const canCancel = ({ status }: Batch) => status === "validating" || status === "in_progress";

export function downloadsOf({ id, output_file_id, error_file_id }: Batch) {
  return Object.entries({ results: output_file_id, errors: error_file_id })
    .filter(([, file]) => file)
    .map(([kind, file]) => ({
      label: `Download ${kind}`,
      run: () => download(`/v1/files/${file}/content`, `${id}-${kind}.jsonl`).catch(notifyError),
    }));
}

/** The API calls a batch completed once every request has ended, even if none succeeded. */
function stateOf({ status, request_counts: { completed, failed } }: Batch): [Tone, string] {
  if (status !== "completed" || !failed) return STATES[status];
  return completed ? ["warn", "Completed with errors"] : ["bad", "All failed"];
}

export function BatchState({ batch }: { batch: Batch }) {
  const [tone, label] = stateOf(batch);
  return <Badge tone={tone}>{label}</Badge>;
}

export function Progress({ batch }: { batch: Batch }) {
  const { total, completed, failed } = batch.request_counts;
  if (!total) return <span className="muted">{NONE}</span>;
  // Once a batch is stopped, the API's `failed` also counts the requests that were cut off.
  const running = batch.status === "in_progress";
  const outcome = running || batch.status === "completed" ? "failed" : "not answered";
  return (
    <Bar share={(running ? completed + failed : completed) / total}>
      {count(completed)} of {count(total)}
      {failed > 0 && (
        <span className="muted">
          , {count(failed)} {outcome}
        </span>
      )}
    </Bar>
  );
}

export function CancelBatch({ batch, onClose }: { batch: Batch; onClose: () => void }) {
  return (
    <FormDialog
      harmful
      title={
        <>
          Cancel <Name>{titleOf(batch)}</Name>?
        </>
      }
      description="It cannot be resumed. You can still download the results so far."
      action="Cancel batch"
      submit={() => api.POST("/v1/batches/{id}/cancel", { params: { path: { id: batch.id } } })}
      onClose={onClose}
    />
  );
}
