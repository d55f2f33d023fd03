import { useMutation } from "@tanstack/react-query";
import { cache } from "../api/cache";
import { api } from "../api/client";
import { apiKey } from "../api/key";
import { textOf } from "../lib/form";
import { Button } from "../ui/Button";
import { Input } from "../ui/Fields";
import { Name } from "../ui/Name";
import { Notice } from "../ui/Status";
import { Brand } from "./Brand";

async function signIn(key: string): Promise<void> {
  if (!/^[!-~]+$/.test(key)) throw new Error("That is not a key. A key is one word that starts with fk-.");
  await api.GET("/v1/account", { headers: { Authorization: `Bearer ${key}` } });
  if (key === apiKey.get()) await cache.resetQueries();
  else apiKey.set(key);
}

export function SignIn() {
  const attempt = useMutation({ mutationFn: signIn });
  const problem =
    attempt.error?.message ??
    (apiKey.get() && "Your key no longer works. It was revoked or rotated, or has expired.");
  return (
    <main className="centered">
      <title>Sign in · Fabric</title>
      <form
        className="card stack"
        onSubmit={(event) => {
          event.preventDefault();
          attempt.mutate(textOf(new FormData(event.currentTarget), "key"));
        }}
      >
        <Brand />
        <div>
          <h1>Sign in</h1>
          <p className="muted">
            An admin key opens the whole fleet. A team's key opens that team's own work.
          </p>
        </div>
        <Input
          label="API key"
          name="key"
          type="password"
          placeholder="fk-…"
          required
          autoFocus
          hint="It is kept in this tab until you close it."
        />
        {problem && (
          <Notice tone="bad" role="alert">
            <Name>{problem}</Name>
          </Notice>
        )}
        <Button type="submit" variant="primary" busy={attempt.isPending}>
          Sign in
        </Button>
        <small className="muted">
          No key? Ask an admin, or run <code>fabric keys create NAME --admin</code>
        </small>
      </form>
    </main>
  );
}
