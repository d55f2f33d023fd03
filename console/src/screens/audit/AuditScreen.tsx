import { useQuery } from "@tanstack/react-query";
import { ScrollText, SearchX } from "lucide-react";
import { POLL_MS, polled } from "../../api/cache";
import { api, body } from "../../api/client";
import { useParam } from "../../lib/address";
import { count, moment } from "../../lib/format";
import { Filter, matches } from "../../ui/Fields";
import { Name } from "../../ui/Name";
import { Card, Page } from "../../ui/Page";
import { Empty, Loaded } from "../../ui/States";
import { Table } from "../../ui/Table";

const LIMIT = 500;

export function AuditScreen() {
  const query = useQuery(
    polled(["audit"], POLL_MS.settings, (headers) =>
      body(api.GET("/admin/v1/audit", { headers, params: { query: { limit: LIMIT } } })),
    ),
  );
  const [filter, setFilter] = useParam("filter");
  const total = query.data?.length ?? 0;
  return (
    <Page title="Audit log" description="Who changed keys, tenants, model names, prices and workers.">
      <Card
        title={total === LIMIT ? `The latest ${count(LIMIT)}` : "The latest first"}
        actions={total > 0 && <Filter label="Filter changes" value={filter} onChange={setFilter} />}
      >
        <Loaded query={query}>
          {(entries) => (
            <Table
              label="Audit log"
              rows={entries.filter(({ who, action, kind, name }) =>
                matches(filter, who, `${action} ${kind} ${name}`),
              )}
              rowKey={({ id }) => id}
              empty={
                total ? (
                  <Empty icon={SearchX} title="No change matches" />
                ) : (
                  <Empty icon={ScrollText} title="Nothing has been changed yet" />
                )
              }
              columns={[
                { title: "When", cell: ({ time }) => <span className="nowrap">{moment(time)}</span> },
                { title: "Who", cell: ({ who }) => <Name>{who}</Name> },
                {
                  title: "Change",
                  cell: ({ action, kind, name }) => (
                    <>
                      {action} {kind}{" "}
                      <strong>
                        <Name>{name}</Name>
                      </strong>
                    </>
                  ),
                },
                { title: "Settings", minor: true, cell: (entry) => <Changes changes={entry.changes} /> },
              ]}
            />
          )}
        </Loaded>
      </Card>
    </Page>
  );
}

function Changes({ changes }: { changes: Record<string, unknown[]> }) {
  const text = (value: unknown) => (value === null ? "none" : JSON.stringify(value));
  return Object.entries(changes).map(([setting, [before, after]]) => (
    <small key={setting}>
      <Name>{`${setting}: ${before === null ? "" : `${text(before)} → `}${text(after)}`}</Name>
    </small>
  ));
}
