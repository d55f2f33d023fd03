import { useMutation } from "@tanstack/react-query";
import { SearchX, Server } from "lucide-react";
import { useState } from "react";
import { api, named } from "../../api/client";
import { useParam } from "../../lib/address";
import { compact, count, duration, moment, NONE, visible } from "../../lib/format";
import { Button } from "../../ui/Button";
import { Code } from "../../ui/Code";
import { Dialog, FormDialog } from "../../ui/Dialog";
import { Filter, matches } from "../../ui/Fields";
import { Name, Names, Prose } from "../../ui/Name";
import { Card, Facts } from "../../ui/Page";
import { Empty } from "../../ui/States";
import { Badge, Bar, Notice } from "../../ui/Status";
import { numberColumn, sorted, Table } from "../../ui/Table";
import { notify, notifyError } from "../../ui/Toasts";
import type { Worker } from "./overview";

/** In the order of the table. */
const STATES = {
  unhealthy: { tone: "bad", label: "Out of service" },
  draining: { tone: "warn", label: "Draining" },
  ready: { tone: "good", label: "Ready" },
} as const;

const DRAIN = "/admin/v1/workers/{name}/drain";

const tokenRate = ({ pace }: Worker) => (pace ? 1 / pace : null);

export function Workers({ workers }: { workers: Worker[] }) {
  const [filter, setFilter] = useParam("filter");
  const [shownId, show] = useParam("worker");
  const [toDrain, setToDrain] = useState<Worker>();
  // The audit log then has its name, unless that would drain its namesakes too.
  const target = ({ id, name }: Worker) =>
    named(workers.filter((worker) => worker.name === name).length > 1 ? id : name);
  const undo = useMutation({
    mutationFn: (worker: Worker) => api.DELETE(DRAIN, target(worker)),
    onSuccess: (_, { name }) => notify(`${name} takes jobs again.`),
    onError: notifyError,
  });
  const shown = workers.find(({ id }) => id === shownId);
  const found = workers.filter((w) =>
    matches(filter, w.name, w.id, w.provider, STATES[w.state].label, ...w.models),
  );

  return (
    <Card
      title="Workers"
      actions={workers.length > 0 && <Filter label="Filter workers" value={filter} onChange={setFilter} />}
    >
      <Table<Worker>
        label="Workers"
        rows={sorted(found, (worker) => `${Object.keys(STATES).indexOf(worker.state)} ${worker.name}`)}
        rowKey={({ id }) => id}
        empty={workers.length ? <Empty icon={SearchX} title="No worker matches" /> : <NoWorkers />}
        columns={[
          {
            title: "Worker",
            order: ({ name }) => name,
            cell: ({ id, name }) => (
              <button type="button" className="link" onClick={() => show(id)}>
                <Name>{name}</Name>
              </button>
            ),
          },
          {
            title: "State",
            order: ({ state }) => state,
            cell: (worker) => <State worker={worker} most={1} />,
          },
          {
            title: "Engine",
            minor: true,
            order: ({ provider }) => provider,
            cell: ({ provider }) => <Name>{provider}</Name>,
          },
          { title: "Models", minor: true, cell: ({ models }) => <Names names={models} most={1} /> },
          {
            title: "Load",
            minor: true,
            order: ({ running, capacity }) => running / capacity,
            cell: ({ running, capacity }) => (
              <Bar share={running / capacity}>
                {count(running)} / {count(capacity)}
              </Bar>
            ),
          },
          numberColumn("Pace", tokenRate, {
            minor: true,
            format: (rate) => (rate ? `${compact(rate)} tok/s` : NONE),
          }),
          {
            title: "Version",
            minor: true,
            order: ({ version }) => version,
            cell: ({ version }) => <Name>{version}</Name>,
          },
          {
            title: "Actions",
            kind: "actions",
            cell: (worker) => {
              const draining = worker.state === "draining";
              const label = draining ? "Undo drain" : "Drain";
              return (
                <Button
                  aria-label={`${label} ${visible(worker.name)}`}
                  onClick={() => (draining ? undo.mutate(worker) : setToDrain(worker))}
                >
                  {label}
                </Button>
              );
            },
          },
        ]}
      />
      {shown && <Details worker={shown} onClose={() => show("")} />}
      {toDrain && (
        <FormDialog
          harmful
          title={
            <>
              Drain <Name>{toDrain.name}</Name>?
            </>
          }
          description="It gets no new jobs until you undo this. No answer is cut."
          action="Drain"
          submit={() => api.PUT(DRAIN, target(toDrain))}
          onDone={() => notify(`${toDrain.name} is draining.`)}
          onClose={() => setToDrain(undefined)}
        >
          <LastWorkerWarning id={toDrain.id} workers={workers} />
        </FormDialog>
      )}
    </Card>
  );
}

