import { Compass } from "lucide-react";
import { Suspense, useEffect, useRef } from "react";
import { Link, Redirect, Route, Switch, useLocation } from "wouter";
import { useAccount } from "../api/account";
import { keepFocusIn } from "../lib/focus";
import { JobScreen } from "../screens/requests/JobScreen";
import { Button } from "../ui/Button";
import { Page } from "../ui/Page";
import { Empty, ErrorBoundary, Failure, Loading } from "../ui/States";
import { Sidebar } from "./Sidebar";
import { Staleness } from "./Staleness";
import { SCREENS } from "./screens";

export function Shell() {
  const { admin } = useAccount();
  const screens = SCREENS.filter((screen) => admin || screen.forTeams);
  const [path] = useLocation();
  const main = useRef<HTMLElement>(null);
  useEffect(() => keepFocusIn(main.current as HTMLElement), []);

  // As after loading a new page, a keyboard and a screen reader start at the top of the new screen.
  const shownPath = useRef(path);
  useEffect(() => {
    if (shownPath.current !== path && shownPath.current !== "/") {
      main.current?.focus({ preventScroll: true });
      scrollTo(0, 0);
    }
    shownPath.current = path;
  }, [path]);

  return (
    <div className="shell">
      <header>
        <span className="skip-link">
          <Button onClick={() => main.current?.focus()}>Skip to content</Button>
        </span>
        <Sidebar screens={screens} />
      </header>
      <main ref={main} tabIndex={-1}>
        <Staleness />
        <ErrorBoundary
          key={path}
          fallback={(error) => <Failure error={error} retry={() => location.reload()} />}
        >
          <Suspense fallback={<Loading />}>
            <Switch>
              <Route path="/">
                <Redirect to={admin ? "/fleet" : "/usage"} replace />
              </Route>
              <Route path="/requests/:id">{({ id }) => <JobScreen id={id} />}</Route>
              {screens.map(({ path, component: Screen }) => (
                <Route key={path} path={path}>
                  <Screen />
                </Route>
              ))}
              <Route>
                <Missing forAdmins={SCREENS.some((screen) => screen.path === path)} />
              </Route>
            </Switch>
          </Suspense>
        </ErrorBoundary>
      </main>
    </div>
  );
}

function Missing({ forAdmins }: { forAdmins: boolean }) {
  return (
    <Page title={forAdmins ? "For admins only" : "Not found"}>
      <div className="card">
        <Empty
          icon={Compass}
          title={forAdmins ? "This screen needs an admin key" : "No screen has this address"}
          action={
            <Link to="/" className="button">
              Go to the start
            </Link>
          }
        />
      </div>
    </Page>
  );
}
