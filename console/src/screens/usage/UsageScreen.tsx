import { keepPreviousData, useMutation, useQuery } from "@tanstack/react-query";
import { CalendarX, ChartColumn, Download } from "lucide-react";
import { useAccount, useScope, useTenantParam } from "../../api/account";
import { POLL_MS, polled } from "../../api/cache";
import { api, body, download, type Schemas } from "../../api/client";
import { useParam } from "../../lib/address";
import { amount, compact, count, sum } from "../../lib/format";
import { Button } from "../../ui/Button";
import { Input, ParamInput, Segments } from "../../ui/Fields";
import { LazyChart } from "../../ui/LazyChart";
import { Name } from "../../ui/Name";
import { Card, Facts, Page } from "../../ui/Page";
import { Empty, Loaded } from "../../ui/States";
import { numberColumn, sorted, Table } from "../../ui/Table";
import { notifyError } from "../../ui/Toasts";
import { OwnLimits } from "./OwnLimits";

type Row = Schemas["UsageRow"];

const DAY = 86_400;
/** How long the fabric keeps a day's usage. */
const KEPT_DAYS = 430;
const GROUPINGS = { tenant: "Tenant", key: "Key", model: "Model", day: "Day" };
type Grouping = keyof typeof GROUPINGS;

const tokens = (row: Row) => row.input_tokens + row.output_tokens;
const MEASURES = {
  tokens: { label: "Tokens", of: tokens },
  requests: { label: "Requests", of: (row: Row) => row.requests },
  cost: { label: "Cost", of: (row: Row) => row.cost ?? 0 },
};

const daysAgo = (days: number) => dateOf(Date.now() / 1000 - days * DAY);
const dateOf = (unixSeconds: number) => new Date(unixSeconds * 1000).toISOString().slice(0, 10);

/** The days and the tenant that the address asks for. */
function useFilter() {
  const [since, setSince] = useParam("since", daysAgo(29));
  const [until, setUntil] = useParam("until", daysAgo(0));
  const tenant = useTenantParam();
  return { filter: { since, until, ...(tenant && { tenant }) }, setSince, setUntil };
}

function useUsage(by: Grouping) {
  const scope = useScope();
  const query = { ...useFilter().filter, by: [by] };
  return useQuery({
    ...polled(["usage", query], POLL_MS.usage, (headers) =>
      body(api.GET(`${scope}/usage`, { headers, params: { query } })),
    ),
    placeholderData: by === "day" ? keepPreviousData : undefined,
  });
}

export function UsageScreen() {
  const { admin } = useAccount();
  const { filter, setSince, setUntil } = useFilter();
  const days = useUsage("day");
  // Not controlled: a date that is half typed has no value, and must not be put back.
  const dateField = (label: string, value: string, set: (date: string) => void) => (
    <Input
      label={label}
      type="date"
      min={daysAgo(KEPT_DAYS)}
      max={daysAgo(0)}
      defaultValue={value}
      onChange={({ target }) => target.validity.valid && target.value && set(target.value)}
    />
  );
  return (
    <Page
      title="Usage"
      description={`${admin ? "All" : "Your team's"} requests and tokens, counted as each request ends. Days are UTC's.`}
    >
      {!admin && <OwnLimits />}
      <div className="toolbar">
        {dateField("From", filter.since, setSince)}
        {dateField("To", filter.until, setUntil)}
        {admin && <ParamInput label="Tenant" param="tenant" />}
      </div>
      <Loaded query={days}>
        {(rows) =>
          rows.length ? (
            <>
              <Totals rows={rows} />
              <Daily rows={rows} />
              <Breakdown />
            </>
          ) : (
            <div className="card">
              {filter.since > filter.until ? (
                <Empty icon={CalendarX} title="From is after To">
                  Choose an earlier From, or a later To.
                </Empty>
              ) : (
                <Empty icon={ChartColumn} title="No usage in these days">
                  A request counts here as soon as it ends.
                </Empty>
              )}
            </div>
          )
        }
      </Loaded>
    </Page>
  );
}

