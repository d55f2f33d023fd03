import { keepPreviousData, useQuery } from "@tanstack/react-query";
import { Layers, Upload } from "lucide-react";
import { POLL_MS } from "../../api/cache";
import { api, body } from "../../api/client";
import { useParam } from "../../lib/address";
import { moment } from "../../lib/format";
import { Button } from "../../ui/Button";
import { useDialog } from "../../ui/Dialog";
import { RowMenu } from "../../ui/Menu";
import { Name, Prose } from "../../ui/Name";
import { Card, Page } from "../../ui/Page";
import { Empty, Loaded } from "../../ui/States";
import { Table } from "../../ui/Table";
import { BatchDetails } from "./BatchDetails";
import { type Batch, BatchState, CancelBatch, canCancel, downloadsOf, Progress, titleOf } from "./batch";
import { NewBatch } from "./NewBatch";

export function BatchesScreen() {
  const [after, setAfter] = useParam("after");
  const [shown, show] = useParam("batch");
  const { dialog, open, close } = useDialog();
  const query = useQuery({
    queryKey: ["batches", after],
    queryFn: () => body(api.GET("/v1/batches", { params: { query: { after, limit: 25 } } })),
    refetchInterval: POLL_MS.list,
    placeholderData: keepPreviousData,
  });

  function actions(batch: Batch) {
    return [
      { label: "Details", run: () => show(batch.id) },
      ...downloadsOf(batch),
      canCancel(batch) && {
        label: "Cancel",
        harmful: true,
        run: () => open(<CancelBatch batch={batch} onClose={close} />),
      },
    ];
  }

  return (
    <Page
      title="Batches"
      description="Upload a file of requests, and download the results when they are done."
      actions={
        <Button
          variant="primary"
          icon={Upload}
          onClick={() => open(<NewBatch onClose={close} onDone={() => setAfter("")} />)}
        >
          New batch
        </Button>
      }
    >
      <Card title="Your tenant's batches">
        <Loaded query={query}>
          {(page) => (
            <>
              <Table
                label="Batches"
                rows={page.data}
                rowKey={({ id }) => id}
                empty={
                  <Empty icon={Layers} title="No batches yet">
                    A batch runs on the gateways, so it goes on when you close this page.
                  </Empty>
                }
                columns={[
                  {
                    title: "Batch",
                    cell: (batch) => (
                      <button type="button" className="link" onClick={() => show(batch.id)}>
                        <Name>{titleOf(batch)}</Name>
                      </button>
                    ),
                  },
                  {
                    title: "State",
                    cell: (batch) => (
                      <>
                        <BatchState batch={batch} />
                        {batch.waiting_for && (
                          <small className="minor">
                            <Prose>{batch.waiting_for}</Prose>
                          </small>
                        )}
                      </>
                    ),
                  },
                  { title: "Progress", minor: true, cell: (batch) => <Progress batch={batch} /> },
                  { title: "Model", minor: true, cell: ({ model }) => <Name>{model}</Name> },
                  {
                    title: "Created",
                    kind: "number",
                    minor: true,
                    cell: ({ created_at }) => moment(created_at),
                  },
                  {
                    title: "Actions",
                    kind: "actions",
                    cell: (batch) => <RowMenu name={titleOf(batch)} items={actions(batch)} />,
                  },
                ]}
              />
              {(after || page.has_more) && (
                <nav className="pager" aria-label="Pages of batches">
                  <Button busy={!after} onClick={() => setAfter("")}>
                    Newest
                  </Button>
                  <Button busy={!page.has_more} onClick={() => setAfter(page.last_id ?? "")}>
                    Older
                  </Button>
                </nav>
              )}
            </>
          )}
        </Loaded>
      </Card>
      {shown && <BatchDetails id={shown} onClose={() => show("")} />}
      {dialog}
    </Page>
  );
}
