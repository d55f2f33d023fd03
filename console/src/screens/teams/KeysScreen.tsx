import { useQuery } from "@tanstack/react-query";
import { KeyRound, Plus, SearchX } from "lucide-react";
import { useAccount } from "../../api/account";
import { POLL_MS, polled } from "../../api/cache";
import { api, body } from "../../api/client";
import { useParam } from "../../lib/address";
import { moment, someOf } from "../../lib/format";
import { Button } from "../../ui/Button";
import { useDialog } from "../../ui/Dialog";
import { Filter, matches } from "../../ui/Fields";
import { RowMenu } from "../../ui/Menu";
import { Name } from "../../ui/Name";
import { Card, Page } from "../../ui/Page";
import { Empty, Loaded } from "../../ui/States";
import { Badge } from "../../ui/Status";
import { numberColumn, Table } from "../../ui/Table";
import { type Key, KeyDialog, RevokeDialog, RotateDialog } from "./KeyDialogs";
import { Budgets, fullestBudget, OtherLimits } from "./limits";

export function KeysScreen() {
  const query = useQuery(
    polled(["keys"], POLL_MS.settings, (headers) => body(api.GET("/admin/v1/keys", { headers }))),
  );
  const own = useAccount().key?.name;
  const [filter, setFilter] = useParam("filter");
  const [tenant, setTenant] = useParam("tenant");
  const { dialog, open, close } = useDialog();
  const total = query.data?.length ?? 0;
  const found = (query.data ?? []).filter(
    (key) => (!tenant || key.tenant === tenant) && matches(filter, key.name, key.tenant),
  );

  function actions(key: Key) {
    return [
      { label: "Edit", run: () => open(<KeyDialog existing={key} onClose={close} />) },
      { label: "Rotate", run: () => open(<RotateDialog name={key.name} onClose={close} />) },
      { label: "Revoke", harmful: true, run: () => open(<RevokeDialog name={key.name} onClose={close} />) },
    ];
  }

  return (
    <Page
      title="Keys"
      description="Each caller sends one. Its own limits hold as well as its tenant's."
      actions={
        <Button variant="primary" icon={Plus} onClick={() => open(<KeyDialog onClose={close} />)}>
          New key
        </Button>
      }
    >
      <Card
        title={total ? someOf(found.length, total, "key") : "All keys"}
        description={
          tenant && (
            <>
              Only those of the tenant <Name>{tenant}</Name>.{" "}
              <button type="button" className="link" onClick={() => setTenant("")}>
                Show all tenants
              </button>
            </>
          )
        }
        actions={total > 0 && <Filter label="Filter keys" value={filter} onChange={setFilter} />}
      >
        <Loaded query={query}>
          {() => (
            <Table<Key>
              label="Keys"
              rows={found}
              rowKey={({ name }) => name}
              empty={
                total ? (
                  <Empty icon={SearchX} title="No key matches" />
                ) : (
                  <Empty icon={KeyRound} title="No keys yet">
                    Anyone who can reach this gateway can use it and manage it. Make an admin key to lock it.
                  </Empty>
                )
              }
              columns={[
                {
                  title: "Key",
                  order: ({ name }) => name,
                  cell: ({ name, admin, expires }) => (
                    <span className="row">
                      <Name>{name}</Name>
                      {admin && <Badge tone="info">{name === own ? "Admin, you" : "Admin"}</Badge>}
                      {expires !== null && expires < Date.now() / 1000 && <Badge tone="bad">Expired</Badge>}
                    </span>
                  ),
                },
                {
                  title: "Tenant",
                  order: ({ tenant }) => tenant,
                  cell: ({ tenant }) => <Name>{tenant}</Name>,
                },
                {
                  title: "Token budgets",
                  minor: true,
                  order: fullestBudget,
                  cell: (key) => <Budgets limits={key} spent={key.spent} />,
                },
                { title: "Other limits", minor: true, cell: (key) => <OtherLimits limits={key} most={2} /> },
                numberColumn("Last used", ({ last_used }) => last_used, { format: moment, minor: true }),
                numberColumn("Expires", ({ expires }) => expires, { format: moment, minor: true }),
                {
                  title: "Actions",
                  kind: "actions",
                  cell: (key) => <RowMenu name={key.name} items={actions(key)} />,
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
