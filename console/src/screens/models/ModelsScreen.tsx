import "./models.css";
import { useMutation, useQuery } from "@tanstack/react-query";
import { Boxes, Plus, Signpost } from "lucide-react";
import { useLocation } from "wouter";
import { POLL_MS, polled } from "../../api/cache";
import { api, body, named, type Schemas } from "../../api/client";
import { withQuery } from "../../lib/address";
import { amount, duration, percent, sum } from "../../lib/format";
import { Button } from "../../ui/Button";
import { FormDialog, useDialog } from "../../ui/Dialog";
import { RowMenu } from "../../ui/Menu";
import { Name, Names } from "../../ui/Name";
import { Card, Page } from "../../ui/Page";
import { Empty, Loaded } from "../../ui/States";
import { Badge, Bar } from "../../ui/Status";
import { type Column, numberColumn, Table } from "../../ui/Table";
import { notifyError } from "../../ui/Toasts";
import { NameDialog } from "./NameDialog";
import { PriceDialog } from "./PriceDialog";

export type Model = Schemas["ModelSummary"];

const isName = ({ to }: Model) => Object.keys(to).length > 0;

const NAME: Column<Model> = {
  title: "Name",
  order: ({ name }) => name,
  cell: ({ name }) => <Name>{name}</Name>,
};
const WORKERS: Column<Model> = {
  ...numberColumn("Workers", ({ workers }) => workers),
  cell: ({ workers }) => workers || <Badge tone="warn">None</Badge>,
};

export function ModelsScreen() {
  const query = useQuery(
    polled(["models"], POLL_MS.settings, (headers) => body(api.GET("/admin/v1/models", { headers }))),
  );
  const { dialog, open, close } = useDialog();
  const [, navigate] = useLocation();
  const all = query.data ?? [];

  // Saving replaces the whole entry, so the dialog must not start from the table's older copy.
  const edit = useMutation({
    async mutationFn(model: Model) {
      const entry = (await body(api.GET("/admin/v1/config"))).models?.[model.name];
      if (!entry) throw new Error(`The model name ${model.name} has been removed.`);
      const { to, fallback = [], overflow_after = null } = entry;
      open(<NameDialog model={{ ...model, to, fallback, overflow_after }} all={all} onClose={close} />);
    },
    onError: notifyError,
  });
  const tryOut = ({ name }: Model) => ({
    label: "Try in the playground",
    run: () => navigate(withQuery("/playground", { model: name })),
  });

  function remove(model: Model) {
    const [action, description] = isName(model)
      ? ["Remove", "Requests for this name will be refused, unless a worker serves a model of the same name."]
      : ["Forget", "Requests for it will be refused, where now they wait for a worker."];
    open(
      <FormDialog
        harmful
        title={
          <>
            {action} <Name>{model.name}</Name>?
          </>
        }
        description={description}
        action={action}
        submit={() => api.DELETE("/admin/v1/models/{name}", named(model.name))}
        onClose={close}
      />,
    );
  }

  return (
    <Page
      title="Models"
      description="What callers can ask for, and which models answer."
      actions={
        <Button
          variant="primary"
          icon={Plus}
          disabled={!all.length}
          onClick={() => open(<NameDialog all={all} onClose={close} />)}
        >
          New model name
        </Button>
      }
    >
      <Loaded query={query}>
        {(models) => (
          <>
            <Card
              title="Model names"
              description="A name splits its requests by weight, and falls back when no worker can answer."
            >
              <Table<Model>
                label="Model names"
                rows={models.filter(isName)}
                rowKey={({ name }) => name}
                empty={
                  <Empty icon={Signpost} title="No model names yet">
                    Give callers a name such as “chat”. You can then try a canary or change the model, and
                    they change nothing.
                  </Empty>
                }
                columns={[
                  NAME,
                  { title: "Goes to", cell: (model) => <Split model={model} /> },
                  {
                    title: "Falls back to",
                    minor: true,
                    cell: ({ fallback, overflow_after }) => (
                      <>
                        <Names names={fallback} />
                        {overflow_after && <small>Also after a wait of {duration(overflow_after)}</small>}
                      </>
                    ),
                  },
                  { ...WORKERS, minor: true },
                  {
                    title: "Actions",
                    kind: "actions",
                    cell: (model) => (
                      <RowMenu
                        name={model.name}
                        items={[
                          { label: "Edit", run: () => edit.mutate(model) },
                          tryOut(model),
                          { label: "Remove", harmful: true, run: () => remove(model) },
                        ]}
                      />
                    ),
                  },
                ]}
              />
            </Card>
            <Card title="Served models" description="Prices are for a million tokens, in any one currency.">
              <Table<Model>
                label="Served models"
                rows={models.filter(({ served }) => served)}
                rowKey={({ name }) => name}
                empty={
                  <Empty icon={Boxes} title="No model is served">
                    Start a worker beside an engine, and its models appear here.
                  </Empty>
                }
                columns={[
                  NAME,
                  WORKERS,
                  numberColumn("Input price", ({ price }) => price && (price.input ?? 0), {
                    format: amount,
                    minor: true,
                  }),
                  numberColumn("Cached price", ({ price }) => price && (price.cached ?? price.input ?? 0), {
                    format: amount,
                    minor: true,
                  }),
                  numberColumn("Output price", ({ price }) => price && (price.output ?? 0), {
                    format: amount,
                    minor: true,
                  }),
                  {
                    title: "Actions",
                    kind: "actions",
                    cell: (model) => (
                      <RowMenu
                        name={model.name}
                        items={[
                          {
                            label: "Set prices",
                            run: () => open(<PriceDialog model={model} onClose={close} />),
                          },
                          tryOut(model),
                          !model.workers &&
                            !isName(model) && { label: "Forget", harmful: true, run: () => remove(model) },
                        ]}
                      />
                    ),
                  },
                ]}
              />
            </Card>
          </>
        )}
      </Loaded>
      {dialog}
    </Page>
  );
}

function Split({ model }: { model: Model }) {
  const total = sum(Object.values(model.to), (weight) => weight);
  return (
    <ul className="split">
      {Object.entries(model.to).map(([target, weight]) => (
        <li key={target}>
          <Bar share={weight / total}>{percent(weight / total)}</Bar> <Name>{target}</Name>
        </li>
      ))}
    </ul>
  );
}
