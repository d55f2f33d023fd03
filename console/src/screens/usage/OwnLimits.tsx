import { useAccount } from "../../api/account";
import { Card } from "../../ui/Page";
import { Table } from "../../ui/Table";
import { Budgets, OtherLimits } from "../teams/limits";

/** What the key that is signed in may use, and what its whole team may. */
export function OwnLimits() {
  const { key, key_spent, tenant_limits, tenant_spent } = useAccount();
  return (
    <Card title="Budgets and limits">
      <Table
        label="Budgets and limits"
        rows={[
          { owner: "Your team", limits: tenant_limits, spent: tenant_spent },
          { owner: "This key", limits: key, spent: key_spent },
        ]}
        rowKey={({ owner }) => owner}
        empty={null}
        columns={[
          { title: "Of", cell: ({ owner }) => <span className="nowrap">{owner}</span> },
          { title: "Token budgets", cell: ({ limits, spent }) => <Budgets limits={limits} spent={spent} /> },
          {
            title: "Other limits",
            minor: true,
            cell: ({ limits }) => <OtherLimits limits={limits ?? {}} most={10} />,
          },
        ]}
      />
    </Card>
  );
}
