import { createContext, use } from "react";
import { useParam } from "../lib/address";
import type { Schemas } from "./client";

export type Account = Schemas["Account"];

export const AccountContext = createContext<Account | null>(null);

/** Who is signed in. */
export function useAccount(): Account {
  return use(AccountContext) as Account;
}

/** Where the routes for jobs and usage are: over all tenants for an admin, and else over the key's own. */
export function useScope() {
  return useAccount().admin ? "/admin/v1" : "/v1/account";
}

/** The tenant that the address filters by. A team has no such filter, even in a link from an admin. */
export function useTenantParam(): string {
  const [tenant] = useParam("tenant");
  return useAccount().admin ? tenant : "";
}