function modelsInService({ state, models, out_of_service = {} }: Worker): string[] {
  return state === "ready" ? models.filter((model) => !Object.hasOwn(out_of_service, model)) : [];
}

function LastWorkerWarning({ id, workers }: { id: string; workers: Worker[] }) {
  const elsewhere = new Set(workers.filter((worker) => worker.id !== id).flatMap(modelsInService));
  const own = workers.filter((worker) => worker.id === id).flatMap(modelsInService);
  const stranded = own.filter((model) => !elsewhere.has(model));
  if (!stranded.length) return null;
  return (
    <Notice tone="warn" title="It is the last ready worker of a model">
      No worker will answer new requests for <Names names={stranded} most={5} />
    </Notice>
  );
}

function NoWorkers() {
  return (
    <Empty
      icon={Server}
      title="No workers yet"
      action={<Code label="the command">fabric worker --engine http://127.0.0.1:8000</Code>}
    >
      Start one beside each engine. It appears here within seconds.
    </Empty>
  );
}

function State({ worker, most }: { worker: Worker; most?: number }) {
  const { tone, label } = STATES[worker.state];
  return (
    <>
      <Badge tone={tone}>{label}</Badge>
      {Object.entries(worker.out_of_service ?? {})
        .slice(0, most)
        .map(([model, { reason, since }]) => (
          <small key={model}>
            <Prose>{`${model}, since ${moment(since)}: ${reason}`}</Prose>
          </small>
        ))}
    </>
  );
}

function Details({ worker, onClose }: { worker: Worker; onClose: () => void }) {
  return (
    <Dialog wide title={<Name>{worker.name}</Name>} description={<code>{worker.id}</code>} onClose={onClose}>
      <div>
        <State worker={worker} />
      </div>
      <Facts
        facts={{
          Engine: <Name>{worker.provider}</Name>,
          Role: worker.role,
          Version: <Name>{worker.version}</Name>,
          Shard: worker.shard,
          "Slots in use": `${count(worker.running)} of ${count(worker.capacity)}`,
          "Time per token": duration(worker.pace),
          "Mean job time": duration(worker.mean_seconds),
          "Output tokens": count(worker.tokens),
          Succeeded: count(worker.succeeded),
          Failed: count(worker.failed),
          Capabilities: <Names names={worker.capabilities} most={32} />,
        }}
      />
      <div className="card">
        <Table<string>
          label="Its models"
          pageSize={6}
          rows={worker.models}
          rowKey={(model) => model}
          empty={null}
          columns={[
            { title: "Model", cell: (model) => <Name>{model}</Name> },
            numberColumn("Context", (model) => worker.context_lengths?.[model]),
            {
              title: "Can continue",
              cell: (model) => (
                <Names
                  most={5}
                  names={Object.entries(worker.resumes?.[model] ?? {}).flatMap(([kind, support]) =>
                    support === "yes" ? [kind] : [],
                  )}
                />
              ),
            },
          ]}
        />
      </div>
    </Dialog>
  );
}
