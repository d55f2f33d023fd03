import { api, named } from "../../api/client";
import { numberOf } from "../../lib/form";
import { FormDialog } from "../../ui/Dialog";
import { Input } from "../../ui/Fields";
import { Name } from "../../ui/Name";
import type { Model } from "./ModelsScreen";

const PRICES = [
  ["input", "Input"],
  ["cached", "Cached input"],
  ["output", "Output"],
] as const;

export function PriceDialog({ model, onClose }: { model: Model; onClose: () => void }) {
  async function submit(form: FormData) {
    const prices = Object.fromEntries(PRICES.map(([kind]) => [kind, numberOf(form, kind)]));
    if (Object.values(prices).some((price) => price !== null)) {
      await api.PATCH("/admin/v1/prices/{name}", { ...named(model.name), body: prices });
    } else if (model.price) {
      await api.DELETE("/admin/v1/prices/{name}", named(model.name));
    }
  }

  return (
    <FormDialog
      title={
        <>
          Prices of <Name>{model.name}</Name>
        </>
      }
      description="For a million tokens. Cached input costs the same as input unless it has a price. Reports use these prices for past days too."
      action="Save"
      submit={submit}
      onClose={onClose}
    >
      {PRICES.map(([kind, label]) => (
        <Input
          key={kind}
          label={label}
          name={kind}
          type="number"
          min={0}
          step="any"
          defaultValue={model.price?.[kind] ?? ""}
        />
      ))}
    </FormDialog>
  );
}
