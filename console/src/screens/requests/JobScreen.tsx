import { useMutation } from "@tanstack/react-query";
import { Ban, RotateCw, SearchX } from "lucide-react";
import { useState } from "react";
import { Link, useLocation } from "wouter";
import { useAccount, useScope } from "../../api/account";
import { ApiError, api, body } from "../../api/client";
import { type Job, useJob } from "../../api/jobs";
import { jobPath } from "../../lib/address";
import { count, duration, moment } from "../../lib/format";
import { Button, CopyButton } from "../../ui/Button";
import { FormDialog } from "../../ui/Dialog";
import { Name, Names } from "../../ui/Name";
import { Card, Facts, Page } from "../../ui/Page";
import { Empty, Loaded } from "../../ui/States";
import { Notice } from "../../ui/Status";
import { notify, notifyError } from "../../ui/Toasts";
import { JobState } from "./JobState";
import { MoveButton } from "./MoveButton";
import { Timeline } from "./Timeline";

export function JobScreen({ id }: { id: string }) {
  const query = useJob(id);
  const job = query.data;
  const unknown = !job && query.error instanceof ApiError && [400, 404].includes(query.error.status);
  return (
    <Page
      title="Request"
      description={
        <span className="row">
          {job && <JobState job={job} />}
          <code>
            <Name>{id}</Name>
          </code>
          <CopyButton text={id} label="Copy the id" />
        </span>
      }
      actions={job && <Actions job={job} />}
    >
      {unknown ? (
        <div className="card">
          <Empty
            icon={SearchX}
            title="There is no such request"
            action={
              <Link to="/requests" className="button">
                See all requests
              </Link>
            }
          >
            The id may be mistyped, or the request ended too long ago to be remembered.
          </Empty>
        </div>
      ) : (
        <Loaded query={query}>{(job) => <Report job={job} now={query.dataUpdatedAt / 1000} />}</Loaded>
      )}
    </Page>
  );
}

function Actions({ job }: { job: Job }) {
  const { admin } = useAccount();
  const scope = useScope();
  const [, navigate] = useLocation();
  const [cancelling, setCancelling] = useState(false);
  const params = { path: { id: job.id } };
  const retry = useMutation({
    mutationFn: () => body(api.POST("/admin/v1/jobs/{id}/retry", { params })),
    onSuccess({ id }) {
      notify("It was submitted again, as this new job.");
      navigate(jobPath(id));
    },
    onError: notifyError,
  });
  return (
    <>
      <MoveButton id={job.id} />
      {admin && (job.state === "failed" || job.state === "cancelled") && (
        <Button icon={RotateCw} busy={retry.isPending} onClick={() => retry.mutate()}>
          Retry
        </Button>
      )}
      {!job.ended && (
        <Button icon={Ban} onClick={() => setCancelling(true)}>
          Cancel request
        </Button>
      )}
      {cancelling && (
        <FormDialog
          harmful
          title="Cancel this request?"
          description="Its caller gets an error, and its engine stops working on it."
          action="Cancel request"
          submit={() =>
            api.POST(`${scope}/jobs/{id}/cancel`, { params, body: { reason: "Cancelled in the console" } })
          }
          onClose={() => setCancelling(false)}
        />
      )}
    </>
  );
}

function Report({ job, now }: { job: Job; now: number }) {
  const after = (time: number | null) => duration(time && time - job.submitted);
  const tokens = (number: number | null) => (job.estimated && number ? `≈ ${count(number)}` : count(number));
  return (
    <>
      {job.waiting_for && (
        <Notice tone="warn" title="Waiting for">
          <Name>{job.waiting_for}</Name>
        </Notice>
      )}
      {job.code && (
        <Notice tone={job.state === "failed" ? "bad" : "neutral"} title={<code>{job.code}</code>}>
          <Name>{job.reason}</Name>
        </Notice>
      )}
      {job.fell_back && (
        <Notice tone="info" title="It fell back to another model">
          <Name>{job.fell_back}</Name>
        </Notice>
      )}
      <Facts
        large
        facts={{
          "Time in queue": after(job.started),
          "Time to first token": after(job.first_output),
          "Total time": after(job.ended),
          "Input tokens": tokens(job.input_tokens),
          "Output tokens": tokens(job.output_tokens),
        }}
      />
      <Card title="Timeline">
        <Timeline job={job} now={now} />
      </Card>
      <Card title="Details">
        <div className="card-body">
          <Facts
            facts={{
              Model: <Name>{job.model}</Name>,
              "Asked for as": job.name && <Name>{job.name}</Name>,
              Route: <Name>{job.route}</Name>,
              Tenant: <Name>{job.tenant}</Name>,
              Key: <Name>{job.key}</Name>,
              Worker: <Name>{job.worker}</Name>,
              "Attempts used": (
                <>
                  {job.attempts}
                  {job.setbacks.length > 0 && (
                    <span className="muted"> (a move or a preemption uses none)</span>
                  )}
                </>
              ),
              Priority: job.priority,
              Requires: job.requires.length > 0 && <Names names={job.requires} most={32} />,
              Delivery: `${job.streamed ? "Streamed" : "Unary"}, ${job.detached ? "detached" : "attached"}`,
              "Cached tokens": job.cached_tokens ? count(job.cached_tokens) : null,
              Submitted: moment(job.submitted),
              Ended: moment(job.ended),
            }}
          />
        </div>
      </Card>
    </>
  );
}
