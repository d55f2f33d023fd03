import { Plus, X } from "lucide-react";
import { useState } from "react";
import { api, body, named } from "../../api/client";
import { numberOf, textOf } from "../../lib/form";
import { Button } from "../../ui/Button";
import { FormDialog } from "../../ui/Dialog";
import { Input, Select } from "../../ui/Fields";
import { Name } from "../../ui/Name";
import type { Model } from "./ModelsScreen";

interface Props {
  /** Absent for a new name. */
  model?: Model;
  all: Model[];
  onClose: () => void;
}

export function NameDialog({ model, all, onClose }: Props) {
  // A target stays one while its workers are away, so it may be missing from `all`.
  const others = all.filter((other) => other.served || other.name !== model?.name).map(({ name }) => name);
  const choices = [...new Set([...others, ...Object.keys(model?.to ?? {}), ...(model?.fallback ?? [])])];
  const firstServed = all.find(({ served }) => served)?.name ?? "";

  async function submit(form: FormData) {
    const name = model?.name ?? textOf(form, "name");
    if (!model && Object.hasOwn((await body(api.GET("/admin/v1/config"))).models ?? {}, name)) {
      throw new Error(`There is a model name ${name} already. Edit that one, or choose another name.`);
    }
    const targets = form.getAll("Target").map(String);
    if (new Set(targets).size < targets.length) throw new Error("A model can be a target only once.");
    const weights = form.getAll("weight").map(Number);
    const entry = {
      to: Object.fromEntries(targets.map((target, index) => [target, weights[index] ?? 0])),
      fallback: form.getAll("Fallback").map(String),
      overflow_after: numberOf(form, "overflow_after"),
    };
    await api.PUT("/admin/v1/models/{name}", { ...named(name), body: entry });
  }

  return (
    <FormDialog
      title={
        model ? (
          <>
            Edit <Name>{model.name}</Name>
          </>
        ) : (
          "New model name"
        )
      }
      description="New requests follow it within seconds. Those under way keep their model."
      action="Save"
      submit={submit}
      onClose={onClose}
    >
      {!model && <Input label="Name" name="name" placeholder="chat" required maxLength={256} />}
      <Targets
        kind="Target"
        choices={choices}
        initial={Object.entries(model?.to ?? { [firstServed]: 100 })}
      />
      <Targets kind="Fallback" choices={choices} initial={(model?.fallback ?? []).map((name) => [name, 0])} />
      <Input
        label="Overflow after, in seconds"
        hint="A request that has waited this long takes a free slot of a fallback."
        name="overflow_after"
        type="number"
        min={0}
        step="any"
        placeholder="Never"
        defaultValue={model?.overflow_after ?? ""}
      />
    </FormDialog>
  );
}

interface TargetsProps {
  /** Also the name of its rows' models in the form. */
  kind: "Target" | "Fallback";
  choices: string[];
  initial: [string, number][];
}

function Targets({ kind, choices, initial }: TargetsProps) {
  const [rows, setRows] = useState(initial.map(([name, weight], id) => ({ id, name, weight })));
  const weighted = kind === "Target";

  function add() {
    const name = choices.find((choice) => rows.every((row) => row.name !== choice)) ?? "";
    setRows([...rows, { id: (rows.at(-1)?.id ?? 0) + 1, name, weight: 10 }]);
  }

  return (
    <fieldset className="targets">
      <legend>{weighted ? "Targets" : "Fallbacks, in order"}</legend>
      {rows.map((row, index) => (
        <div className="target" key={row.id}>
          <Select label={`${kind} ${index + 1}`} name={kind} options={choices} defaultValue={row.name} />
          {weighted && (
            <Input
              label={`Weight ${index + 1}`}
              name="weight"
              type="number"
              min={0}
              step="any"
              required
              defaultValue={row.weight}
            />
          )}
          <Button
            variant="quiet"
            icon={X}
            aria-label={`Remove ${kind.toLowerCase()} ${index + 1}`}
            disabled={weighted && rows.length === 1}
            onClick={() => setRows(rows.toSpliced(index, 1))}
          />
        </div>
      ))}
      <Button icon={Plus} onClick={add}>
        Add a {kind.toLowerCase()}
      </Button>
    </fieldset>
  );
}
