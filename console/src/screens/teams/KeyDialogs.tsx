import { useAccount } from "../../api/account";
import { api, body, named, type Schemas } from "../../api/client";
import { apiKey } from "../../api/key";
import { changes, linesOf, textOf } from "../../lib/form";
import { FormDialog } from "../../ui/Dialog";
import { Checkbox, Input, Select, TextArea } from "../../ui/Fields";
import { Name } from "../../ui/Name";
import { Notice } from "../../ui/Status";
import { notify } from "../../ui/Toasts";
import { LimitFields, readLimits } from "./limits";
import { newSecret } from "./SecretDialog";

export type Key = Schemas["KeyInfo"];

const OVERLAPS = [
  ["0", "At once"],
  ["3600", "In an hour"],
  ["86400", "In a day"],
  ["604800", "In a week"],
] as const;

/** As a date and time input has it: in local time, to the minute. */
function localTime(unixSeconds: number | null | undefined): string {
  if (!unixSeconds) return "";
  const offset = new Date(unixSeconds * 1000).getTimezoneOffset() * 60;
  return new Date((unixSeconds - offset) * 1000).toJSON()?.slice(0, 16) ?? "";
}

function readSettings(form: FormData) {
  const expires = textOf(form, "expires");
  const defaults = linesOf(form, "defaults").map((line) => {
    const [, option, value] = line.match(/^(.+?)\s*=\s*(.*)$/) ?? [];
    if (!option) throw new Error(`Write each default as option=value, not as ${line}`);
    return [option, value];
  });
  return {
    ...readLimits(form),
    expires: expires ? Date.parse(expires) / 1000 : null,
    tenant: textOf(form, "tenant") || undefined,
    admin: form.has("admin"),
    requires: linesOf(form, "requires"),
    defaults: Object.fromEntries(defaults),
  };
}

/** The gateway adds the defaults that it is sent to the key's own, and removes them only all together. */
function changedDefaults(before: Record<string, string>, after: Record<string, string>) {
  if (Object.keys(after).length && Object.keys(before).some((option) => !(option in after))) {
    throw new Error("To remove a default job option, clear them all and save. Then add the others again.");
  }
  return changes(before, after) as Record<string, string>;
}

export function KeyDialog({ existing, onClose }: { existing?: Key; onClose: () => void }) {
  const signedIn = useAccount().key;
  // Either would otherwise lock the user out.
  const mustBeAdmin = !signedIn || signedIn.name === existing?.name;

  async function submit(form: FormData, initial: FormData) {
    const before = readSettings(initial);
    const settings = changes(before, readSettings(form));
    settings.defaults &&= changedDefaults(before.defaults, settings.defaults);
    if (settings.expires != null && settings.expires <= Date.now() / 1000) {
      throw new Error("That expiry is in the past. Choose a later time, or none.");
    }
    if (existing)
      return void (await api.PATCH("/admin/v1/keys/{name}", { ...named(existing.name), body: settings }));
    const name = textOf(form, "name");
    const key = { ...settings, name, ...(mustBeAdmin && { admin: true }) };
    const { secret } = await body(api.POST("/admin/v1/keys", { body: key }));
    newSecret.set({ name, secret });
    if (!signedIn) apiKey.set(secret);
  }

  return (
    <FormDialog
      wide
      title={
        existing ? (
          <>
            Edit <Name>{existing.name}</Name>
          </>
        ) : (
          "New key"
        )
      }
      action={existing ? "Save" : "Create key"}
      submit={submit}
      onClose={onClose}
    >
      {!signedIn && (
        <Notice tone="warn" title="The first key locks this fabric for good">
          From then on, every caller and this console need a key. So this one is an admin key, and you will be
          signed in with it.
        </Notice>
      )}
      <div className="fields">
        {!existing && (
          <Input label="Name" name="name" required maxLength={256} defaultValue={signedIn ? "" : "admin"} />
        )}
        <Input
          label="Tenant"
          name="tenant"
          placeholder="The key's name"
          required={Boolean(existing)}
          maxLength={256}
          defaultValue={existing?.tenant}
        />
        <Input
          label="Expires"
          name="expires"
          type="datetime-local"
          defaultValue={localTime(existing?.expires)}
        />
      </div>
      <Checkbox
        label="Admin"
        hint="It can see and change everything, for every tenant."
        name="admin"
        disabled={mustBeAdmin}
        defaultChecked={mustBeAdmin || existing?.admin}
      />
      <LimitFields limits={existing}>
        <TextArea
          label="Required capabilities"
          hint="One on each line."
          name="requires"
          defaultValue={existing?.requires.join("\n")}
        />
        <TextArea
          label="Default job options"
          hint="Such as timeout=120."
          name="defaults"
          defaultValue={Object.entries(existing?.defaults ?? {})
            .map((entry) => entry.join("="))
            .join("\n")}
        />
      </LimitFields>
    </FormDialog>
  );
}

export function RotateDialog({ name, onClose }: { name: string; onClose: () => void }) {
  const own = useAccount().key?.name === name;

  async function submit(form: FormData) {
    const overlap = Number(form.get("overlap"));
    const { secret } = await body(
      api.POST("/admin/v1/keys/{name}/rotate", { ...named(name), body: { overlap } }),
    );
    newSecret.set({ name, secret });
    if (own) apiKey.set(secret);
  }

  return (
    <FormDialog
      harmful
      title={
        <>
          Rotate <Name>{name}</Name>?
        </>
      }
      description="It gets a new secret, and keeps its settings and usage."
      action="Rotate"
      submit={submit}
      onClose={onClose}
    >
      <Select label="The old secret stops working" name="overlap" options={OVERLAPS} />
    </FormDialog>
  );
}

export function RevokeDialog({ name, onClose }: { name: string; onClose: () => void }) {
  const own = useAccount().key?.name === name;
  return (
    <FormDialog
      harmful
      title={
        <>
          Revoke <Name>{name}</Name>?
        </>
      }
      description="It stops working within seconds, and this cannot be undone. Its unfinished batches fail, keeping the results so far. Its other running jobs go on."
      action="Revoke"
      submit={() => api.DELETE("/admin/v1/keys/{name}", named(name))}
      onDone={() => (own ? apiKey.set(null) : notify(`${name} was revoked.`))}
      onClose={onClose}
    >
      {own && (
        <Notice tone="warn" title="You are signed in with this key">
          You will need another admin key to come back.
        </Notice>
      )}
    </FormDialog>
  );
}
