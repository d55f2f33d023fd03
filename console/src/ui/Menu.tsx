import { Menu as Base } from "@base-ui/react/menu";
import { Ellipsis } from "lucide-react";
import { useRef } from "react";
import { visible } from "../lib/format";

interface Item {
  label: string;
  run: () => void;
  harmful?: boolean;
}

/** The actions on one row of a table. */
export function RowMenu({ name, items }: { name: string; items: (Item | false)[] }) {
  const trigger = useRef<HTMLButtonElement>(null);

  function choose(item: Item) {
    trigger.current?.focus(); // so that a dialog which opens now gives the focus back to this row
    item.run();
  }

  return (
    <Base.Root modal={false}>
      <Base.Trigger
        ref={trigger}
        className="button quiet icon-only"
        aria-label={`Actions for ${visible(name)}`}
      >
        <Ellipsis aria-hidden />
      </Base.Trigger>
      <Base.Portal container={document.querySelector("main")}>
        <Base.Positioner align="end" sideOffset={4}>
          <Base.Popup className="menu">
            {items.map(
              (item) =>
                item && (
                  <Base.Item
                    key={item.label}
                    className={item.harmful ? "harmful" : ""}
                    onClick={() => choose(item)}
                  >
                    {item.label}
                  </Base.Item>
                ),
            )}
          </Base.Popup>
        </Base.Positioner>
      </Base.Portal>
    </Base.Root>
  );
}
