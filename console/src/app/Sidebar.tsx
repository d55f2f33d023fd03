import { LogOut, Menu } from "lucide-react";
import { useState } from "react";
import { Link, useLocation } from "wouter";
import { useAccount } from "../api/account";
import { apiKey } from "../api/key";
import { theme } from "../lib/theme";
import { Button } from "../ui/Button";
import { Segments } from "../ui/Fields";
import { Name } from "../ui/Name";
import { Brand } from "./Brand";
import type { Screen } from "./screens";

const THEMES = [
  ["system", "Auto"],
  ["light", "Light"],
  ["dark", "Dark"],
] as const;

/** On a narrow screen it folds into a bar with a menu button. */
export function Sidebar({ screens }: { screens: Screen[] }) {
  const [current] = useLocation();
  const [open, setOpen] = useState(false);
  const groups = [...new Set(screens.map(({ group }) => group))];
  return (
    <div className="sidebar">
      <div className="sidebar-top">
        <Brand />
        <Button
          variant="quiet"
          icon={Menu}
          aria-label="Menu"
          aria-expanded={open}
          onClick={() => setOpen(!open)}
        />
      </div>
      <div className={`sidebar-body ${open ? "open" : ""}`}>
        <nav aria-label="Screens">
          {groups.map((group) => (
            <div className="nav-group" key={group}>
              <span>{group}</span>
              {screens
                .filter((screen) => screen.group === group)
                .map(({ path, title, icon: Icon }) => (
                  <Link
                    key={path}
                    to={path}
                    aria-current={current.startsWith(path) ? "page" : undefined}
                    onClick={() => setOpen(false)}
                  >
                    <Icon aria-hidden />
                    {title}
                  </Link>
                ))}
            </div>
          ))}
        </nav>
        <div className="sidebar-foot">
          <Segments label="Theme" options={THEMES} value={theme.useValue()} onChange={theme.set} />
          <Identity />
        </div>
      </div>
    </div>
  );
}

function Identity() {
  const { key, admin } = useAccount();
  if (!key) {
    return (
      <div className="identity">
        <div>
          <strong>Open access</strong>
          <small>This fabric has no keys</small>
        </div>
      </div>
    );
  }
  return (
    <div className="identity">
      <div>
        <strong>
          <Name>{key.name}</Name>
        </strong>
        <small>{admin ? "Admin" : <Name>{key.tenant}</Name>}</small>
      </div>
      <Button
        variant="quiet"
        icon={LogOut}
        aria-label="Sign out"
        title="Sign out"
        onClick={() => apiKey.set(null)}
      />
    </div>
  );
}
