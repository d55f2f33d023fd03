import { useQuery } from "@tanstack/react-query";
import { Plus, SearchX, Users } from "lucide-react";
import { Link, useLocation } from "wouter";
import { POLL_MS, polled } from "../../api/cache";
import { api, body, named, type Schemas } from "../../api/client";
import { useParam, withQuery } from "../../lib/address";
import { changes, numberOf, textOf } from "../../lib/form";
import { plural, someOf } from "../../lib/format";
import { Button } from "../../ui/Button";
import { FormDialog, useDialog } from "../../ui/Dialog";
import { Filter, Input, matches } from "../../ui/Fields";
import { RowMenu } from "../../ui/Menu";
import { Name } from "../../ui/Name";
import { Card, Page } from "../../ui/Page";
import { Empty, Loaded } from "../../ui/States";
import { numberColumn, Table } from "../../ui/Table";
import { notify } from "../../ui/Toasts";
import { Budgets, fullestBudget, LimitFields, OtherLimits, readLimits } from "./limits";

type Tenant = Schemas["TenantInfo"];

export function TenantsScreen() {
  const query = useQuery(
    polled(["tenants"], POLL_MS.settings, (headers) => body(api.GET("/admin/v1/tenants", { headers }))),
  );
  const [filter, setFilter] = useParam("filter");
  const { dialog, open, close } = useDialog();
  const [, navigate] = useLocation();
  const all = query.data ?? [];
  const found = all.filter(({ name }) => matches(filter, name));

  const edit = (tenant?: Tenant) => open(<TenantDialog tenant={tenant} onClose={close} />);

  function actions(tenant: Tenant) {
    const { name } = tenant;
    return [
      { label: "Edit limits", run: () => edit(tenant) },
      { label: "See usage", run: () => navigate(withQuery("/usage", { tenant: name, by: "key" })) },
      { label: "See requests", run: () => navigate(withQuery("/requests", { tenant: name })) },
      {
        label: "Cancel its jobs",
        harmful: true,
        run: () => open(<CancelJobs name={name} onClose={close} />),
      },
      {
        label: "Remove limits",
        harmful: true,
        run: () => open(<RemoveLimits name={name} onClose={close} />),
      },
    ];
  }

  return (
    <Page
      title="Tenants"
      description="A tenant is a team. Its budgets and limits hold for all of its keys together."
      actions={
        <Button variant="primary" icon={Plus} disabled={!query.data} onClick={() => edit()}>
          New tenant
        </Button>
      }
    >
      <Card
        title={all.length ? someOf(found.length, all.length, "tenant") : "All tenants"}
        actions={all.length > 0 && <Filter label="Filter tenants" value={filter} onChange={setFilter} />}
      >
        <Loaded query={query}>
          {(tenants) => (
            <Table<Tenant>
              label="Tenants"
              rows={found}
              rowKey={({ name }) => name}
              empty={
                tenants.length ? (
                  <Empty icon={SearchX} title="No tenant matches" />
                ) : (
                  <Empty icon={Users} title="No tenants yet">
                    Make one for each team, give it a budget, and then make its keys.
                  </Empty>
                )
              }
              columns={[
                { title: "Tenant", order: ({ name }) => name, cell: ({ name }) => <Name>{name}</Name> },
                {
                  title: "Token budgets",
                  order: fullestBudget,
                  cell: (tenant) => <Budgets limits={tenant} spent={tenant.spent} />,
                },
                { title: "Other limits", minor: true, cell: (tenant) => <OtherLimits limits={tenant} /> },
                numberColumn("Weight", ({ weight }) => weight, { minor: true }),
                {
                  ...numberColumn("Keys", ({ keys }) => keys.length, { minor: true }),
                  cell: ({ name, keys }) => (
                    <Link to={withQuery("/keys", { tenant: name })}>{plural(keys.length, "key")}</Link>
                  ),
                },
                {
                  title: "Actions",
                  kind: "actions",
                  cell: (tenant) => <RowMenu name={tenant.name} items={actions(tenant)} />,
                },
              ]}
            />
          )}
        </Loaded>
      </Card>
      {dialog}
    </Page>
  );
}

const readSettings = (form: FormData) => ({ ...readLimits(form), weight: numberOf(form, "weight") });

function TenantDialog({ tenant, onClose }: { tenant?: Tenant; onClose: () => void }) {
  async function submit(form: FormData, initial: FormData) {
    const name = tenant?.name ?? textOf(form, "name");
    if (!tenant && (await body(api.GET("/admin/v1/tenants"))).some((other) => other.name === name)) {
      throw new Error(`There is a tenant ${name} already. Edit that one, or choose another name.`);
    }
    const changed = changes(readSettings(initial), readSettings(form));
    await api.PATCH("/admin/v1/tenants/{name}", { ...named(name), body: changed });
  }

  return (
    <FormDialog
      wide
      title={
        tenant ? (
          <>
            Limits of <Name>{tenant.name}</Name>
          </>
        ) : (
          "New tenant"
        )
      }
      description="A request is refused once a budget is spent. Days and months are UTC's."
      action="Save"
      submit={submit}
      onClose={onClose}
    >
      <div className="fields">
        {!tenant && <Input label="Name" name="name" required maxLength={256} />}
        <Input
          label="Weight"
          hint="Its share of the slots when the fleet is full."
          name="weight"
          type="number"
          min={1}
          max={1000}
          defaultValue={tenant?.weight ?? 1}
        />
      </div>
      <LimitFields limits={tenant} />
    </FormDialog>
  );
}

function CancelJobs({ name, onClose }: { name: string; onClose: () => void }) {
  const reason = "An admin cancelled all of this tenant's jobs";
  return (
    <FormDialog
      harmful
      title={
        <>
          Cancel all jobs of <Name>{name}</Name>?
        </>
      }
      description="Its queued and running jobs end with an error, and its kept results are deleted."
      action="Cancel its jobs"
      submit={() => body(api.POST("/admin/v1/tenants/{name}/cancel", { ...named(name), body: { reason } }))}
      onDone={({ cancelled, deleted }) =>
        notify(`Cancelled ${plural(cancelled, "job")}, and deleted ${plural(deleted, "result")}.`)
      }
      onClose={onClose}
    />
  );
}

function RemoveLimits({ name, onClose }: { name: string; onClose: () => void }) {
  return (
    <FormDialog
      harmful
      title={
        <>
          Remove the limits of <Name>{name}</Name>?
        </>
      }
      description="Its keys go on working, with only their own limits."
      action="Remove limits"
      submit={() => api.DELETE("/admin/v1/tenants/{name}", named(name))}
      onClose={onClose}
    />
  );
}
