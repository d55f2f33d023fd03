import { CSPProvider } from "@base-ui/react/csp-provider";
import { QueryClientProvider, useQuery } from "@tanstack/react-query";
import { Router } from "wouter";
import { AccountContext } from "../api/account";
import { cache } from "../api/cache";
import { ApiError, api, body } from "../api/client";
import { apiKey } from "../api/key";
import { SecretDialog } from "../screens/teams/SecretDialog";
import { Loaded } from "../ui/States";
import { Toasts } from "../ui/Toasts";
import { Shell } from "./Shell";
import { SignIn } from "./SignIn";

export function App() {
  return (
    <CSPProvider disableStyleElements>
      <QueryClientProvider client={cache}>
        <Router base="/console">
          <Session key={apiKey.useValue()} />
        </Router>
        <SecretDialog />
        <Toasts />
      </QueryClientProvider>
    </CSPProvider>
  );
}

/** Asks the gateway who this is, and shows the console or the sign-in form. */
function Session() {
  const account = useQuery({
    queryKey: ["account"],
    queryFn: () => body(api.GET("/v1/account")).catch(nullIfRefused),
    enabled: ({ state }) => state.data !== null,
  });
  if (account.data === null) return <SignIn />;
  if (!account.data) {
    return (
      <main className="centered">
        <h1 className="sr-only">Fabric</h1>
        <Loaded query={account}>{() => null}</Loaded>
      </main>
    );
  }
  return (
    <AccountContext value={account.data}>
      <Shell />
    </AccountContext>
  );
}

function nullIfRefused(error: unknown): null {
  if (error instanceof ApiError && error.status === 401) return null;
  throw error;
}
