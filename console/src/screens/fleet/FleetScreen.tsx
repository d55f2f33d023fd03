import "./fleet.css";
import { Boxes, CircleCheck } from "lucide-react";
import { Link } from "wouter";
import type { Schemas } from "../../api/client";
import { withQuery } from "../../lib/address";
import { compact, count, plural, sum, timeOfDay } from "../../lib/format";
import { Name, Names, Prose } from "../../ui/Name";
import { Card, Page } from "../../ui/Page";
import { Empty, Loaded } from "../../ui/States";
import { Bar, Notice } from "../../ui/Status";
import { numberColumn, sorted, Table } from "../../ui/Table";
import { LiveCharts } from "./LiveCharts";
import { manyFailures, type Overview, useOverview } from "./overview";
import { Workers } from "./Workers";

const MOST_WARNINGS = 5;

export function FleetScreen() {
  const query = useOverview();
  return (
    <Page
      title="Fleet"
      description="What is served, what waits, and how each worker is doing."
      actions={query.data && <span className="muted nowrap">As of {timeOfDay(query.data.time)}</span>}
    >
      <Loaded query={query}>
        {(overview) => (
          <>
            <Health overview={overview} current={!query.error} />
            <LiveCharts overview={overview} />
            <div className="columns">
              <ServedModels overview={overview} />
              <Waiting overview={overview} />
            </div>
            <Workers workers={overview.fleet.workers} />
          </>
        )}
      </Loaded>
    </Page>
  );
}

function Health({ overview, current }: { overview: Overview; current: boolean }) {
  const { fleet } = overview;
  const failures = manyFailures(overview);
  const ready = fleet.workers.filter(({ state }) => state === "ready");
  const sick = fleet.workers.filter(
    (worker) => worker.state === "unhealthy" || Object.keys(worker.out_of_service ?? {}).length,
  );
  const problems = [
    ...(sick.length ? [`${plural(sick.length, "worker has", "workers have")} a model out of service.`] : []),
    ...fleet.warnings,
  ];
  const summary =
    `${count(ready.length)} of ${plural(fleet.workers.length, "worker")} ready, with ` +
    `${count(sum(ready, ({ running }) => running))} of ${plural(
      sum(ready, ({ capacity }) => capacity),
      "slot",
    )} in use`;

  if (ready.length && !problems.length && !failures) {
    return (
      <Notice tone={current ? "good" : "neutral"} title={`All ${current ? "is" : "was"} well: ${summary}`} />
    );
  }
  return (
    <Notice
      tone={ready.length ? "warn" : "bad"}
      title={ready.length ? `Needs attention: ${summary}` : "No worker is ready"}
    >
      {(failures || problems.length > 0) && (
        <ul>
          {failures && (
            <li>
              {count(failures.failed)} of {plural(failures.ended, "request")} failed in the last minute.{" "}
              <Link to={withQuery("/requests", { state: "failed", within: "300" })}>
                See the failed requests
              </Link>
            </li>
          )}
          {problems.slice(0, MOST_WARNINGS).map((problem) => (
            <li key={problem}>
              <Name>{problem}</Name>
            </li>
          ))}
          {problems.length > MOST_WARNINGS && (
            <li>
              And {count(problems.length - MOST_WARNINGS)} more, which <code>fabric status</code> lists.
            </li>
          )}
        </ul>
      )}
    </Notice>
  );
}

function ServedModels({ overview: { fleet } }: { overview: Overview }) {
  return (
    <Card title="Models">
      <Table<Schemas["ModelStatus"]>
        label="Models"
        pageSize={6}
        rows={fleet.models}
        rowKey={({ name }) => name}
        empty={<Empty icon={Boxes} title="No model is served" />}
        columns={[
          {
            title: "Model",
            order: ({ name }) => name,
            cell: ({ name }) => (
              <Link to={withQuery("/requests", { model: name })}>
                <Name>{name}</Name>
              </Link>
            ),
          },
          numberColumn("Workers", ({ workers }) => workers, { minor: true }),
          {
            title: "Slots in use",
            order: ({ running }) => running,
            cell: ({ running, capacity }) => (
              <Bar share={running / capacity}>
                {compact(running)} / {compact(capacity)}
              </Bar>
            ),
          },
          numberColumn("Queued", ({ queued }) => queued),
        ]}
      />
    </Card>
  );
}

function Waiting({ overview: { queues } }: { overview: Overview }) {
  return (
    <Card title="Waiting">
      <Table<Schemas["Queue"]>
        label="Waiting"
        pageSize={6}
        rows={sorted(queues, ({ queued }) => queued, true)}
        rowKey={({ shard, model, route, requires }) => JSON.stringify([shard, model, route, requires])}
        empty={<Empty icon={CircleCheck} title="Nothing waits" />}
        columns={[
          {
            title: "Model",
            cell: ({ model, route, requires }) => (
              <>
                <Link to={withQuery("/requests", { model, state: "queued" })}>
                  <Name>{model}</Name>
                </Link>{" "}
                {requires.length > 0 && <Names names={requires} />}
                <small className="minor">
                  <Name>{route}</Name>
                </small>
              </>
            ),
          },
          { title: "Waiting for", cell: ({ waiting_for }) => <Prose>{waiting_for}</Prose> },
          numberColumn("Jobs", ({ queued }) => queued),
        ]}
      />
    </Card>
  );
}
