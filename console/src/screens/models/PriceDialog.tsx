import { api, body, named } from "../../api/client";
import { changes, numberOf } from "../../lib/form";
import { FormDialog } from "../../ui/Dialog";
import { Input } from "../../ui/Fields";
import { Name } from "../../ui/Name";
import type { Model } from "./ModelsScreen";

const PRICES = [
  ["input", "Input"],
  ["cached", "Cached input"],
  ["output", "Output"],
] as const;

const readPrices = (form: FormData) =>
  Object.fromEntries(PRICES.map(([kind]) => [kind, numberOf(form, kind)]));

export function PriceDialog({ model, onClose }: { model: Model; onClose: () => void }) {
  async function submit(form: FormData, initial: FormData) {
    const prices = readPrices(form);
    const changed = changes(readPrices(initial), prices);
    if (!Object.keys(changed).length) return;
    await api.PATCH("/admin/v1/prices/{name}", { ...named(model.name), body: changed });
    if (Object.values(prices).some((price) => price !== null)) return;
    // An empty form leaves the model unpriced, not free, unless someone else has just set a price.
    const left = (await body(api.GET("/admin/v1/config"))).prices?.[model.name];
    if (left && !Object.values(left).some(Boolean)) {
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