const isPriced = (rows: Row[]) => rows.some(({ cost }) => cost != null);

function Totals({ rows }: { rows: Row[] }) {
  return (
    <Facts
      large
      facts={{
        Requests: count(sum(rows, (row) => row.requests)),
        "Input tokens": compact(sum(rows, (row) => row.input_tokens)),
        "Cached tokens": compact(sum(rows, (row) => row.cached_tokens)),
        "Output tokens": compact(sum(rows, (row) => row.output_tokens)),
        Cost: isPriced(rows) && amount(sum(rows, MEASURES.cost.of)),
      }}
    />
  );
}

function Daily({ rows }: { rows: Row[] }) {
  const { since, until } = useFilter().filter;
  const [wanted, setMeasure] = useParam("chart", "tokens");
  const offered = Object.entries(MEASURES).filter(([name]) => name !== "cost" || isPriced(rows));
  const [name, { label, of }] = offered.find(([name]) => name === wanted) ?? ["tokens", MEASURES.tokens];

  const first = Math.max(Date.parse(since), Date.parse(daysAgo(KEPT_DAYS))) / 1000;
  const last = Math.min(Date.parse(until), Date.now()) / 1000;
  const times = Array.from({ length: Math.floor((last - first) / DAY) + 1 }, (_, day) => first + day * DAY);
  const byDay = new Map(rows.map((row) => [row.day, of(row)]));
  return (
    <Card
      title="By day"
      actions={
        <Segments
          label="Chart"
          options={offered.map(([name, { label }]) => [name, label])}
          value={name}
          onChange={setMeasure}
        />
      }
    >
      <div className="card-body">
        <LazyChart
          daily
          label={`${label} by day. The breakdown by day has the figures.`}
          height={200}
          format={compact}
          times={times}
          series={[{ label, values: times.map((time) => byDay.get(dateOf(time)) ?? 0) }]}
        />
      </div>
    </Card>
  );
}

function Breakdown() {
  const { admin } = useAccount();
  const scope = useScope();
  const offered = (Object.keys(GROUPINGS) as Grouping[]).filter((by) => admin || by !== "tenant");
  const [wanted, setBy] = useParam("by");
  const by = offered.find((by) => by === wanted) ?? (admin ? "tenant" : "model");
  const usage = useUsage(by);
  const { filter } = useFilter();
  const save = useMutation({
    mutationFn: () =>
      download(
        `${scope}/usage.csv?${new URLSearchParams({ ...filter, by })}`,
        `usage-by-${by}-${filter.since}-to-${filter.until}.csv`,
      ),
    onError: notifyError,
  });
  return (
    <Card
      title="Breakdown"
      actions={
        <>
          <Segments
            label="Group by"
            options={offered.map((by) => [by, GROUPINGS[by]])}
            value={by}
            onChange={setBy}
          />
          <Button icon={Download} busy={save.isPending} onClick={() => save.mutate()}>
            Export CSV
          </Button>
        </>
      }
    >
      <Loaded query={usage}>
        {(rows) => (
          <Table<Row>
            key={by}
            label="Usage"
            rows={sorted(rows, (row) => row.day ?? tokens(row), true)}
            rowKey={(row) => row[by] ?? ""}
            empty={null}
            columns={[
              { title: GROUPINGS[by], order: (row) => row[by] ?? "", cell: (row) => <Name>{row[by]}</Name> },
              numberColumn("Requests", (row) => row.requests),
              numberColumn("Input tokens", (row) => row.input_tokens, { minor: true }),
              numberColumn("Cached tokens", (row) => row.cached_tokens, { minor: true }),
              numberColumn("Output tokens", (row) => row.output_tokens),
              numberColumn("Estimated requests", (row) => row.estimated_requests, { minor: true }),
              isPriced(rows) && numberColumn("Cost", (row) => row.cost, { format: amount, minor: true }),
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}
