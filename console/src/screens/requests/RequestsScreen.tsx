import { keepPreviousData, useQuery } from "@tanstack/react-query";
import { Activity, SearchX } from "lucide-react";
import type { ReactNode } from "react";
import { Link, useLocation } from "wouter";
import { useAccount, useScope, useTenantParam } from "../../api/account";
import { POLL_MS, polled } from "../../api/cache";
import { api, body } from "../../api/client";
import type { Job } from "../../api/jobs";
import { jobPath, setParams, useParam } from "../../lib/address";
import { textOf } from "../../lib/form";
import { duration, moment, plural } from "../../lib/format";
import { Button } from "../../ui/Button";
import { ParamInput, Segments, Select } from "../../ui/Fields";
import { Name } from "../../ui/Name";
import { Card, Page } from "../../ui/Page";
import { Empty, Loaded } from "../../ui/States";
import { numberColumn, Table } from "../../ui/Table";
import { JobState, STATES } from "./JobState";

const LIMIT = 50;
const STATE_OPTIONS = [
  ["", "All"] as const,
  ...Object.entries(STATES).map(([state, { label }]) => [state, label] as const),
];
const SPANS = [
  ["", "Any time"],
  ["300", "Last 5 minutes"],
  ["3600", "Last hour"],
  ["86400", "Last 24 hours"],
] as const;

export function RequestsScreen() {
  const { admin } = useAccount();
  const scope = useScope();
  const [state, setState] = useParam("state");
  const [span, setSpan] = useParam("within");
  const [model] = useParam("model");
  const tenant = useTenantParam();

  function search(headers: Record<string, string>) {
    // Whole minutes, so that the gateway sees the same search again and reads only what is new.
    const since = span ? Math.floor((Date.now() / 1000 - Number(span)) / 60) * 60 : undefined;
    const query = {
      state: (state as Job["state"]) || undefined,
      model: model || undefined,
      tenant: tenant || undefined,
      since,
      kept: false,
      limit: LIMIT,
    };
    return body(api.GET(`${scope}/jobs`, { headers, params: { query } }));
  }

  const jobs = useQuery({
    ...polled(["jobs", state, span, model, tenant], POLL_MS.list, search),
    placeholderData: keepPreviousData,
  });

  const empty =
    state || span || model || tenant ? (
      <Empty
        icon={SearchX}
        title="No request matches"
        action={
          <Button onClick={() => setParams({ state: "", within: "", model: "", tenant: "" })}>
            Clear the filters
          </Button>
        }
      />
    ) : (
      <Empty
        icon={Activity}
        title="No requests yet"
        action={
          <Link to="/playground" className="button">
            Open the playground
          </Link>
        }
      >
        Each request appears here as it is queued, and stays for a while after it ends.
      </Empty>
    );

  return (
    <Page
      title="Requests"
      description="Jobs that are queued or running, and those that ended lately."
      actions={<FindById />}
    >
      <div className="toolbar">
        <Segments label="State" options={STATE_OPTIONS} value={state} onChange={setState} />
        <ParamInput label="Model" param="model" />
        {admin && <ParamInput label="Tenant" param="tenant" />}
        <Select
          label="Ended"
          options={SPANS}
          value={span}
          onChange={(event) => setSpan(event.target.value)}
        />
      </div>
      <Card title={jobs.data?.length === LIMIT ? `The latest ${LIMIT}` : "The latest first"}>
        <Loaded query={jobs}>{(rows) => <JobTable jobs={rows} empty={empty} showsTenant={admin} />}</Loaded>
      </Card>
    </Page>
  );
}

function FindById() {
  const [, navigate] = useLocation();
  return (
    <form
      className="find"
      onSubmit={(event) => {
        event.preventDefault();
        navigate(jobPath(textOf(new FormData(event.currentTarget), "id")));
      }}
    >
      <input
        name="id"
        aria-label="Request id"
        placeholder="Request id, such as job-0-…"
        required
        spellCheck={false}
      />
      <Button type="submit">Find</Button>
    </form>
  );
}

function JobTable({ jobs, empty, showsTenant }: { jobs: Job[]; empty: ReactNode; showsTenant: boolean }) {
  const sinceSubmitted = (time: number | null, job: Job) => (time ? time - job.submitted : null);
  return (
    <Table<Job>
      label="Requests"
      rows={jobs}
      rowKey={({ id }) => id}
      empty={empty}
      columns={[
        {
          title: "Request",
          cell: ({ id }) => (
            <Link to={jobPath(id)} className="mono nowrap" title={id}>
              {id.slice(0, 12)}…
            </Link>
          ),
        },
        {
          title: "State",
          cell: (job) => (
            <>
              <JobState job={job} />
              {job.attempts > 1 && <small>{plural(job.attempts, "attempt")}</small>}
            </>
          ),
        },
        { title: "Model", cell: ({ model }) => <Name>{model}</Name> },
        showsTenant && { title: "Tenant", minor: true, cell: ({ tenant }) => <Name>{tenant}</Name> },
        { title: "Worker", minor: true, cell: ({ worker }) => <Name>{worker}</Name> },
        numberColumn("Submitted", ({ submitted }) => submitted, { format: moment, minor: true }),
        numberColumn("First token", (job) => sinceSubmitted(job.first_output, job), {
          format: duration,
          minor: true,
        }),
        numberColumn("Total", (job) => sinceSubmitted(job.ended, job), { format: duration, minor: true }),
        numberColumn("Tokens out", ({ output_tokens }) => output_tokens, { minor: true }),
      ]}
    />
  );
}
